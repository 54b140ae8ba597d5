"""The curve of cost against R, and the pruning ratios that it gives."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import nn

from secateur.core.errors import SecateurError
from secateur.cost.counts import FloatArray
from secateur.graph.units import IntArray
from secateur.recovery.groups import UnitWeights
from secateur.search.problem import Problem, Solution
from secateur.search.rescale import build_width_matrix, fill_budget, solve_most_aligned

_RATIOS = np.linspace(0, 1, 51) ** 2
"""The values of R at which curves are recorded: dense near zero, where a sparse model's cost falls."""


class _EnergyLosses:
    """For each group and level, the fraction of the group's energy that is lost by narrowing to it."""

    def __init__(self, problem: Problem, energies: FloatArray) -> None:
        self.problem, self.levels = problem, build_width_matrix(problem)
        rows = []
        for group, levels in zip(problem.groups, self.levels, strict=True):
            steps = sum(np.sort(energies[lane]).reshape(group.size, -1).sum(1) for lane in group.subgroups)
            lost = np.concatenate([[0], np.cumsum(steps)])
            rows.append(lost[group.size - levels] / (lost[-1] or 1))
        self.lost = np.stack(rows)

    def compute_widths(self, ratio: float) -> IntArray:
        return np.where(self.lost <= ratio, self.levels, self.levels[:, -1:]).min(1)

    def find_r_star(self) -> float:
        """R*, the smallest R at which the budget holds."""
        ratios, budget = np.unique(self.lost), self.problem.budget
        return float(ratios[bisect_left(ratios, True, key=lambda r: budget.is_met(self.compute_widths(r)))])

    def compute_filled_widths(self, ratio: float) -> IntArray:
        """The widths at `ratio`, with the remaining budget given to the groups that lose most energy."""
        rows, widths = np.arange(len(self.levels)), self.compute_widths(ratio)
        return fill_budget(self.problem, widths, lambda w: self.lost[rows, (self.levels == w[:, None]).argmax(1)])


class CurveMonitor:
    """Records curves of cost against R, and detects the convergence of R*."""

    def __init__(self, problems: Sequence[Problem], window: int, tolerance: float) -> None:
        self.problems, self.window, self.tolerance = problems, window, tolerance
        self.history: list[dict[str, Any]] = []
        self.energies: FloatArray | None = None

    def compute_r_star(self, energies: FloatArray) -> float:
        return _EnergyLosses(self.problems[-1], energies).find_r_star()

    def record(self, model: nn.Module, epoch: float | None = None) -> bool:
        """Record one curve, and return whether R* has converged.

        Args:
            model: The copy of the model that is trained under the equal-weight penalty.
            epoch: The curve's epoch in the report. By default, the number of curves recorded.
        """
        problem = self.problems[-1]
        self.energies = UnitWeights(problem.graph, model).compute_energies()
        losses = _EnergyLosses(problem, self.energies)
        widths = np.stack([losses.compute_widths(ratio) for ratio in _RATIOS])
        self.history.append(
            {
                "epoch": len(self.history) + 1 if epoch is None else epoch,
                "r_star": losses.find_r_star(),
                "ratios": _RATIOS.tolist(),
                "costs": {limit.name: (limit.cost(widths) / limit.dense).tolist() for limit in problem.budget.limits},
            }
        )
        return self.has_converged

    @property
    def _recent_r_stars(self) -> list[float]:
        return [entry["r_star"] for entry in self.history[-self.window :]]

    @property
    def has_converged(self) -> bool:
        recent = self._recent_r_stars
        return len(recent) == self.window and all(abs(a - b) < self.tolerance for a, b in pairwise(recent))

    def get_solution(self) -> Solution:
        """The widths at the mean of the last values of R*, raised if the budget needs it."""
        energies, mean = self.energies, float(np.mean(self._recent_r_stars or [0]))
        if energies is None:
            raise SecateurError("The monitor has no curve yet: call its record(model) during training.")
        ratios = []

        def solve_widths(problem: Problem) -> IntArray:
            losses = _EnergyLosses(problem, energies)
            ratios.append(max(mean, losses.find_r_star()))
            return losses.compute_filled_widths(ratios[-1])

        widths = solve_most_aligned(self.problems, solve_widths).widths
        rates = (1 - widths / self.problems[0].dense_widths).tolist()
        return Solution(widths, self.history, {"settled": self.has_converged, "ratio": ratios[-1], "rates": rates})
