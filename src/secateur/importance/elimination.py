"""Greedy backward elimination under the Optimal Brain Surgeon cost."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from secateur.cost.counts import FloatArray
from secateur.graph.precision import to_float64
from secateur.graph.units import Group, IntArray


@dataclass(frozen=True)
class EliminationTuning:
    round_count: int = 32
    """Units are removed in rounds, since one matrix update per unit would be too slow in a wide group."""
    min_cost_fraction: float = 0.05
    """Of the predicted cost, which is charged even if the held-out loss decreases by chance."""
    compaction_fraction: float = 0.75
    """Compacting a matrix costs several updates of it, so it waits until only this fraction of the units remains."""


_TUNING = EliminationTuning()


class HeldOut:
    """The loss on samples that did not influence the pruning order. On those that did, it is biased low.

    `columns` holds, by channel, P times sampled rows, and `pair_count` pairs of P times an activation and its
    gradient, equally many from each sample. The rows assume that errors and gradients are independent. The pairs
    do not, and so detect a channel that is active for one class and raises that class's logit.
    """

    def __init__(self, columns: Tensor, pair_count: int, sample_count: int) -> None:
        self.columns, self.pair_count, self.sample_count, self.loss = columns, pair_count, sample_count, 0.0
        self._errors = self._effects = columns.new_zeros(())

    def select_channels(self, channels: Tensor) -> HeldOut:
        subset = copy(self)
        subset.columns = self.columns[channels]
        return subset

    def remove_columns(self, removed: Tensor, factor: Tensor, coupling: Tensor, residual: Tensor) -> float:
        """Update the state for the `removed` channels, and return the increase in the loss."""
        solved = torch.linalg.solve_triangular(factor, self.columns[removed], upper=False)
        self.columns.addmm_(coupling.T, solved, alpha=-1)
        rows, errors, gradients = solved.tensor_split([-2 * self.pair_count, -self.pair_count], 1)
        self._errors = (rows.T @ residual).add_(self._errors)
        self._effects = (errors * gradients).sum(0).view(self.sample_count, -1).sum(1).add_(self._effects)
        totals = torch.stack([torch.linalg.vector_norm(self._errors).square(), self._effects.square().mean()])
        previous_loss, self.loss = self.loss, max(self.loss, *_to_cost_array(totals))
        return self.loss - previous_loss


class Consumer:
    """The loss of one layer when units of a group are pruned and its other weights compensate.

    With P the inverse Gram matrix of its inputs and W its sensitivity-weighted weights, dropping the columns
    R costs tr(W_R (P_RR)⁻¹ W_Rᵀ). The columns of a unit are adjacent, and every unit has equally many.
    """

    def __init__(self, inverse: Tensor, weights: Tensor, units: IntArray, span: int, held_out: HeldOut | None) -> None:
        self.inverse, self.weights, self.units, self.span = inverse, weights, units, span
        self.held_out = held_out
        self._offsets = np.arange(len(units))
        """The index of each of `units` in the matrices."""

    def compute_costs(self) -> FloatArray:
        span, count = self.span, len(self.weights) // self.span
        if span == 1:
            powers = torch.linalg.vector_norm(self.weights, dim=1).square()
            return _to_cost_array(powers / self.inverse.diagonal().clamp(min=1e-6))[self._offsets]
        indices = torch.as_tensor(self._offsets, device=self.inverse.device)
        blocks = self.inverse.view(count, span, count, span).diagonal(dim1=0, dim2=2).permute(2, 0, 1)[indices]
        weights = self.weights.view(count, span, -1)
        solved = torch.linalg.solve_ex(blocks, (weights @ weights.mT)[indices]).result
        return _to_cost_array(solved.diagonal(dim1=1, dim2=2).sum(1))

    def restrict_units(self, units: IntArray) -> Consumer:
        """Return a copy that covers only those of `units` that this layer reads."""
        indices = np.flatnonzero(np.isin(self.units, units))
        columns = self._get_columns(indices)
        inverse = self.inverse[columns[:, None], columns]
        return Consumer(inverse, self.weights[columns], self.units[indices], self.span, None)

    def get_submatrices(self, units: IntArray) -> tuple[FloatArray, FloatArray]:
        """P and W Wᵀ at a span of 1, for the sorted `units`. A unit that this layer does not read costs 0."""
        inverse, products = np.eye(len(units)), np.zeros((len(units), len(units)))
        indices = np.searchsorted(units, self.units)
        weights, block = to_float64(self.weights), np.ix_(indices, indices)
        inverse[block] = self.inverse.nan_to_num(0).cpu().numpy()
        products[block] = (weights @ weights.T).nan_to_num(0).cpu().numpy()
        return inverse, products

    def remove_units(self, unit_ids: IntArray) -> FloatArray:
        """Remove `unit_ids`, and return the cost of each, given that the preceding ones are removed."""
        indices = np.searchsorted(self.units, unit_ids).clip(max=len(self.units) - 1)
        is_read = self.units[indices] == unit_ids
        costs, removed = np.zeros(len(unit_ids)), self._get_columns(indices[is_read])
        rows = self.inverse.index_select(0, removed)
        factor = torch.linalg.cholesky_ex(rows[:, removed] + 1e-5 * rows[:, removed].diagonal().diag()).L
        coupling = torch.linalg.solve_triangular(factor, rows, upper=False)
        residual = torch.linalg.solve_triangular(factor, self.weights[removed], upper=False)
        costs[is_read] = _to_cost_array(residual.square().sum(1).view(-1, self.span).sum(1))
        if self.held_out:
            increase = self.held_out.remove_columns(removed, factor, coupling, residual)
            costs *= max(increase / (costs.sum() + 1e-30), _TUNING.min_cost_fraction)
        self.weights.addmm_(coupling.T, residual, alpha=-1)
        self.inverse.addmm_(coupling.T, coupling, alpha=-1)
        self.units, self._offsets = (np.delete(array, indices[is_read]) for array in (self.units, self._offsets))
        if len(self.units) * self.span < _TUNING.compaction_fraction * len(self.weights):
            kept = self._get_columns(np.arange(len(self.units)))
            self.weights, self.inverse = self.weights[kept], self.inverse[kept[:, None], kept]
            self.held_out = self.held_out and self.held_out.select_channels(kept)
            self._offsets = np.arange(len(self.units))
        return costs

    def _get_columns(self, indices: IntArray) -> Tensor:
        columns = (self._offsets[indices, None] * self.span + np.arange(self.span)).ravel()
        return torch.as_tensor(columns, device=self.inverse.device)


def _to_cost_array(costs: Tensor) -> FloatArray:
    return costs.nan_to_num(0.0).clamp(min=0).cpu().double().numpy()


def _sum_costs(consumers: Sequence[Consumer], units: IntArray) -> FloatArray:
    """The cost of each of the sorted `units`, which include all that the `consumers` read."""
    totals = np.zeros(len(units))
    for consumer in (consumer for consumer in consumers if len(consumer.units)):
        totals[np.searchsorted(units, consumer.units)] += consumer.compute_costs()
    return totals


def _reorder_greedily(
    lanes: Sequence[IntArray], counts: Sequence[int], consumers: Sequence[Consumer], costs: FloatArray
) -> list[IntArray]:
    """Move `counts` units to the start of each of `lanes`, chosen greedily with costs updated after each removal.

    Two mutually redundant units both have a low cost, so selecting by `costs` alone would remove both.
    """
    quotas, step_count = np.array(counts), sum(counts)
    shortlists = [lane[: 2 * lane_count] for lane, lane_count in zip(lanes, counts, strict=True)]
    candidates, positions = np.unique(np.concatenate(shortlists), return_index=True)
    if not 1 < step_count < len(candidates):
        return list(lanes)
    lane_indices = np.repeat(np.arange(len(lanes)), list(map(len, shortlists)))[positions]
    restricted = [part for consumer in consumers if len((part := consumer.restrict_units(candidates)).units)]
    # A unit of several columns needs a block update. One of a single column has a much faster form, below.
    multicolumn = [part for part in restricted if part.span > 1 and len(part.units) > 2]
    parts = [part.get_submatrices(candidates) for part in restricted if part.span == 1]
    inverse, products = np.reshape(parts, (len(parts), 2, len(candidates), len(candidates))).swapaxes(0, 1)
    # The current diagonals, and the rank-one updates applied to each matrix so far.
    pivots, powers = inverse.diagonal(0, 1, 2).copy(), products.diagonal(0, 1, 2).copy()
    other_costs = costs[candidates] - (powers / pivots.clip(min=1e-6)).sum(0) - _sum_costs(multicolumn, candidates)
    ratios, columns, crossed = np.zeros((3, len(parts), step_count, len(candidates)))
    order = []
    for step in range(step_count):
        totals = other_costs + (powers / pivots.clip(min=1e-6)).sum(0) + _sum_costs(multicolumn, candidates)
        index = int(np.where(quotas[lane_indices] > 0, totals, np.inf).argmin())
        order.append(index)
        other_costs[index] = np.inf
        quotas[lane_indices[index]] -= 1
        for part in (part for part in multicolumn if candidates[index] in part.units):
            part.remove_units(candidates[index, None])
        past_ratios, past_crossed = ratios[:, None, :, index], crossed[:, None, :, index]
        column = inverse[:, index] - (past_ratios @ columns)[:, 0]
        product = products[:, index] - (past_ratios @ crossed + past_crossed @ ratios)[:, 0]
        ratio = column / pivots[:, index, None].clip(min=1e-6)
        ratios[:, step], columns[:, step] = ratio, column
        crossed[:, step] = product - ratio * powers[:, index, None] / 2
        pivots, powers = pivots - ratio * column, powers - 2 * ratio * crossed[:, step]
    selected = candidates[order]
    return [np.concatenate([selected[np.isin(selected, lane)], lane[~np.isin(lane, selected)]]) for lane in lanes]


def eliminate_units(
    group: Group, consumers: Sequence[Consumer], fixed_costs: FloatArray, scores: FloatArray | None = None
) -> tuple[IntArray, FloatArray]:
    """Return the units of `group` in pruning order, and the loss at each width from 0 to its size.

    `fixed_costs`, by unit, is the loss that no refit can compensate for. `scores`, if given, set the order.
    """
    lanes, order, losses = list(group.subgroups), [], []
    steps_per_round = ceil(group.size / _TUNING.round_count)
    for width in range(group.size, 0, -steps_per_round):
        costs = fixed_costs.copy() if scores is None else scores
        for consumer in consumers:
            if scores is None and len(consumer.units):
                costs[consumer.units] += consumer.compute_costs()
        steps = min(width, steps_per_round)
        lanes = [lane[np.argsort(costs[lane], kind="stable")] for lane in lanes]
        counts = [len(lane) // width * steps for lane in lanes]
        if scores is None:
            lanes = _reorder_greedily(lanes, counts, consumers, costs)
        pruned = np.hstack([lane[:n].reshape(steps, -1) for lane, n in zip(lanes, counts, strict=True)]).ravel()
        lanes = [lane[count:] for lane, count in zip(lanes, counts, strict=True)]
        unit_losses = fixed_costs[pruned] + sum(c.remove_units(pruned) for c in consumers if len(c.units))
        order.append(pruned)
        losses.append(unit_losses.reshape(steps, -1).sum(1))
    return np.concatenate(order), np.concatenate([[0], *losses]).cumsum()[::-1]
