"""Agreement with the dense model, which needs no labels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateur.core.arithmetic import use_fast_matmul
from secateur.core.batch import Batch, Runner
from secateur.core.nested import list_tensors
from secateur.tasks.metrics import compute_kl_divergence

_COLLAPSED_KAPPA, _COLLAPSED_VARIANCE = 0.3, 0.5
"""A model has collapsed if its top-1 agreement beyond chance, and its explained variance, are below these."""
_MAX_COLUMNS = 1024
"""The variance of wider outputs, such as a vocabulary's logits, is measured on evenly spaced columns."""


def compute_chance_rate(predictions: Tensor, targets: Tensor) -> float:
    """The rate at which the two would match if they were independent."""
    class_count = int(max(predictions.max(), targets.max())) + 1
    first, second = (np.bincount(part.cpu(), minlength=class_count) for part in (predictions, targets))
    return float(first @ second) / len(targets) ** 2


def _flatten_rows(output: Tensor, batch: Batch) -> Tensor:
    mask = batch.get_position_mask(output)
    return output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1) if mask is None else output[mask]


@use_fast_matmul()
def measure_agreement(
    dense: Runner, pruned: Runner, batches: Sequence[Batch], kept_classes: Sequence[int] | None = None
) -> dict[str, Any]:
    """The report's `top1`, `kl_divergence`, `explained_variance` and `collapsed`. One that does not apply is None.

    If `pruned` has scores only for `kept_classes`, the variance is that of those.
    """
    classes: list[Tensor] = []
    divergence = 0.0
    moments: dict[int, Tensor] = {}
    for batch in batches:
        outputs = [run(batch) for run in (dense, pruned)]
        if not any(tensor.is_floating_point() for tensor in list_tensors(outputs[0])):
            continue
        (expected, has_classes), (actual, _) = map(batch.task.select_output, outputs)
        if actual.shape != expected.shape or not expected.numel():
            continue  # a detector returns as many boxes as it finds
        expected, actual = _flatten_rows(expected, batch), _flatten_rows(actual.to(expected.device), batch)
        if has_classes:
            classes.append(torch.stack([actual.argmax(1), expected.argmax(1)]).cpu())
            divergence += len(expected) * float(compute_kl_divergence(actual, expected))
        if kept_classes is not None and expected.shape[1] > kept_classes[-1]:
            expected, actual = expected[:, kept_classes], actual[:, kept_classes]
        step = math.ceil(expected.shape[1] / _MAX_COLUMNS)
        pair = torch.stack([expected[:, ::step], actual[:, ::step]]).cpu().double().nan_to_num(0, 0, 0)
        # Softmax ignores a shift that all classes share.
        expected, actual = pair - pair.mean(2, keepdim=True) if has_classes else pair
        terms = [torch.ones_like(expected), expected, expected.square(), (actual - expected).square()]
        moments[expected.shape[1]] = moments.get(expected.shape[1], 0) + torch.stack(terms).sum(1)
    error = sum(float(errors.sum()) for *_, errors in moments.values())
    variance = sum(float((squares - sums**2 / n).sum()) for n, sums, squares, _ in moments.values())
    explained = 1 - error / variance if variance > 0 else None
    collapsed, top1 = explained is not None and explained < _COLLAPSED_VARIANCE, None
    if classes:
        actual, expected = torch.cat(classes, 1)
        top1, chance = float((actual == expected).double().mean()), compute_chance_rate(actual, expected)
        collapsed &= top1 - chance <= _COLLAPSED_KAPPA * (1 - chance)
    return {
        "top1": top1,
        "kl_divergence": divergence / len(expected) if classes else None,
        "explained_variance": explained,
        "collapsed": collapsed,
    }
