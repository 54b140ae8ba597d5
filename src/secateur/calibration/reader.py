"""Converting the user's batches, of any documented form, into `Batch`es."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch, Forward, Task, call_with_arguments
from secateur.core.errors import DataError
from secateur.core.models import get_forward_parameters
from secateur.core.nested import list_tensors
from secateur.core.settings import iterate_with_caller_defaults
from secateur.tasks.registry import detect_task


def _count_required_inputs(model: nn.Module) -> int:
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = get_forward_parameters(model).values()
    return max(1, sum(p.kind in positional and p.default is p.empty for p in parameters))


def _create_decoder_inputs(model: nn.Module, labels: Any) -> Tensor | None:
    """The `decoder_input_ids` that an encoder-decoder would derive from `labels`, which it is not passed."""
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return shift(labels)
    config: Any = getattr(model, "config", None)
    if not getattr(config, "is_encoder_decoder", False) or not isinstance(labels, Tensor) or labels.ndim != 2:
        return None
    shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return shifted.masked_fill(shifted < 0, config.pad_token_id)


def _accepts_mapping(model: nn.Module, keywords: Mapping[str, Any]) -> bool:
    """Whether forward's one argument is the mapping itself, as in `forward(self, features)`."""
    parameters = [item for item in get_forward_parameters(model).values() if item.kind is not item.VAR_KEYWORD]
    first = parameters[0] if len(parameters) == 1 else None
    return first is not None and first.kind is first.POSITIONAL_OR_KEYWORD and first.name not in keywords


def _has_valid_values(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    low, high = torch.aminmax(tensor)
    # An additive attention mask is made of 0 and -inf.
    return bool((low.isfinite() and high.isfinite()) or (high == 0 and tensor[tensor.isfinite()].min() == 0))


@dataclass(frozen=True, eq=False)
class BatchReader:
    model: nn.Module
    forward: Forward | None = None

    @cached_property
    def task(self) -> Task:
        return detect_task(self.model)

    def _convert_mapping(self, raw: Mapping[str, Any], labels: Any) -> Batch:
        keywords = dict(raw)
        labels = keywords.pop("labels", labels)
        if keywords.get("use_cache"):
            keywords["use_cache"] = False  # as an output, the cache would pin the attention heads
        needs_decoder_inputs = labels is not None and "decoder_input_ids" not in keywords
        if needs_decoder_inputs and (token_ids := _create_decoder_inputs(self.model, labels)) is not None:
            keywords["decoder_input_ids"] = token_ids
        return Batch(((), keywords), call_with_arguments, self.task, labels)

    def convert_batch(self, raw: Any) -> Batch:
        if isinstance(raw, Batch):
            return raw
        if self.forward is not None:
            labels = raw[-1] if isinstance(raw, list | tuple) and len(raw) > 1 else None
            return Batch(raw, self.forward, self.task, raw.get("labels") if isinstance(raw, Mapping) else labels)
        if isinstance(raw, Tensor):
            return Batch(((raw,), {}), call_with_arguments, self.task)
        if isinstance(raw, Mapping):
            return self._convert_mapping(raw, None)
        if not isinstance(raw, list | tuple) or not raw:
            raise DataError(
                f"A batch must be a tensor, a mapping or a non-empty sequence, not {type(raw).__name__}. "
                "For other batches, pass forward=lambda model, batch: ..."
            )
        count = 1 if isinstance(raw[0], Mapping) else _count_required_inputs(self.model)
        if len(raw) not in (count, count + 1):
            raise DataError(
                f"A batch has {len(raw)} items, but the model's forward requires {count}, which the labels may "
                "follow. Use a mapping of keyword arguments, or pass forward=lambda model, batch: ..."
            )
        labels = raw[count] if len(raw) > count else None
        if isinstance(raw[0], Mapping) and not _accepts_mapping(self.model, raw[0]):
            return self._convert_mapping(raw[0], labels)
        return Batch((tuple(raw[:count]), {}), call_with_arguments, self.task, labels)

    def convert_batches(self, indexed: Iterable[tuple[int, Any]], name: str) -> Iterator[Batch]:
        """Convert and check each batch. Errors refer to it by its index in the data called `name`."""
        is_empty = True
        for index, raw in iterate_with_caller_defaults(indexed):
            batch = self.convert_batch(raw)
            if not all(map(_has_valid_values, list_tensors(batch.inputs))):
                raise DataError(f"Batch {index} of `{name}` contains NaN or infinity.")
            if len(batch):
                is_empty = False
                yield batch
        if is_empty:
            raise DataError(f"`{name}` is empty: it gave no samples.")

    def read_batches(self, data: Iterable[Any], name: str = "data") -> Iterator[Batch]:
        if isinstance(data, Tensor | Mapping | str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise DataError(
                f"`{name}` must be an iterable of batches, such as a DataLoader, not {type(data).__name__}. "
                "Put a single batch in a list."
            )
        return self.convert_batches(enumerate(iterate_with_caller_defaults(data)), name)
