"""Scoring models on labelled or unlabelled batches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from secateur.core.arithmetic import use_fast_matmul
from secateur.core.batch import Batch, Metric, Runner
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import DataError
from secateur.tasks.metrics import Accuracy


@dataclass(frozen=True, eq=False)
class Score:
    metric: Metric
    sample_count: int
    statistics: NDArray[np.float64]
    classes: NDArray[np.int64] | None = None
    """Each sample's label, where it has exactly one."""

    def compute_signed_value(self, rows: NDArray[np.bool_] | slice = np.s_[:]) -> float:
        """The metric on `rows` of the statistics, signed so that higher is better. NaN counts as worst."""
        with np.errstate(all="ignore"):
            value = self.metric.compute_value(self.statistics[rows])
        return (value if self.metric.higher_is_better else -value) if math.isfinite(value) else -math.inf

    @property
    def signed_value(self) -> float:
        return self.compute_signed_value()

    @property
    def value(self) -> float:
        return self.signed_value * (1 if self.metric.higher_is_better else -1)


def compute_drop(dense: Score, pruned: Score, rows: NDArray[np.bool_] | slice = np.s_[:]) -> float:
    return dense.compute_signed_value(rows) - pruned.compute_signed_value(rows)


@use_fast_matmul()
def score_models(
    runners: Sequence[Runner],
    batches: Iterable[Batch],
    name: str,
    metric: Metric | None = None,
    dense: Runner | None = None,
) -> list[Score]:
    """Score each of `runners` in one pass over `batches`, by `metric` or else by the task's default.

    A metric that compares outputs takes those of `dense`, by default the first runner, as its reference.
    """
    dense = dense or runners[0]
    parts, sample_count, metric_names = [], 0, set()
    for index, batch in enumerate(batches):
        batch_metric = metric or batch.task.create_metric(batch)
        metric_names.add(batch_metric.name)
        sample_count += len(batch)
        if get_distributed_context().is_assigned(index):
            needed = [*runners, dense] if batch_metric.needs_dense_outputs else runners
            outputs = {runner: runner(batch) for runner in dict.fromkeys(needed)}
            rows = [batch_metric.collect_statistics(outputs[r], outputs.get(dense), batch) for r in runners]
            labels = batch.class_labels if type(batch_metric) is Accuracy else None
            classes = labels.flatten().cpu() if labels is not None and labels.numel() == len(labels) else None
            parts.append((torch.stack(rows), classes))
    if len(metric_names) > 1:
        raise DataError(f"Some batches of `{name}` have labels and some do not.")
    row_parts, class_parts = zip(*chain(*get_distributed_context().all_gather_object(parts)), strict=True)
    statistics = torch.cat(row_parts, 1).numpy()
    if not statistics[0, :, -1].any():
        raise DataError(f"`{name}` has nothing to score: every label is ignored, or every output is zero.")
    all_classes = None if any(part is None for part in class_parts) else torch.cat(class_parts).numpy()
    return [Score(batch_metric, sample_count, model_rows, all_classes) for model_rows in statistics]
