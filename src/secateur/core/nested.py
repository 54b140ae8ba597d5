"""Tensors inside the containers that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn


def _get_fields(item: Any) -> Mapping[str, Any]:
    if isinstance(item, type | nn.Module) or callable(item):
        return {}
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return {name: value for name, value in getattr(item, "__dict__", {}).items() if not name.startswith("__")}


def iterate_leaves(item: Any, key: str = "", ancestor_ids: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every leaf in order, with the nearest key or field name above it."""
    if id(item) in ancestor_ids:
        return
    ancestor_ids += (id(item),)
    if isinstance(item, Tensor):
        yield key, item
    elif isinstance(item, list | tuple):
        for part in item:
            yield from iterate_leaves(part, key, ancestor_ids)
    elif parts := (item if isinstance(item, Mapping) else _get_fields(item)):
        for name, part in parts.items():
            yield from iterate_leaves(part, str(name), ancestor_ids)
    else:
        yield key, item


def list_named_tensors(item: Any) -> list[tuple[str, Tensor]]:
    return [(key, leaf) for key, leaf in iterate_leaves(item) if isinstance(leaf, Tensor)]


def list_tensors(item: Any) -> list[Tensor]:
    return [tensor for _, tensor in list_named_tensors(item)]


def map_tensors(function: Callable[[Tensor], Tensor], item: Any) -> Any:
    """A copy of `item`, in containers of the same types, with `function` applied to every tensor."""
    if isinstance(item, Tensor):
        return function(item)
    if not list_tensors(item):
        return item
    if isinstance(item, list | tuple):
        parts = [map_tensors(function, part) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if isinstance(item, Mapping):
        mapped = copy.copy(item) if isinstance(item, MutableMapping) else dict(item)
        for name, part in item.items():  # transformers' ModelOutput raises on update()
            mapped[name] = map_tensors(function, part)
        return mapped
    mapped = copy.copy(item)
    for name, part in _get_fields(item).items():
        object.__setattr__(mapped, name, map_tensors(function, part))  # frozen dataclasses too
    return mapped
