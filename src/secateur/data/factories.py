"""User-defined factory functions, specified as `file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from secateur.core.errors import SecateurError, describe_error
from secateur.data.options import format_names


def is_factory(source: str) -> bool:
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")


@contextmanager
def wrap_user_errors(source: str) -> Iterator[None]:
    """Re-raise errors from the factory `source` as SecateurError, and redirect its stdout to stderr."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except SecateurError:
        raise
    except (Exception, SystemExit) as error:
        traceback, location = error.__traceback__, ""
        while traceback:
            if Path(traceback.tb_frame.f_code.co_filename).name == Path(source.rpartition(":")[0]).name:
                location = f" on line {traceback.tb_lineno}"
            traceback = traceback.tb_next
        raise SecateurError(f"'{source}' failed{location}: {describe_error(error)}") from error


@cache
def _import_file(path: Path) -> ModuleType:
    # As for a script, sibling modules are importable. The directory is appended, so that they shadow no library.
    sys.path.append(str(path.parent))
    needs_alias = path.stem in sys.modules or not path.stem.isidentifier()
    name = f"factory_{len(sys.modules)}" if needs_alias else path.stem
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_function(source: str) -> Callable[..., Any]:
    file, _, name = source.rpartition(":")
    if not file.endswith(".py"):
        raise SecateurError(f"'{source}' must name a function too, as in {Path(source).stem}.py:build.")
    if not (path := Path(file).expanduser()).is_file():
        raise SecateurError(f"'{file}' does not exist.")
    with wrap_user_errors(source):
        module = _import_file(path.resolve())
    if not callable(function := getattr(module, name, None)):
        names = (key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
        raise SecateurError(f"'{file}' has no function or class named {name!r}. It has {format_names(names)}.")
    return function


def call_factory(source: str) -> Any:
    function = find_function(source)
    with wrap_user_errors(source):
        return function()
