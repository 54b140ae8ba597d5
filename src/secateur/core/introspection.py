"""Describing a user's callable by all that determines its result: code, bound values and attributes."""

import argparse
import dis
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import pairwise
from numbers import Number
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from secateur.core.batch import call_with_arguments
from secateur.core.fingerprint import compute_fingerprint, describe_source

_SCALARS = Number, Enum, PurePath, range, slice, torch.dtype


def _is_library(module_name: str | None) -> bool:
    """Library code is identified by name, so that an upgrade does not invalidate a working directory."""
    if (module_name or "").partition(".")[0] in {*sys.stdlib_module_names, "secateur"}:
        return True
    path = Path(getattr(sys.modules.get(module_name or ""), "__file__", None) or "")
    return path.is_relative_to(sysconfig.get_path("purelib")) or "site-packages" in path.parts


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _find_bound_values(function: FunctionType) -> dict[str, Any]:
    """The globals and closure variables that `function` reads, less the counters and logs that it writes."""
    values: dict[str, Any] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            values[name] = cell.cell_contents
    written_names = set()
    for code in _walk_code(function.__code__):
        for instruction, following in pairwise(dis.get_instructions(code)):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and not _is_library(function.__module__):
                values |= {name: function.__globals__[name]} if name in function.__globals__ else {}
            appends = following.opname == "LOAD_ATTR" and following.argval in ("append", "extend")
            if appends or instruction.opname in ("STORE_DEREF", "STORE_GLOBAL"):
                written_names.add(str(name))
    return {name: values[name] for name in sorted(values.keys() - written_names)}


class CallableDescriber:
    """`describe` for one call of `compute_fingerprint`. Code is described `by_source` or as bytecode."""

    def __init__(self, by_source: bool) -> None:
        self._by_source = by_source
        self._visited: dict[int, tuple[int, Any]] = {}
        """Holds each object, so that its id is not reused."""

    def __call__(self, item: Any) -> Any:
        if item is call_with_arguments:
            return None
        if isinstance(item, _SCALARS):
            return str(item)
        if isinstance(item, set | frozenset):
            return sorted(compute_fingerprint(member, CallableDescriber(self._by_source)) for member in item)
        if id(item) in self._visited:
            return ["reference", self._visited[id(item)][0]]
        self._visited[id(item)] = len(self._visited), item
        return self._describe_object(item)

    def _describe_object(self, item: Any) -> Any:
        match item:
            case partial():
                return ["partial", item.func, item.args, sorted(item.keywords.items())]
            case MethodType():
                return ["method", item.__func__, item.__self__]
            case ModuleType() | BuiltinFunctionType():
                return item.__name__
            case CodeType():
                return [item.co_code, item.co_names, item.co_consts]
            case FunctionType():
                return self._describe_function(item)
            case type() if _is_library(item.__module__):
                return [item.__module__.partition(".")[0], item.__name__]
            case type():
                members = vars(item).items()
                public = {name: value for name, value in members if callable(value) or name[:2] != "__"}
                return [item.__qualname__, item.__bases__, public]
            case staticmethod() | classmethod():
                return item.__func__
            case property():
                return item.fget
        return [type(item), self._select_attributes(item)]

    def _describe_function(self, function: FunctionType) -> Any:
        if not _is_library(function.__module__):
            code = describe_source(function) if self._by_source else function.__code__
            return [code, function.__defaults__, function.__kwdefaults__, _find_bound_values(function)]
        # A function that a library's factory made holds the user's settings in its closure.
        is_closure = "<locals>" in function.__qualname__
        return [function.__name__, _find_bound_values(function) if is_closure else None]

    def _select_attributes(self, item: Any) -> dict[str, Any]:
        is_user_class = not _is_library(type(item).__module__)
        holds_settings = isinstance(item, argparse.Namespace | SimpleNamespace) or is_dataclass(item)
        if not (is_user_class or holds_settings or callable(item)):
            return {}  # a logger or a progress bar has state that differs in every process
        slots = inspect.getmembers_static(type(item), inspect.ismemberdescriptor) if is_user_class else []
        attributes = getattr(item, "__dict__", {}) | {name: getattr(item, name, None) for name, _ in slots}
        if isinstance(item, nn.Module):
            for name in vars(nn.Module()):
                del attributes[name]
            attributes |= {**item._parameters, **item._buffers, **item._modules}
        return {name: attributes[name] for name in sorted(attributes) if is_user_class or name[0] != "_"}
