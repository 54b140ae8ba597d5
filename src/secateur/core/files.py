"""Atomic writes of files and directories."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import platformdirs

from secateur.core.errors import CheckpointError

type PathLike = str | os.PathLike[str]


class ModelFile(Protocol):
    """A finished file for deployment, which has no path of the user's yet."""

    @property
    def suffix(self) -> str: ...

    @property
    def restrictions(self) -> tuple[str, ...]:
        """The input shapes that the model accepts and the file does not."""

    @property
    def byte_count(self) -> int: ...

    def count_weight_bytes(self) -> int: ...

    def write_to(self, path: Path) -> None: ...


def get_cache_directory() -> Path:
    return Path(os.environ.get("SECATEUR_CACHE") or platformdirs.user_cache_dir("secateur"))


def check_output_directory(directory: PathLike) -> Path:
    """The resolved path of `directory`, if an output can be written there without overwriting anything."""
    path = Path(directory).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise CheckpointError(f"'{directory}' already exists and is not an empty directory. Rename or remove it.")
    parent = next(parent for parent in path.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise CheckpointError(f"Cannot create '{directory}': '{parent}' is not a writable directory.")
    if path == Path.cwd():
        raise CheckpointError("The output directory is replaced, so it cannot be the current one. Name a new one.")
    if path.is_mount():
        raise CheckpointError(f"The output directory is replaced, so it cannot be a mount point such as '{directory}'.")
    return path


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _copy_permissions(replaced: Path, replacement: Path) -> None:
    """Give `replacement` the group and mode of `replaced`, if that exists."""
    if replaced.exists():
        with suppress(PermissionError, AttributeError):  # not a member of the group, or not on POSIX
            os.chown(replacement, -1, replaced.stat().st_gid)
        shutil.copymode(replaced, replacement)


@contextmanager
def stage_directory(directory: PathLike) -> Iterator[Path]:
    """A staging directory that is renamed to `directory` when the block ends without an error."""
    path = check_output_directory(directory)
    staging = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        staging.mkdir(parents=True)
        _copy_permissions(path, staging)
        yield staging
        for file in staging.rglob("*"):
            if file.is_file():
                _sync_file(file)
        if path.exists():
            path.rmdir()
        staging.rename(path)
    except OSError as error:
        raise CheckpointError(f"Cannot write '{directory}': {error.strerror or error}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_output_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise CheckpointError(f"Cannot write '{path}': it exists and is not a regular file.")


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """A staging file that replaces `path` when the block ends without an error. Sibling files are moved first."""
    check_output_file(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as directory:
            yield Path(directory) / path.name
            for file in sorted(Path(directory).iterdir(), key=lambda file: file.name == path.name):
                _sync_file(file)
                _copy_permissions(path, file)
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise CheckpointError(f"Cannot write '{path}': {error.strerror or error}.") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    with stage_file(path) as staging:
        staging.write_bytes(content.encode() if isinstance(content, str) else content)
