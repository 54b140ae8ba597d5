"""Confidence bounds on the drop between two models that were scored on the same samples."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

from secateur.evaluation.scoring import Score, compute_drop
from secateur.tasks.metrics import Accuracy

ERROR_RATE = 0.01
"""Of one bound. A search keeps the best of up to seven correlated trials, and may fail in 1 run of 20."""
_Z = float(ndtri(1 - ERROR_RATE))
_TWO_SIDED_Z = 1.96
_MAX_SCALE = 2.0**20
_MAX_JACKKNIFE_GROUPS = 256


def _estimate_variance(dense: Score, pruned: Score) -> tuple[float, int]:
    """The jackknife variance of the drop, which suits any metric, and its number of groups of samples."""
    group_count = min(len(dense.statistics), _MAX_JACKKNIFE_GROUPS)
    groups = np.arange(len(dense.statistics)) % group_count
    drops = [compute_drop(dense, pruned, groups != group) for group in range(group_count)]
    is_defined = group_count > 1 and np.isfinite(drops).all()
    return float(np.var(drops)) * (group_count - 1) if is_defined else math.inf, group_count


def compute_drop_interval(dense: Score, pruned: Score) -> list[float] | None:
    """The two-sided 95% interval of the drop."""
    if math.isinf(variance := _estimate_variance(dense, pruned)[0]):
        return None
    if type(dense.metric) is Accuracy:
        # Agresti and Min's half count each way: models that agree on a few samples may still differ.
        variance += 1 / dense.statistics[:, 1].sum() ** 2
    drop, margin = compute_drop(dense, pruned), _TWO_SIDED_Z * math.sqrt(variance)
    return [drop - margin, drop + margin]


def _compute_tango_bound(loss_rate: float, gain_rate: float, count: float) -> float:
    """Tango's score bound on a difference of paired proportions, which holds with few discordant pairs."""
    low, high = loss_rate - gain_rate, 1.0
    for _ in range(50):
        drop = (low + high) / 2
        # The maximum-likelihood rate of gains, given that the true drop is `drop`.
        linear = (2 - loss_rate + gain_rate) * drop - loss_rate - gain_rate
        fitted_gain = (math.sqrt(max(linear**2 + 8 * gain_rate * drop * (1 - drop), 0)) - linear) / 4
        variance = max(2 * fitted_gain + drop * (1 - drop), 0) / count
        low, high = (low, drop) if drop - loss_rate + gain_rate > _Z * math.sqrt(variance) else (drop, high)
    return high


def compute_drop_bound(dense: Score, pruned: Score, scale: float = 1.0) -> float:
    """The one-sided upper bound on the true drop, as it would be with `scale` times as many samples."""
    weights = dense.statistics[:, -1]
    if type(dense.metric) is Accuracy and np.isin(weights, (0, 1)).all():
        changes = (dense.statistics[:, 0] - pruned.statistics[:, 0])[weights > 0]
        return _compute_tango_bound(float((changes > 0).mean()), float((changes < 0).mean()), scale * len(changes))
    variance, group_count = _estimate_variance(dense, pruned)
    if math.isinf(variance):
        return math.inf
    margin = stdtrit(scale * group_count - 1, 1 - ERROR_RATE) * math.sqrt(variance / scale)
    if dense.metric.is_bounded:
        # Samples that were not drawn may lose their whole score, even if all that were drawn agree.
        margin = math.hypot(margin, abs(dense.value) * _Z**2 / (scale * weights.sum() + _Z**2))
    return float(compute_drop(dense, pruned) + margin)


def estimate_required_samples(dense: Score, pruned: Score, max_drop: float) -> int | None:
    """How many samples with the same results would bring the bound within `max_drop`, if any would."""
    if compute_drop_bound(dense, pruned, _MAX_SCALE) > max_drop:
        return None
    low, high = dense.sample_count - 1, int(dense.sample_count * _MAX_SCALE)
    while high - low > 1:
        middle = (low + high) // 2
        is_certified = compute_drop_bound(dense, pruned, middle / dense.sample_count) <= max_drop
        low, high = (low, middle) if is_certified else (middle, high)
    return high
