"""The pruning history that is attached to a pruned model, so that it can be saved at any later time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from secateur.checkpoint.manifest import ConfigEntry, CutAxis, CutStack, History, SizeAttribute
from secateur.checkpoint.sentence_models import MODEL_CONFIG_FILE, find_backbone_name, is_sentence_model
from secateur.core.errors import CheckpointError
from secateur.core.files import PathLike
from secateur.core.models import get_state
from secateur.graph.attributes import AttributeRef
from secateur.graph.configs import StockCut, compute_stock_shapes, get_state_shapes, read_settings
from secateur.graph.dropped import Dropped
from secateur.graph.layer_cuts import LayerCut
from secateur.graph.stacks import has_prefix
from secateur.graph.surgery import Cut
from secateur.sparse.layers import BlockSparse

_HISTORY_ATTRIBUTE = "_secateur_history"


def _refuse_save_pretrained(save_directory: PathLike = "", *_: Any, **__: Any) -> NoReturn:
    # A SentenceTransformer that was given this model as its backbone has written one file by now.
    partial_file = Path(save_directory) / MODEL_CONFIG_FILE
    if save_directory and list(partial_file.parent.glob("*")) == [partial_file]:
        partial_file.unlink()
    raise CheckpointError(
        "The config of this pruned model cannot describe it, so from_pretrained could not load the directory. "
        "Use secateur.save and secateur.load, or prune with structure=Channels(stock_config=True)."
    )


def _refuse_sentence_save(*_: Any, **__: Any) -> NoReturn:
    raise CheckpointError(
        "The config of this pruned model cannot describe it, so sentence-transformers could not load the "
        "directory. Use secateur.save and secateur.load, or `secateur prune --stock-config`."
    )


def _rename_entries(history: History, rename: Callable[[str], str | None]) -> History:
    """`rename` maps a name with a final dot to another such name, or to None to drop its entry."""

    def rename_keys[Entry](entries: Iterable[tuple[str, Entry]]) -> Iterator[tuple[str, Entry]]:
        renamed = ((rename(f"{name}.".removeprefix(".")), entry) for name, entry in entries)
        return ((name.removesuffix("."), entry) for name, entry in renamed if name is not None)

    sizes = rename_keys((size.module, size) for size in history.sizes)
    return History(
        tensors=dict(rename_keys(history.tensors.items())),
        sizes=[size.model_copy(update={"module": name}) for name, size in sizes],
        layers=dict(rename_keys(history.layers.items())),
        config=history.config,
        generation=history.generation,
        vocabulary_size=history.vocabulary_size,
    )


def extract_history(history: History, module_name: str) -> History:
    """The part of `history` that concerns one submodule, with names relative to it."""
    prefix = f"{module_name}."
    return _rename_entries(history, lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None)


def remove_modules(history: History, modules: Sequence[str]) -> History:
    """`history` without the entries of `modules` and their submodules."""
    return _rename_entries(history, lambda name: None if has_prefix([name], modules) else name)


def get_history(model: nn.Module) -> History | None:
    """The backbone of a sentence-transformers model has a separate history, since it can be pruned alone."""
    text = vars(model).get(_HISTORY_ATTRIBUTE)
    history = None if text is None else History.model_validate_json(text)
    name = find_backbone_name(model)
    if not name or (backbone_history := get_history(model.get_submodule(name))) is None:
        return history
    head, body = remove_modules(history or History(), [name]), _rename_entries(backbone_history, f"{name}.".__add__)
    merged = {"tensors": head.tensors | body.tensors, "sizes": head.sizes + body.sizes}
    return body.model_copy(update=merged | {"layers": head.layers | body.layers})


def has_replaced_modules(model: nn.Module) -> bool:
    return any(isinstance(module, BlockSparse | Dropped) for module in model.modules())


def is_stock_loadable(model: nn.Module, history: History) -> bool:
    """Whether pruning updated the model's config, and that still describes it."""
    name = find_backbone_name(model)
    if not (history.config or history.layers) or (name and remove_modules(history, [name]).tensors):
        return False
    backbone = model.get_submodule(name)
    return compute_stock_shapes(backbone, {}) == get_state_shapes(backbone)


def _guard_save_methods(module: nn.Module, is_loadable: bool) -> None:
    """Make the library's own save methods raise if the library could not load what they write."""
    overrides = {"save_pretrained": _refuse_save_pretrained}
    if is_sentence_model(module):
        overrides = dict.fromkeys(["save", "save_pretrained", "push_to_hub"], _refuse_sentence_save)
    for method_name in overrides:
        vars(module).pop(method_name, None)
    if not is_loadable:
        vars(module).update(overrides)


def attach_history(model: nn.Module, history: History) -> None:
    # As JSON, it is cheap to copy and needs no Secateur class to unpickle.
    vars(model)[_HISTORY_ATTRIBUTE] = history.model_dump_json(include=set(History.model_fields))
    if backbone_name := find_backbone_name(model):
        attach_history(model.get_submodule(backbone_name), extract_history(history, backbone_name))
    is_stock = is_stock_loadable(model, history)
    for name, module in model.named_modules():
        if hasattr(module, "save_pretrained"):
            changes = extract_history(history, name) if name else history
            is_pruned = bool(changes.tensors or changes.layers)
            _guard_save_methods(module, is_loadable=not has_replaced_modules(module) and (is_stock or not is_pruned))


def mark_pruned(model: nn.Module) -> None:
    """Attach a history to `model`, even an empty one, and disable `save_pretrained` where it would not load."""
    attach_history(model, get_history(model) or History())


def extend_history(model: nn.Module, cut: Cut) -> History:
    """The history of `model` after `cut` is applied, in the indices of the original dense model."""
    previous, state = get_history(model) or History(), get_state(model)
    tensors = dict(previous.tensors)
    for name, kept in cut.kept.items():
        axes = {axis.dim: axis for axis in tensors.get(name, [])}
        for dim, indices in kept.items():
            old_axis = axes.get(dim)
            size = old_axis.size if old_axis else state[name].shape[dim]
            axes[dim] = CutAxis(dim=dim, size=size, kept=[old_axis.kept[i] for i in indices] if old_axis else indices)
        tensors[name] = list(axes.values())
    sizes = {get_attribute_ref(size): size for size in previous.sizes}
    for ref, pruned in cut.sizes.items():
        dense = sizes[ref].dense if ref in sizes else ref.read_value(model)
        sizes[ref] = SizeAttribute(module=ref.module, name=ref.name, item=ref.item, dense=dense or 0, pruned=pruned)
    config, settings = dict(previous.config), read_settings(getattr(model, "config", None))
    if isinstance(cut, StockCut):
        for path, pruned in cut.settings.items():
            config[path] = ConfigEntry(dense=config[path].dense if path in config else settings[path], pruned=pruned)
    generation = previous.generation | (cut.generation if isinstance(cut, StockCut) else {})
    changes = {"tensors": tensors, "sizes": list(sizes.values()), "config": config, "generation": generation}
    return previous.model_copy(update=changes)


def _extend_by_layers(model: nn.Module, cut: LayerCut) -> History:
    previous, new_names = get_history(model) or History(), cut.map_children(model)

    def rename_child(name: str) -> str | None:
        child = next((child for child in new_names if name.startswith(f"{child}.")), None)
        return name if child is None else (new_name := new_names[child]) and new_name + name.removeprefix(child)

    history = _rename_entries(previous, rename_child)
    old = history.layers.get(cut.stack, CutStack(size=cut.size, kept=list(range(cut.size)), config={}))
    stack = CutStack(size=old.size, kept=[old.kept[index] for index in cut.kept], config=cut.config | old.config)
    return history.model_copy(update={"layers": history.layers | {cut.stack: stack}})


def apply_cuts[Model: nn.Module](model: Model, cuts: Iterable[Cut | LayerCut]) -> Model:
    """A copy of `model` after `cuts`, with its history."""
    for cut in cuts:
        history = _extend_by_layers(model, cut) if isinstance(cut, LayerCut) else extend_history(model, cut)
        attach_history(model := cut.apply_to(model), history)
    return model


def get_attribute_ref(size: SizeAttribute) -> AttributeRef:
    return AttributeRef(size.module, size.name, size.item)


def rebuild_cut(history: History, dense: nn.Module) -> Cut:
    """The `Cut` that `history` describes. Raises CheckpointError if it does not match `dense`."""
    state = get_state(dense)
    for name, axes in history.tensors.items():
        if name not in state:
            raise CheckpointError(f"its '{name}' is missing")
        shape = tuple(state[name].shape)
        for axis in axes:
            if shape[axis.dim : axis.dim + 1] != (axis.size,):
                raise CheckpointError(
                    f"its '{name}' has shape {shape}, where dimension {axis.dim} had size {axis.size}"
                )
    settings = read_settings(getattr(dense, "config", None))
    for path, setting in history.config.items():
        if settings.get(path, -1) != setting.dense:
            raise CheckpointError(f"its 'config.{path}' is not a size of {setting.dense}")
    for size in history.sizes:
        value = get_attribute_ref(size).read_value(dense)
        # A module may have been given its own config after the shared one had shrunk.
        is_config_size = size.name.rpartition(".")[2] in {path.rpartition(".")[2] for path in history.config}
        if value is None or (value < size.dense if is_config_size else value != size.dense):
            raise CheckpointError(f"its '{size.module}.{size.name}' is not a size of {size.dense}")
    kept = {name: {axis.dim: axis.kept for axis in axes} for name, axes in history.tensors.items()}
    sizes = {get_attribute_ref(size): size.pruned for size in history.sizes}
    generation = history.generation if getattr(dense, "generation_config", None) else {}
    return StockCut(kept, sizes, {path: setting.pruned for path, setting in history.config.items()}, generation)
