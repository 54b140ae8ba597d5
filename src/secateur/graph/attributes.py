"""The integer attributes in which modules store their sizes."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

_CONFIG_ATTRIBUTES = ("config", "cfg", "args")
"""The attributes in which modules store a config object, which is often shared between modules."""


@dataclass(frozen=True)
class AttributeRef:
    """An integer attribute of a module, or one item of a list of them. `name` may be `config.<name>`."""

    module: str
    name: str
    item: int | None = None

    def read_value(self, model: nn.Module) -> int | None:
        """Return the attribute's value, or None if `model` has no such attribute."""
        try:
            module = model.get_submodule(self.module)
        except AttributeError:
            return None
        return dict(list_integer_attributes(module, self.module)).get(self)

    def write_value(self, model: nn.Module, size: int) -> None:
        owner: Any = model.get_submodule(self.module)
        config_name, _, name = self.name.rpartition(".")
        if config_name:
            vars(owner)[config_name] = copy.copy(vars(owner)[config_name])  # other modules keep the shared config
            owner = vars(owner)[config_name]
        value = vars(owner)[name]
        if self.item is not None:
            items = [size if index == self.item else old for index, old in enumerate(value)]
            vars(owner)[name] = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        else:
            vars(owner)[name] = size


def list_integer_attributes(module: nn.Module, module_name: str) -> Iterator[tuple[AttributeRef, int]]:
    attributes = dict(vars(module))
    for config_name in _CONFIG_ATTRIBUTES:
        config_entries = getattr(attributes.get(config_name), "__dict__", {})
        attributes |= {f"{config_name}.{name}": value for name, value in config_entries.items()}
    for name, value in attributes.items():
        if type(value) is int:
            yield AttributeRef(module_name, name), value
        elif isinstance(value, list | tuple):
            yield from ((AttributeRef(module_name, name, i), n) for i, n in enumerate(value) if type(n) is int)
