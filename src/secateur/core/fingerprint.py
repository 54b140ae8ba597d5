"""A digest of tensors, settings and functions that is the same in every process."""

import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.core.batch import call_with_arguments
from secateur.core.schema import SCHEMAS, to_record

type Describe = Callable[[Any], Any]
"""Maps a function or another opaque object to the data that identifies it."""


class Verbatim(str):
    """Text that is digested without quotes."""

    __repr__ = str.__str__


def describe_bytecode(function: FunctionType) -> Any:
    """Valid for one version of Python."""
    if function is call_with_arguments:
        return None  # Its code may change between releases, but not its meaning.
    code = function.__code__
    constants = [constant for constant in code.co_consts if isinstance(constant, int | float | str)]
    return [function.__qualname__, code.co_code, code.co_names, constants]


def describe_source(function: FunctionType) -> Any:
    """Valid across versions of Python, but changes with a comment, and confuses lambdas that share a line."""
    if function is call_with_arguments:
        return None
    try:
        return [function.__qualname__, inspect.getsource(function.__code__)]
    except OSError:
        return describe_bytecode(function)


def describe_shallowly(item: Any, describe_code: Describe = describe_bytecode) -> Any:
    """A function by its code alone, and any other object by its class, since a repr may hold an address."""
    return describe_code(item) if getattr(item, "__code__", None) else Verbatim(type(item))


def compute_fingerprint(root: Any, describe: Describe = describe_shallowly) -> str:
    digest = hashlib.sha256()

    def update_digest(item: Any) -> None:
        if isinstance(item, Tensor):
            digest.update(f"{item.dtype}{tuple(item.shape)}".encode())
            dense = item.detach().cpu().to_dense()
            digest.update(dense.contiguous().flatten().view(torch.uint8).numpy())
        elif isinstance(item, np.ndarray):
            update_digest(item.tolist())
        elif type(item) in SCHEMAS:
            update_digest([SCHEMAS[type(item)].name, to_record(item)])
        elif dataclasses.is_dataclass(item) and not callable(item) and hasattr(item, "__dict__"):
            update_digest([type(item).__name__, vars(item)])
        elif isinstance(item, Mapping | list | tuple):
            digest.update(b"[")
            for part in item.items() if isinstance(item, Mapping) else item:
                update_digest(part)
            digest.update(b"]")
        elif isinstance(item, int | float | str | bytes | None):
            digest.update(repr(item).encode())
        else:
            update_digest(describe(item))

    update_digest(root)
    return digest.hexdigest()
