"""The built-in metrics, the adapter for a user's metric, and the divergence from the dense outputs."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from secateur.core.batch import Batch, Metric, UserMetric
from secateur.core.errors import DataError, SecateurError
from secateur.core.nested import list_tensors, map_tensors
from secateur.core.settings import use_caller_defaults

MAX_DIVERGENCE = 0.5
"""Beyond it, a quantised file no longer computes its model."""


def _compute_mean(statistics: NDArray[np.float64]) -> np.float64:
    return statistics[:, 0].sum() / statistics[:, 1].sum()


class Accuracy:
    name, higher_is_better, needs_dense_outputs, is_bounded = "accuracy", True, False, True

    def _score_rows(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.argmax(1) == labels).float()

    def _weigh_rows(self, labels: Tensor) -> Tensor:
        return torch.ones(len(labels), dtype=torch.float64)

    def collect_statistics(self, outputs: Any, dense_outputs: Any, batch: Batch) -> Tensor:
        if (batch_labels := batch.class_labels) is None:
            raise DataError(f"metric={self.name!r} needs class labels, and the data has none.")
        logits, labels, sample_indices = batch.task.align_labels(outputs, batch)
        scores = self._score_rows(logits, labels).cpu().double()  # MPS has no float64
        rows = torch.stack([scores, self._weigh_rows(labels)], 1)
        return rows.new_zeros(len(batch_labels), 2).index_add_(0, sample_indices.cpu(), rows)

    def compute_value(self, statistics: NDArray[np.float64]) -> float:
        return float(_compute_mean(statistics))


class Perplexity(Accuracy):
    name, higher_is_better, is_bounded = "perplexity", False, False

    def _score_rows(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="none")

    def compute_value(self, statistics: NDArray[np.float64]) -> float:
        return float(np.exp(_compute_mean(statistics)))


class BitsPerByte(Perplexity):
    """Comparable between tokenizers. `byte_counts` gives the length of each token's text."""

    name = "bits per byte"

    def __init__(self, byte_counts: Tensor) -> None:
        self._byte_counts = byte_counts

    def _weigh_rows(self, labels: Tensor) -> Tensor:
        return self._byte_counts[labels.cpu()].double()

    def compute_value(self, statistics: NDArray[np.float64]) -> float:
        return float(_compute_mean(statistics) / np.log(2))


class RelativeError:
    name, higher_is_better, needs_dense_outputs, is_bounded = "relative error", False, True, False

    def collect_statistics(self, outputs: Any, dense_outputs: Any, batch: Batch) -> Tensor:
        actual, expected = (batch.select_output(item).float() for item in (outputs, dense_outputs))
        if actual.shape != expected.shape:
            raise DataError("The outputs vary in shape, so they cannot be compared. Pass forward= to fix it.")
        if (mask := batch.get_position_mask(actual)) is not None:
            actual, expected = actual * mask[..., None], expected * mask[..., None]
        row_count = len(batch) if actual.shape[:1] == (len(batch),) else 1
        columns = (part.cpu().double().reshape(row_count, -1) for part in (actual - expected, expected))
        return torch.stack([column.square().sum(1) for column in columns], 1)

    def compute_value(self, statistics: NDArray[np.float64]) -> float:
        return float(np.sqrt(_compute_mean(statistics)))


class BatchMetric:
    """The mean of a user's `function(outputs, labels)` over the batches. `keyword` names it in errors."""

    higher_is_better, needs_dense_outputs, is_bounded = True, False, True

    def __init__(self, function: UserMetric, keyword: str = "metric") -> None:
        self.function, self.keyword, self.name = function, keyword, get_metric_name(function)

    @use_caller_defaults()
    def score_batch(self, outputs: Any, batch: Batch) -> float:
        outputs = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, outputs)
        labels = map_tensors(lambda tensor: tensor.to(list_tensors(outputs)[0].device), batch.labels)
        try:
            return float(self.function(outputs, labels))
        except (TypeError, ValueError, AttributeError) as error:
            raise SecateurError(
                f"{self.keyword}={self.name} must map (outputs, labels) to one number: {error}"
            ) from error

    def collect_statistics(self, outputs: Any, dense_outputs: Any, batch: Batch) -> Tensor:
        return len(batch) * torch.tensor([[self.score_batch(outputs, batch), 1]], dtype=torch.float64)

    def compute_value(self, statistics: NDArray[np.float64]) -> float:
        return float(_compute_mean(statistics))


METRICS: dict[str, Metric] = {metric.name: metric for metric in (Accuracy(), Perplexity(), RelativeError())}


def get_metric_name(metric: str | UserMetric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def resolve_metric(metric: str | UserMetric) -> Metric:
    return METRICS[metric] if isinstance(metric, str) else BatchMetric(metric)


def compute_divergence(outputs: Any, dense_outputs: Any, batch: Batch) -> Tensor:
    """The KL divergence from the dense class scores. For other outputs, the relative squared error."""
    actual, (expected, is_logits) = batch.select_output(outputs).float(), batch.task.select_output(dense_outputs)
    if (mask := batch.get_position_mask(actual)) is not None:
        actual, expected = actual[mask], expected[mask]
    if not is_logits:
        return (actual - expected).square().sum() / (expected.float().square().sum() + 1e-30)
    return compute_kl_divergence(actual, expected)


def compute_kl_divergence(actual: Tensor, expected: Tensor) -> Tensor:
    """The mean over rows of logits, in nats."""
    actual, expected = (logits.float().log_softmax(-1).clamp(min=-1e4) for logits in (actual, expected))
    return (expected.exp() * (expected - actual)).sum(-1).mean()
