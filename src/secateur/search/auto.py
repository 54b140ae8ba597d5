"""Widths of least predicted loss: a knapsack over the groups' loss curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from secateur.core.schema import register_schema
from secateur.cost.counts import FloatArray
from secateur.graph.units import IntArray
from secateur.search.problem import Problem, Search, Solution
from secateur.search.rescale import build_width_matrix, fill_budget, solve_most_aligned


class _Knapsack:
    def __init__(self, problem: Problem) -> None:
        self.budget, self.levels = problem.budget, build_width_matrix(problem)
        curves = problem.ranking.curves
        assert curves is not None
        # A small convex term equalises the pruning ratios where the curves are flat.
        tie_breaker = 1e-6 * (max(curve[0] for curve in curves) or 1.0)
        pairs = zip(curves, self.levels, strict=True)
        self.losses = np.stack([curve[row] + tie_breaker * (row[-1] / row - 1) for curve, row in pairs])

    def compute_slopes(self, widths: IntArray, direction: int) -> FloatArray:
        """Loss per unit of cost between `widths` and each level; NaN for those not in `direction`."""
        steps = (self.levels - widths[:, None]) * direction
        current_losses = np.take_along_axis(self.losses, (steps == 0).argmax(1)[:, None], 1)
        cost = np.where(steps > 0, self.budget.compute_marginal_costs(widths, self.levels) * direction, 0)
        return np.divide(abs(current_losses - self.losses), cost, out=np.full(cost.shape, np.nan), where=cost > 0)

    def shrink_widths(self, widths: IntArray) -> IntArray:
        """Narrow the group of least slope until the budget is met. Slopes depend on adjacent groups' widths."""
        while (excess := self.budget.compute_excess(widths)) > 0:
            min_slopes = np.nan_to_num(self.compute_slopes(widths, -1), nan=np.inf).min(1)
            next_widths = np.where(self.levels < widths[:, None], self.levels, self.levels[:, :1]).max(1)
            # For speed, one group in 16 is narrowed per iteration, while over half of the excess remains.
            order = np.argsort(min_slopes, kind="stable")[: 1 + np.isfinite(min_slopes).sum() // 16]
            batched_widths = np.where(np.isin(np.arange(len(widths)), order), next_widths, widths)
            if len(order) > 1 and self.budget.compute_excess(batched_widths) > excess / 2:
                widths = batched_widths
            else:
                widths = np.where(np.arange(len(widths)) == order[0], next_widths, widths)
        return widths


def _minimize_loss(problem: Problem) -> IntArray:
    knapsack = _Knapsack(problem)
    widths = knapsack.shrink_widths(problem.dense_widths)
    return fill_budget(problem, widths, lambda widths: np.nan_to_num(knapsack.compute_slopes(widths, 1), nan=-1).max(1))


@register_schema("Auto")
@dataclass(frozen=True)
class Auto(Search):
    name: ClassVar[str] = "auto"

    @property
    def needs_curves(self) -> bool:
        return True

    def solve_widths(self, problems: Sequence[Problem]) -> Solution:
        return solve_most_aligned(problems, _minimize_loss)
