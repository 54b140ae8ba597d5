"""Adjusting widths so that their cost is just within the budget."""

from collections.abc import Callable, Sequence

import numpy as np

from secateur.cost.counts import FloatArray
from secateur.graph.units import IntArray
from secateur.search.problem import Problem, Solution

MAX_BUDGET_SLACK = 0.02
"""The accepted margin under a budget, as a fraction of the dense cost, where the groups allow it."""
_MAX_MOVES = 128


def build_width_matrix(problem: Problem) -> IntArray:
    """One row of levels per group, padded on the left with its narrowest."""
    count = max(map(len, problem.width_grid))
    return np.stack([np.pad(levels, (count - len(levels), 0), "edge") for levels in problem.width_grid])


def fill_budget(problem: Problem, widths: IntArray, priority: Callable[[IntArray], FloatArray]) -> IntArray:
    """Widen the group of highest `priority(widths)`, one level at a time, while the budget is met."""
    levels = build_width_matrix(problem)
    growable = np.flatnonzero(widths < levels[:, -1])
    while len(growable):
        next_widths = np.where(levels > widths[:, None], levels, levels[:, -1:]).min(1)
        candidates = np.tile(widths, (len(growable), 1))
        candidates[np.arange(len(growable)), growable] = next_widths[growable]
        # Costs only grow, so a group that does not fit now never will.
        fits = (next_widths > widths)[growable] & (problem.budget.compute_excess(candidates) <= 0)
        growable, candidates = growable[fits], candidates[fits]
        if len(growable):
            widths = candidates[priority(widths)[growable].argmax()]
    return widths


def rescale_widths(problem: Problem, ratios: FloatArray) -> IntArray:
    """The widths whose pruning ratios are the smallest multiple of `ratios` that meets the budget."""
    levels, sizes = build_width_matrix(problem), problem.dense_widths
    ratios = ratios.clip(min=1e-6)

    def compute_widths(scale: float) -> IntArray:
        nearest = np.abs(levels - (sizes * (1 - scale * ratios))[:, None]).argmin(1)
        return levels[np.arange(len(sizes)), nearest]

    low, high = 0.0, 1 / ratios.min()
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if problem.budget.is_met(compute_widths(middle)) else (middle, high)
    return fill_budget(problem, compute_widths(high), lambda widths: (1 - widths / sizes) / ratios)


def _exchange_width(problem: Problem, widths: IntArray) -> IntArray:
    """Where no single step fits in the slack, widen one group and narrow another, as little as possible."""
    moves = [(group, level - widths[group]) for group, levels in enumerate(problem.width_grid) for level in levels]
    moves = sorted(moves, key=lambda move: abs(move[1]) / problem.dense_widths[move[0]])[:_MAX_MOVES]
    steps = np.zeros((len(moves), len(widths)), dtype=np.int64)
    steps[np.arange(len(moves)), [group for group, _ in moves]] = [step for _, step in moves]
    pairs = (steps[steps.sum(1) > 0, None] + steps[None, steps.sum(1) < 0]).reshape(-1, len(widths))
    pairs = pairs[np.count_nonzero(pairs, axis=1) == 2]
    excess = problem.budget.compute_excess(widths + pairs)
    pairs = pairs[(excess <= 0) & (excess >= -MAX_BUDGET_SLACK)]
    return widths + pairs[(abs(pairs) / problem.dense_widths).sum(1).argmin()] if len(pairs) else widths


def solve_most_aligned(problems: Sequence[Problem], solve_widths: Callable[[Problem], IntArray]) -> Solution:
    """The widths chosen under the coarsest alignment that leaves a margin of at most `SLACK`."""
    for problem in problems:
        widths = solve_widths(problem)
        if problem.compute_slack(widths) <= MAX_BUDGET_SLACK:
            return Solution(widths)
    return Solution(_exchange_width(problem, widths))
