"""Secateur's exception types."""

import importlib
from numbers import Integral
from types import ModuleType


class SecateurError(Exception):
    """Base class of every error that Secateur raises."""


class BudgetError(SecateurError):
    """A budget is missing, malformed or infeasible."""


class DataError(SecateurError):
    """The data is empty, malformed or rejected by the model."""


class ModelError(SecateurError):
    """The model cannot be pruned as it is."""


class CheckpointError(SecateurError):
    """A directory cannot be written, or does not contain a valid checkpoint."""


def describe_error(error: BaseException) -> str:
    """The type of `error` and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SecateurError(
            f"This needs {error.name}, which is not installed. Install Secateur with its '{extra}' extra: "
            f'pip install ".[{extra}]" in its checkout.'
        ) from error


def check_count(setting: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SecateurError(f"{setting}={value!r} must be an integer, {minimum} or more.")
