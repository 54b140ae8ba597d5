"""The fallback task, which infers class scores from the names and shapes of the outputs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from secateur.core.batch import IGNORE_INDEX, Batch, LabelledRows, Metric, TaskOutput
from secateur.core.errors import DataError
from secateur.core.nested import list_named_tensors
from secateur.tasks.metrics import Accuracy, RelativeError


class GenericTask:
    def matches_model(self, model: nn.Module) -> bool:
        return True

    def is_logits(self, key: str, output: Tensor) -> bool:
        return output.ndim > 1 and output.shape[-1] > 1 and (key.endswith("logits") or output.ndim == 2)

    def select_output(self, outputs: Any) -> TaskOutput:
        candidates = [(key, tensor) for key, tensor in list_named_tensors(outputs) if tensor.is_floating_point()]
        if not candidates:
            raise DataError("The model returns no floating-point tensor.")
        key, tensor = next((item for item in candidates if item[0] == "logits"), candidates[0])
        return TaskOutput(tensor, self.is_logits(key, tensor))

    def get_labels(self, batch: Batch) -> Tensor | None:
        if isinstance(batch.labels, Tensor):
            return None if batch.labels.is_floating_point() else batch.labels.long()
        if isinstance(batch.labels, list | tuple) and all(type(label) is int for label in batch.labels):
            return torch.tensor(batch.labels)
        return None

    def get_prompt(self, batch: Batch) -> Tensor | None:
        return None

    def _pair_positions(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Drop or shift positions, so that each remaining row of `logits` predicts its label."""
        return logits, labels

    def align_labels(self, outputs: Any, batch: Batch) -> LabelledRows:
        logits, labels = self.select_output(outputs).tensor, self.get_labels(batch)
        assert labels is not None
        labels = labels.to(logits.device)
        if labels.shape == (len(logits), 1) and logits.ndim == 2:
            labels = labels[:, 0]
        if logits.ndim > 3 or (logits.ndim == 3 and logits.shape[:-1] != labels.shape):
            logits = logits.movedim(1, -1)
        if logits.shape[:-1] != labels.shape:
            raise DataError(f"Labels of shape {tuple(labels.shape)} do not fit outputs of shape {tuple(logits.shape)}.")
        logits, labels = self._pair_positions(logits, labels)
        indices = (labels != IGNORE_INDEX).nonzero(as_tuple=True)
        logits, labels = logits[indices].float(), labels[indices]
        if logits.shape[1] == 1:
            logits = functional.pad(logits, (1, 0))  # a single logit is binary classification
        if len(labels) and not 0 <= labels.min() <= labels.max() < logits.shape[1]:
            invalid = labels.min() if labels.min() < 0 else labels.max()
            raise DataError(f"The label {int(invalid)} is not one of the model's {logits.shape[1]} classes.")
        return LabelledRows(logits, labels, indices[0])

    def compute_loss(self, outputs: Any, batch: Batch) -> Tensor:
        logits, labels, _ = self.align_labels(outputs, batch)
        return functional.cross_entropy(logits, labels, reduction="sum") / max(len(labels), 1)

    def create_metric(self, batch: Batch) -> Metric:
        return RelativeError() if self.get_labels(batch) is None else Accuracy()
