"""One representation of every kind of batch, and the `Task` and `Metric` protocols that interpret it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secateur.core.models import get_device, get_float_dtype
from secateur.core.nested import list_named_tensors, list_tensors, map_tensors
from secateur.core.schema import register_schema
from secateur.core.settings import use_caller_defaults

type Forward = Callable[[Any, Any], Any]
type Runner = Callable[[Batch], Any]
"""Maps a batch to the outputs of one model."""
IGNORE_INDEX = -100
"""The label of a position that the loss ignores, as in PyTorch and transformers."""
type UserMetric = Callable[[Any, Any], float]


def call_with_arguments(model: nn.Module, inputs: tuple[Sequence[Any], Mapping[str, Any]]) -> Any:
    return model(*inputs[0], **inputs[1])


@register_schema("Batch", "inputs forward labels channels_last")
@dataclass(frozen=True, eq=False)
class Batch:
    """Inputs, the way to call a model on them, their labels if they have any, and the task that interprets those."""

    inputs: Any
    forward: Forward
    task: Task = field(compare=False)
    labels: Any = None
    channels_last: bool = False

    def __len__(self) -> int:
        tensors = [tensor for tensor in list_tensors(self.inputs) if tensor.ndim]
        if self._is_image_list(tensors):
            return len(tensors)
        return len(tensors[0]) if tensors else 1

    def _is_image_list(self, tensors: list[Tensor]) -> bool:
        """Whether this is a detector's batch: one (channels, height, width) tensor per sample."""
        return (
            self.forward is not call_with_arguments
            and isinstance(self.inputs, list | tuple)
            and all(tensor.ndim == 3 and len(tensor) == 3 and tensor.is_floating_point() for tensor in tensors)
            and bool(tensors)
        )

    @property
    def element_count(self) -> int:
        return max(1, sum(tensor.numel() for tensor in list_tensors(self.inputs)))

    def select_samples(self, samples: slice | list[int]) -> Batch:
        """The batch indexed by `samples`, assuming that axis 0 is the batch axis."""
        size = len(self)

        def select_rows(tensor: Tensor) -> Tensor:
            return tensor[samples] if tensor.ndim and len(tensor) == size else tensor

        return replace(self, inputs=map_tensors(select_rows, self.inputs), labels=map_tensors(select_rows, self.labels))

    def clone_tensors(self) -> Batch:
        """A copy that is safe to store, since a stream may reuse one buffer for every batch."""
        inputs, labels = map_tensors(lambda tensor: tensor.detach().clone(), [self.inputs, self.labels])
        return replace(self, inputs=inputs, labels=labels)

    def copy_to_model(self, model: nn.Module) -> Batch:
        """A copy on the model's device, which the model is free to overwrite."""
        device, dtype = get_device(model), get_float_dtype(model)

        def copy_tensor(tensor: Tensor) -> Tensor:
            layout = torch.channels_last if self.channels_last and tensor.ndim == 4 else torch.preserve_format
            target_dtype = dtype if tensor.is_floating_point() else None
            return tensor.detach().to(device, target_dtype, copy=True, memory_format=layout)

        return replace(self, inputs=map_tensors(copy_tensor, self.inputs))

    def run_model(self, model: nn.Module) -> Any:
        inputs = self.copy_to_model(model).inputs
        with use_caller_defaults():
            return self.forward(model, inputs)

    @property
    def class_labels(self) -> Tensor | None:
        return self.task.get_labels(self)

    def select_output(self, outputs: Any) -> Tensor:
        return self.task.select_output(outputs).tensor

    def move_labels(self, model: nn.Module) -> Any:
        return map_tensors(lambda tensor: tensor.to(get_device(model)), self.labels)

    def get_row_mask(self, row_count: int) -> Tensor | None:
        """Which of a layer's `row_count` rows are not padding, if they are this batch's tokens."""
        return next((mask.flatten() for mask in self.get_token_masks() if mask.numel() == row_count), None)

    def get_position_mask(self, output: Tensor) -> Tensor | None:
        """Which positions of a (samples, tokens, width) output are not padding."""
        masks = (mask for mask in self.get_token_masks() if output.ndim == 3 and output.shape[:2] == mask.shape)
        return next((mask.to(output.device) for mask in masks), None)

    def get_token_masks(self) -> list[Tensor]:
        """The attention masks, as booleans, which are False at padding."""
        tensors = list_named_tensors(self.inputs)
        return [mask != 0 for key, mask in tensors if key.endswith("attention_mask") and mask.ndim == 2]


class TaskOutput(NamedTuple):
    tensor: Tensor
    is_logits: bool
    """Whether the last axis holds class scores."""


class LabelledRows(NamedTuple):
    """The positions of a batch that have a class label."""

    logits: Tensor
    labels: Tensor
    sample_indices: Tensor


class Metric(Protocol):
    """`compute_value` sees the statistics of the whole data set, so a metric may be corpus-level."""

    name: str
    higher_is_better: bool
    needs_dense_outputs: bool
    is_bounded: bool
    """Whether a sample can lose at most its score, which bounds the risk from samples that were not drawn."""

    def collect_statistics(self, outputs: Any, dense_outputs: Any, batch: Batch) -> Tensor:
        """One float64 row on the CPU per independent sample. The last column is the row's weight."""

    def compute_value(self, statistics: NDArray[np.float64]) -> float: ...


class Task(Protocol):
    def matches_model(self, model: nn.Module) -> bool: ...

    def is_logits(self, key: str, output: Tensor) -> bool:
        """Whether the last axis of the output named `key` holds class scores."""

    def select_output(self, outputs: Any) -> TaskOutput:
        """The output that is scored and distilled."""

    def get_labels(self, batch: Batch) -> Tensor | None:
        """The class labels of `batch`, if it has any."""

    def get_prompt(self, batch: Batch) -> Tensor | None:
        """The token ids from which the model generates, or None if the task has no decoding phase."""

    def align_labels(self, outputs: Any, batch: Batch) -> LabelledRows:
        """Pair the logits in `outputs` with the labels of `batch`, which must have some."""

    def compute_loss(self, outputs: Any, batch: Batch) -> Tensor:
        """The supervised loss on `batch`, which must have labels."""

    def create_metric(self, batch: Batch) -> Metric:
        """The default metric for data like `batch`."""
