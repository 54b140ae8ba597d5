"""Stopping a command whose unpruned classifier scores no better than chance."""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn

from secateur.calibration.reader import BatchReader
from secateur.calibration.sampling import draw_samples
from secateur.checkpoint.history import get_history
from secateur.core.batch import Forward
from secateur.core.batching import run_forward
from secateur.core.errors import DataError
from secateur.core.models import seed_generators
from secateur.data.batches import Batches, SampleBatches, SampleDraw
from secateur.evaluation.agreement import compute_chance_rate
from secateur.tasks.causal_lm import CausalLMTask


@dataclass(frozen=True)
class ChanceCheckTuning:
    min_labels: int = 50
    """With fewer labels, accuracy is too noisy to compare with chance."""
    max_samples: int = 512
    """Bounds the cost of the check."""
    standard_errors: int = 2
    """The half-width of the confidence interval on accuracy: about 95%."""
    chance_multiple: int = 2
    """An accuracy above this multiple of chance passes: with many classes, it can be low and still above chance."""
    max_kappa: float = 0.2
    """The check fails if the whole confidence interval is below this Cohen's kappa."""


_TUNING = ChanceCheckTuning()


def check_above_chance(model: nn.Module, data: Batches, forward: Forward | None, source: str) -> None:
    """Raise DataError if a random sample of `data`, which was read from `source`, shows a chance score."""
    reader = BatchReader(model, forward)
    if isinstance(reader.task, CausalLMTask) or get_history(model) is not None:
        return
    if isinstance(data, SampleBatches):
        if data.class_index is None:
            return
        data = replace(data, rows=replace(data.rows, draw=SampleDraw(_TUNING.max_samples, 0)))
    with seed_generators(0):
        batches = draw_samples(data, reader, source, _TUNING.max_samples, seed=0)[1]
    pairs = torch.empty(2, 0, dtype=torch.long)
    for batch in batches:
        if batch.class_labels is None:
            return
        scores, labels, _ = batch.task.align_labels(run_forward(model, batch, source), batch)
        predictions, labels = pairs = torch.cat([pairs, torch.stack([scores.argmax(1), labels]).cpu()], 1)
        if len(labels) >= _TUNING.min_labels:
            accuracy, chance = float((predictions == labels).float().mean()), compute_chance_rate(*pairs)
            margin = _TUNING.standard_errors * math.sqrt(max(accuracy * (1 - accuracy), 1 / len(labels)) / len(labels))
            if accuracy - margin > min(_TUNING.chance_multiple * chance, (1 + chance) / 2):
                return
    if pairs.shape[1] >= _TUNING.min_labels and accuracy + margin < chance + _TUNING.max_kappa * (1 - chance):
        raise DataError(
            f"The unpruned model scores {accuracy:.1%} on {pairs.shape[1]} labels of '{source}', where "
            f"chance is {chance:.1%}. Check the preprocessing (--image-size, --mean, --std), the --weights "
            "and the labels (--label-column, --classes), or ignore the labels with --no-labels."
        )
