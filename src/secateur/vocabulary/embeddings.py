"""The tensors of a model that have one row per token, and the cut that removes some of those rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from secateur.core.errors import ModelError
from secateur.core.models import get_state
from secateur.graph.attributes import AttributeRef, list_integer_attributes
from secateur.graph.configs import TOKEN_SETTING_PATTERN, StockCut, read_settings
from secateur.graph.layers import find_source_names
from secateur.graph.tape import Tape, Value

_SIZE_NAME = re.compile("vocab|n_words")
_ID_NAME = re.compile(f"{TOKEN_SETTING_PATTERN}|^pad(ding)?_i(dx|ndex)$")


def _find_input_position(value: Value) -> int | None:
    while (
        value.producer
        and value.producer.inputs
        and (value.producer.target.is_view or value.producer.family == "to_copy")
    ):
        value = value.producer.inputs[0]
    return value.position


def _flatten_ids(value: Any) -> list[int]:
    return [value] if type(value) is int else [item for part in value for item in _flatten_ids(part)]


def _renumber_ids(value: Any, new_ids: dict[int, int]) -> Any:
    return new_ids.get(value, value) if type(value) is int else [_renumber_ids(part, new_ids) for part in value]


@dataclass(frozen=True, eq=False)
class Embeddings:
    size: int
    input_position: int
    """Of the token ids, among the tensors of a batch's inputs."""
    tensors: dict[str, int]
    """The dimension along which each tensor lists the tokens."""
    has_logits: bool

    @classmethod
    def from_tape(cls, model: nn.Module, tape: Tape, token_count: int) -> Embeddings:
        lookups = {
            (op.inputs[0].name, op.inputs[0].shape[0], _find_input_position(op.inputs[1]))
            for op in tape.ops
            if op.family == "embedding" and op.inputs[0].name and op.inputs[0].shape[0] >= token_count
        }
        sources = {(size, position) for _, size, position in lookups if position is not None}
        if len(sources) != 1:
            found = f"{len(sources)} inputs that do" if sources else "none"
            raise ModelError(
                f"structure='vocabulary' needs one input that indexes an embedding of the tokenizer's {token_count:,} "
                f"tokens, and this model has {found}."
            )
        ((size, position),), state = sources, get_state(model)
        tensors = {name: 0 for name, _, source in lookups if source == position}
        has_logits = any(value.shape[-1:] == (size,) for _, value in tape.outputs)
        if has_logits:
            products = (op for op in reversed(tape.ops) if op.family in ("linear", "addmm", "mm", "matmul"))
            output_layer = next((op for op in products if op.outputs[0].shape[-1] == size), None)
            operands = (value for value in (output_layer.inputs if output_layer else ()) if not value.from_input)
            names = [name for value in operands for name in find_source_names(value)]
            names += [name for name, tensor in state.items() if tensor.shape in ((size,), (1, size))]
            tensors |= {name: list(state[name].shape).index(size) for name in names if size in state[name].shape}
        return cls(size, position, tensors, has_logits)

    def _list_attributes(self, model: nn.Module) -> list[tuple[AttributeRef, int]]:
        pairs = (pair for name, module in model.named_modules() for pair in list_integer_attributes(module, name))
        return [(ref, value) for ref, value in pairs if "." not in ref.name]

    def _list_id_settings(self, model: nn.Module) -> tuple[dict[AttributeRef, int], dict[str, int], dict[str, Any]]:
        """The attributes, config entries and generation settings that hold token ids."""
        entries = read_settings(getattr(model, "config", None)).items()
        generation = getattr(getattr(model, "generation_config", None), "__dict__", {}).items()
        return (
            {ref: value for ref, value in self._list_attributes(model) if _ID_NAME.search(ref.name)},
            {path: value for path, value in entries if value and any(map(_ID_NAME.search, path.split(".")))},
            {name: value for name, value in generation if value and re.search(TOKEN_SETTING_PATTERN, name)},
        )

    def list_required_ids(self, model: nn.Module) -> list[int]:
        """The tokens that the model's settings name, and the first, with which data is often padded."""
        ids = _flatten_ids([0, *(settings.values() for settings in self._list_id_settings(model))])
        return [token_id for token_id in ids if 0 <= token_id < self.size]

    def create_cut(self, model: nn.Module, kept_ids: Sequence[int]) -> StockCut:
        new_ids = {old: new for new, old in enumerate(kept_ids)}
        id_settings: Sequence[dict[Any, Any]] = self._list_id_settings(model)
        attributes, entries, generation = (
            {key: new for key, old in settings.items() if (new := _renumber_ids(old, new_ids)) != old}
            for settings in id_settings
        )
        state, sizes = get_state(model), dict[Any, int]()
        sliced = {id(state[name]) for name in self.tensors}
        for ref, value in self._list_attributes(model):
            is_owner = any(id(p) in sliced for p in model.get_submodule(ref.module).parameters(recurse=False))
            is_size = _SIZE_NAME.search(ref.name) or (is_owner and ref.name in ("num_embeddings", "out_features"))
            sizes |= {ref: len(kept_ids)} if value == self.size and is_size else {}
        settings = read_settings(getattr(model, "config", None)).items()
        entries |= {path: len(kept_ids) for path, value in settings if value == self.size and _SIZE_NAME.search(path)}
        tensors = {name: {dim: list(kept_ids)} for name, dim in self.tensors.items()}
        return StockCut(tensors, sizes | attributes, entries, generation)
