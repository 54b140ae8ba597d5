"""Removing children from a container of layers, and renumbering the rest."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from torch import nn

from secateur.core.models import copy_modules, get_state
from secateur.graph.configs import compute_stock_shapes, read_entry, read_settings, resolve_entry, write_entry
from secateur.graph.stacks import join_names

_INDEX_NAME = re.compile(r"(layer|block|expert)_?(id|idx|index|num|number)$|^idx$")
_COUNT_NAME = re.compile("layers|depth|blocks")
_MAX_UNRELATED_LIST = 8
"""A longer list with one item per layer is taken to describe the layers, whatever its name."""


def _renumber_indices(children: Sequence[nn.Module], kept: Sequence[int]) -> None:
    """Update attributes such as `layer_idx`, which address a key-value cache."""
    entries: defaultdict[tuple[str, str], dict[int, tuple[nn.Module, int]]] = defaultdict(dict)
    for index, child in enumerate(children):
        for module_name, module in child.named_modules():
            for name, value in vars(module).items():
                if type(value) is int and _INDEX_NAME.search(name):
                    entries[module_name, name][index] = module, value - index
    for (_, name), by_index in entries.items():
        if len({offset for _, offset in by_index.values()}) == 1:
            for new_index, index in enumerate(kept):
                if index in by_index:
                    vars(by_index[index][0])[name] = new_index + by_index[index][1]


@dataclass(frozen=True)
class LayerCut:
    stack: str
    size: int
    kept: list[int]
    config: dict[str, Any] = field(default_factory=dict)
    """The entries of the model's config that count the children or list one item for each, before the cut."""

    def map_children(self, model: nn.Module) -> dict[str, str | None]:
        """Each child's name after the cut, or None if it is removed. The kept ones take the leading names."""
        names = [join_names(self.stack, key) for key in model.get_submodule(self.stack)._modules]
        return dict.fromkeys(names) | {names[index]: name for index, name in zip(self.kept, names, strict=False)}

    def apply_to[Model: nn.Module](self, model: Model) -> Model:
        """Return a copy of `model` that shares its tensors."""
        model = copy_modules(model)
        stack, parts = model.get_submodule(self.stack), self.stack.split(".")
        keys, children = list(stack._modules), cast(list[nn.Module], list(stack._modules.values()))
        _renumber_indices(children, self.kept)
        stack._modules = {key: children[index] for key, index in zip(keys, self.kept, strict=False)}
        ancestors = [model.get_submodule(".".join(parts[:length])) for length in range(len(parts))]
        for module in ancestors[-1], stack:
            counts = [name for name, value in vars(module).items() if type(value) is int and value == self.size]
            vars(module).update(dict.fromkeys(filter(_COUNT_NAME.search, counts), len(self.kept)))
        for path in self.config:
            value = read_entry(model.config, path)
            value = len(self.kept) if type(value) is int else type(value)(value[index] for index in self.kept)
            write_entry(model, path, value, [*ancestors, *stack.modules()])
        return model


def _list_entry_sets(config: Any, size: int) -> Iterator[dict[str, Any]]:
    for path in (path for path, value in read_settings(config).items() if value == size):
        owner, name = resolve_entry(config, path)
        lists = {
            path.removesuffix(name) + key: list(value)
            for key, value in vars(owner).items()
            if type(value) in (list, tuple) and len(value) == size and not name.startswith(f"{key}.")
            if "layer" in key or size > _MAX_UNRELATED_LIST
        }
        yield {path: size, **lists}


def find_config_entries(model: nn.Module, stack: str) -> dict[str, Any]:
    """The `LayerCut.config` with which the model's class builds as many layers as the cut leaves."""
    size = len(model.get_submodule(stack)._modules)
    for entries in _list_entry_sets(getattr(model, "config", None), size):
        trial = LayerCut(stack, size, list(range(size - 1)), entries).apply_to(model)
        if (compute_stock_shapes(trial, {}) or {}).keys() == get_state(trial).keys():
            return entries
    return {}
