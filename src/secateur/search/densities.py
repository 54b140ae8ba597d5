"""Each matrix's density for given block sizes: a knapsack problem, solved by Lagrangian relaxation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secateur.cost.counts import FloatArray
from secateur.graph.units import IntArray
from secateur.sparse.blocks import Block

CANDIDATE_DENSITIES = np.geomspace(0.01, 0.95, 96)
"""The candidate densities. Index `len(LEVELS)` means that the matrix stays dense."""


@dataclass(frozen=True, eq=False)
class DensityOptions:
    """One matrix in one block size, at each of `LEVELS` and then dense."""

    kept: IntArray
    """The number of blocks kept."""
    losses: FloatArray
    """Infinite for an option that is ruled out."""
    savings: dict[str, FloatArray]


@dataclass(frozen=True, eq=False)
class Allocation:
    blocks: Sequence[Block]
    kept: list[int | None]
    """None for a matrix that stays dense."""
    loss: float
    costs: dict[str, float]
    excess: float


class DensityAllocator:
    def __init__(self, options: Sequence[Mapping[Block, DensityOptions]], dense: Mapping[str, float]) -> None:
        self.options, self.dense = options, dense

    def allocate_densities(self, blocks: Sequence[Block], allowed: Mapping[str, float]) -> Allocation:
        """The densities of least loss within the limits or, if none are, those that come closest."""
        options = [by_block[block] for by_block, block in zip(self.options, blocks, strict=True)]
        losses, rows = np.stack([option.losses for option in options]), np.arange(len(options))
        savings = {name: np.stack([option.savings[name] for option in options]) for name in self.dense}
        scales = np.array([self.dense[name] or 1.0 for name in allowed])
        gains = np.stack([savings[name] for name in allowed]) / scales[:, None, None]
        required_gains = np.array([self.dense[name] - limit for name, limit in allowed.items()]) / scales

        def compute_excess(choices: IntArray) -> float:
            return float((required_gains - gains[:, rows, choices].sum(1)).max())

        # With several limits, the active constraint is not known in advance.
        weightings = np.unique(np.vstack([np.eye(len(required_gains)), np.ones(len(required_gains))]), axis=0)
        trials = [_solve_lagrangian(losses, np.tensordot(row, gains, 1), compute_excess) for row in weightings]
        choices = min(trials, key=lambda choices: (max(compute_excess(choices), 0), losses[rows, choices].sum()))
        choices = _spend_slack(choices, losses, gains, required_gains)
        kept = [
            None if i == len(CANDIDATE_DENSITIES) else int(option.kept[i])
            for option, i in zip(options, choices, strict=True)
        ]
        costs = {name: float(dense - savings[name][rows, choices].sum()) for name, dense in self.dense.items()}
        return Allocation(blocks, kept, float(losses[rows, choices].sum()), costs, compute_excess(choices))


def _solve_lagrangian(losses: FloatArray, gains: FloatArray, excess: Callable[[IntArray], float]) -> IntArray:
    """Each matrix's option at the lowest Lagrange multiplier that meets the limits, by bisection on its logarithm."""
    low, high = -40.0, 40.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (low, middle) if excess((losses - np.exp(middle) * gains).argmin(1)) <= 0 else (middle, high)
    return (losses - np.exp(high) * gains).argmin(1)


def _spend_slack(choices: IntArray, losses: FloatArray, gains: FloatArray, required_gains: FloatArray) -> IntArray:
    """Use the slack that discrete options leave, greedily, to lower the loss."""
    choices, rows = choices.copy(), np.arange(len(choices))
    for _ in range(8):
        slack = gains[:, rows, choices].sum(1) - required_gains
        fits = (gains[:, rows, choices, None] - gains <= slack[:, None, None]).all(0)
        benefit = np.where(fits, losses[rows, choices, None] - losses, 0)
        if benefit.max() <= 0:
            break
        row, option = np.unravel_index(benefit.argmax(), benefit.shape)
        choices[row] = option
    return choices
