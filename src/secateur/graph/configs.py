"""The sizes in a transformers config, and the tensor shapes that the unmodified model class derives from them."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from secateur.core.models import get_state, seed_generators
from secateur.graph.output_comparison import suppress_warnings
from secateur.graph.surgery import Cut, write_sizes

type Shapes = dict[str, tuple[int, ...]]
TOKEN_SETTING_PATTERN = r"^[a-z_]*(token_ids?|token_index|suppress_tokens|words_ids)$"
"""The names of the entries that hold token ids."""


def is_config(item: Any) -> bool:
    return hasattr(item, "to_json_string") and hasattr(item, "sub_configs")


def _iterate_entries(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, str, int | None]]:
    """Yield each entry's path, the config that owns it, its name, and its list index or None."""
    if not is_config(config):
        return
    for name, value in vars(config).items():
        if is_config(value):
            yield from _iterate_entries(value, f"{prefix}{name}.")
        elif name.startswith("_"):
            continue
        elif value is None or type(value) is int:
            yield prefix + name, config, name, None
        elif type(value) in (list, tuple) and all(type(item) is int for item in value):
            yield from ((f"{prefix}{name}.{index}", config, name, index) for index in range(len(value)))


def read_settings(config: Any) -> dict[str, int | None]:
    """Return the entries that are integers or None, by paths such as `text_config.hidden_size` or `depths.2`."""
    entries = _iterate_entries(config)
    return {path: vars(owner)[name] if i is None else vars(owner)[name][i] for path, owner, name, i in entries}


def write_settings(config: Any, settings: Mapping[str, int | None]) -> None:
    for path, owner, name, index in list(_iterate_entries(config)):
        if path in settings:
            old, new = vars(owner)[name], settings[path]
            vars(owner)[name] = new if index is None else type(old)([*old[:index], new, *old[index + 1 :]])


def resolve_entry(config: Any, path: str) -> tuple[Any, str]:
    """Return the config that owns the entry at `path`, and the rest of the path."""
    name, _, rest = path.partition(".")
    return resolve_entry(vars(config)[name], rest) if rest and is_config(vars(config).get(name)) else (config, path)


def read_entry(config: Any, path: str) -> Any:
    """Return the integer or the whole list at `path`, or None."""
    if not is_config(config):
        return None
    owner, name = resolve_entry(config, path)
    return vars(owner).get(name, read_settings(owner).get(name))


def set_entry(config: Any, path: str, value: Any) -> None:
    owner, name = resolve_entry(config, path)
    if name in vars(owner):
        vars(owner)[name] = value
    else:
        write_settings(owner, {name: value})


def write_entry(model: nn.Module, path: str, value: Any, modules: Iterable[nn.Module]) -> None:
    """Set an entry of the model's config, and of the copies of that config that any of `modules` holds."""
    root: Any = model.config
    owner, name = resolve_entry(root, path)
    shared_ids, previous = {id(item[1]) for item in _iterate_entries(root)}, read_entry(owner, name)
    configs = (vars(module).get("config") for module in modules)
    copies = [config for config in configs if type(config) is type(owner) and id(config) not in shared_ids]
    for config in owner, *copies:
        if read_entry(config, name) == previous:
            set_entry(config, name, value)


def rebuild_config(config: Any, settings: Mapping[str, int | None]) -> Any:
    """Return a copy of `config` with `settings` applied, parsed and validated as `from_pretrained` would."""
    updated = copy.deepcopy(config)
    write_settings(updated, settings)
    with suppress_warnings():
        return type(config).from_dict(updated.to_dict(), attn_implementation=config._attn_implementation)


def get_state_shapes(model: nn.Module) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in get_state(model).items()}


def compute_stock_shapes(model: Any, settings: Mapping[str, int | None]) -> Shapes | None:
    """Return the state shapes of a new `type(model)` with `settings`, or None if it rejects them."""
    try:
        config = rebuild_config(model.config, settings)
        with seed_generators(0), suppress_warnings(), torch.device("meta"):
            return get_state_shapes(type(model)(config))
    except Exception:  # config and model classes raise arbitrary exception types
        return None


@dataclass(frozen=True)
class StockCut(Cut):
    """A `Cut` that also updates the model's config."""

    settings: dict[str, int] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    """The entries of its generation config that hold token ids."""

    def apply_to[Model: nn.Module](self, model: Model) -> Model:
        pruned: Any = Cut(self.kept, {}).apply_to(model)
        for path, value in self.settings.items():
            write_entry(pruned, path, value, pruned.modules())
        for name, value in self.generation.items():
            setattr(pruned.generation_config, name, value)
        write_sizes(pruned, self.sizes)  # last, since it gives some modules a private copy of the config
        return pruned
