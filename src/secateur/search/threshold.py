"""One threshold on Minkowski importance, for all groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np

from secateur.core.errors import BudgetError, SecateurError
from secateur.core.schema import register_schema
from secateur.cost.counts import FloatArray
from secateur.graph.units import Group, IntArray
from secateur.search.problem import Problem, Search, Solution
from secateur.search.rescale import build_width_matrix, fill_budget, solve_most_aligned


def _list_thresholds(group: Group, values: FloatArray) -> FloatArray:
    """For each width from 1 up, the threshold at which the group falls below it, in all of its lanes."""
    lanes = np.stack([np.sort(values[lane])[::-1][:: len(lane) // group.size] for lane in group.subgroups])
    return lanes.max(axis=0)


@register_schema("Threshold", "value")
@dataclass(frozen=True)
class Threshold(Search):
    """Remove the channels whose Minkowski distance is at or below `value`, with no alignment of widths.

    Args:
        value: The threshold. If None, it is solved for the budget.
    """

    value: float | None = None
    name: ClassVar[str] = "threshold"

    def __post_init__(self) -> None:
        if self.value is not None and (not isinstance(self.value, Real) or not 0 <= self.value < math.inf):
            raise SecateurError(f"Threshold's value={self.value!r} must be a number, 0 or more.")

    def solve_widths(self, problems: Sequence[Problem]) -> Solution:
        if self.value is None:
            return solve_most_aligned(problems, _solve_threshold)
        return _apply_threshold(problems[0], self.value)


def _apply_threshold(problem: Problem, value: float) -> Solution:
    distances = problem.ranking.distances
    assert distances is not None
    counts = [(_list_thresholds(group, distances) > value).sum() for group in problem.groups]
    widths = np.maximum(counts, problem.min_widths)
    if not problem.budget.is_met(widths):
        raise BudgetError(
            f"Threshold({value}) leaves the model over budget by {100 * problem.budget.compute_excess(widths):.1f} "
            "points. Raise the value, or use search='threshold' to have it solved."
        )
    return Solution(widths, details={"threshold": float(value)})


def _solve_threshold(problem: Problem) -> IntArray:
    levels, groups = build_width_matrix(problem), np.arange(len(problem.groups))
    thresholds = [_list_thresholds(group, problem.ranking.scores) for group in problem.groups]
    # A level is taken if the unit half-way up to it exceeds the threshold, which rounds to the nearest.
    middles = (levels + np.pad(levels[:, :-1], ((0, 0), (1, 0)))) // 2
    level_scores = np.stack([row[i.clip(max=len(row) - 1)] for row, i in zip(thresholds, middles, strict=True)])

    def compute_widths(threshold: float) -> IntArray:
        return np.where(level_scores > threshold, levels, levels[:, :1]).max(1)

    low, high = -1, int(level_scores.max())
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if problem.budget.is_met(compute_widths(middle)) else (middle + 1, high)
    return fill_budget(problem, compute_widths(high), lambda w: level_scores[groups, (levels > w[:, None]).argmax(1)])
