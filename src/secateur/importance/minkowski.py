"""Channel importance as a Minkowski distance over the importances of the channel's weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from secateur.core.batch import Batch
from secateur.core.errors import SecateurError
from secateur.core.schema import register_schema
from secateur.cost.counts import FloatArray
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.interpreter import recompute_value
from secateur.graph.tape_cache import TapeCache
from secateur.importance.ranking import Ranking
from secateur.importance.weight_metrics import (
    NAMED_METRICS,
    Producer,
    WeightMetric,
    compute_weight_importances,
    find_producers,
)


@register_schema("Minkowski", "metric p")
@dataclass(frozen=True)
class Minkowski:
    """Rank each channel by the p-distance from zero of its weights' importances.

    Args:
        metric: "magnitude", "gradient", "taylor", "fisher", "activation" or "mask"; a dict of masks by parameter
            name; or a function `(name, weight) -> importances`.
        p: The order of the distance, from 0, which counts non-zeros, to `math.inf`, which takes the maximum.
    """

    metric: WeightMetric = "magnitude"
    p: float = 2

    def __post_init__(self) -> None:
        if isinstance(self.p, bool) or not isinstance(self.p, Real) or not self.p >= 0:
            raise SecateurError(f"p={self.p!r} must be 0, a positive number or math.inf.")
        is_valid = self.metric in NAMED_METRICS if isinstance(self.metric, str) else callable(self.metric)
        if not is_valid and not isinstance(self.metric, Mapping):
            raise SecateurError(f"metric={self.metric!r} is not one of {NAMED_METRICS}, a dict of masks or a function.")

    def rank_units(self, graph: DependencyGraph, tapes: TapeCache, batches: Sequence[Batch]) -> Ranking:
        producers, unit_count = find_producers(graph), len(graph.units.group_of)
        importances = compute_weight_importances(self.metric, producers, tapes, batches)
        weights = [recompute_value(producer.weight, tapes.state) for producer in producers]
        distances = _compute_distances(producers, importances, self.p, unit_count)
        tie_breakers = [_compute_distances(producers, tensors, 2, unit_count) for tensors in (weights, importances)]
        # One order over all groups, each divided by its mean so that their scales are comparable.
        keys = [_normalize_by_group(graph, key) for key in (*tie_breakers, distances)]
        return Ranking(np.lexsort(keys).argsort().astype(float), distances=distances)


def _compute_distances(
    producers: Sequence[Producer], importances: Sequence[Tensor | None], p: float, unit_count: int
) -> FloatArray:
    """By unit, over the weights of every layer that produces it. Infinite for a unit without importances."""
    rows = [
        (producer.units, producer.group_by_channel(t).detach())
        for producer, t in zip(producers, importances, strict=True)
        if t is not None
    ]
    maxima, totals = np.full(unit_count, -1.0), np.zeros(unit_count)
    for units, values in rows:
        np.maximum.at(maxima, units, values.float().abs().amax(1).cpu().numpy())
    if p < math.inf:
        for units, values in rows:
            values = values.cpu().double().abs()
            if p > 2:  # relative to the maximum, to prevent overflow
                values = values / torch.as_tensor(maxima[units]).clamp(min=1e-300)[:, None]
            np.add.at(totals, units, (values != 0 if p == 0 else values**p).sum(1).numpy())
    with np.errstate(over="ignore"):
        distances = maxima if p == math.inf else totals ** (1 / (p or 1)) * (maxima if p > 2 else 1)
    return np.where(maxima < 0, np.inf, distances)


def _normalize_by_group(graph: DependencyGraph, distances: FloatArray) -> FloatArray:
    relative = np.ones(len(distances))
    for group in graph.units.groups:
        values = distances[group.units]
        if np.isfinite(values).all():
            relative[group.units] = values / (values.mean() or 1)
    return relative
