"""One budget, shared between channels and the structures that are removed in levels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np

from secateur.core.arithmetic import use_fast_matmul
from secateur.core.errors import BudgetError
from secateur.cost.budget import LATENCY_COSTS, SIZE_UNITS, to_absolute_limit
from secateur.cost.counts import Shrinkage
from secateur.graph.units import IntArray
from secateur.search.auto import Auto
from secateur.structures.channels import ChannelPruner
from secateur.structures.protocol import Candidate, Reduction
from secateur.structures.recovery import recover_model
from secateur.structures.trials import Trials, take_tokens

type Levels = tuple[int, ...]
_MAX_WORSE_STEPS = 3
_PROBE_TOKENS, _PROBE_SAMPLES = 2**13, 128


class JointPruner:
    """The levels advance one at a time, where the budget is cheapest. Channels take whatever of it remains."""

    def __init__(self, channels: ChannelPruner, reductions: Sequence[Reduction], trials: Trials) -> None:
        self._channels, self._reductions, self._trials = channels, reductions, trials
        self.dense_costs, self.recover_candidate = channels.dense_costs, channels.recover_candidate
        self._get_pruner, self._get_scale = cache(self._create_pruner), cache(self._measure_scale)

    def _create_pruner(self, levels: Levels) -> ChannelPruner:
        shrinkages = (reduction.get_shrinkage(level) for reduction, level in zip(self._reductions, levels, strict=True))
        return replace(self._channels, space=self._channels.space.shrink_model(sum(shrinkages, Shrinkage())))

    def _compute_excesses(
        self, levels: Levels, limits: Mapping[str, float], is_floor: bool = False
    ) -> dict[str, float]:
        """By how much of the dense cost each limit is exceeded, at the full widths or at the narrowest."""
        space = self._get_pruner(levels).space
        costs = space.compute_costs(space.floor_widths if is_floor else space.dense_widths)
        allowed = {name: to_absolute_limit(limit, self.dense_costs[name]) for name, limit in limits.items()}
        return {name: max(costs[name] - allowed[name], 0) / (self.dense_costs[name] or 1) for name in limits}

    def _sum_losses(self, levels: Levels) -> float:
        losses = [reduction.measure_loss(level) for reduction, level in zip(self._reductions, levels, strict=True)]
        return sum(np.inf if loss is None else loss for loss in losses)

    def _iterate_levels(self, limits: Mapping[str, float]) -> Iterator[Levels]:
        levels = (0,) * len(self._reductions)
        while True:
            yield levels
            if not (excess := sum(self._compute_excesses(levels, limits).values())):
                return
            slopes: dict[Levels, float] = {}
            for index in range(len(levels)):
                option = (*levels[:index], levels[index] + 1, *levels[index + 1 :])
                if (increase := self._sum_losses(option) - self._sum_losses(levels)) < np.inf:
                    saving = excess - sum(self._compute_excesses(option, limits).values())
                    slopes |= {option: increase / saving} if saving > 0 else {}
            if not slopes:
                return
            levels = min(slopes, key=slopes.__getitem__)

    def _predict_loss(self, widths: IntArray) -> float:
        curves = self._channels.context.ranking.curves or []
        return sum(curve[width] for curve, width in zip(curves, widths, strict=True))

    def _measure_scale(self, quarters: int) -> float:
        """The divergence per unit of predicted loss, from one repair without `quarters` of the prunable weights."""
        channels, context = replace(self._channels, search=Auto()), self._channels.context
        floor = channels.space.compute_costs(channels.space.floor_widths)["params"] / self.dense_costs["params"]
        probe = channels.propose_candidate({"params": 1 - (1 - floor) * quarters / 4})
        batches = take_tokens(context.calibration.batches, _PROBE_TOKENS, _PROBE_SAMPLES)
        recover_model(context, probe.model, probe.keep_mask, quick=True, batches=batches)
        return self._trials.measure_divergence(probe.model) / max(self._predict_loss(probe.widths), 1e-30)

    def _select_levels(self, limits: Mapping[str, float]) -> Levels:
        path, losses = self._iterate_levels(limits), dict[Levels, float]()
        for levels in path:
            if not any(self._compute_excesses(levels, limits, is_floor=True).values()):
                break
        else:
            return levels
        scale = None
        for step, option in enumerate(chain([levels], path)):
            losses[option], best = self._sum_losses(option), min(losses, key=losses.__getitem__, default=option)
            if step and (losses[option] >= losses[best] or step - list(losses).index(best) > _MAX_WORSE_STEPS):
                return best
            if any(self._compute_excesses(option, limits).values()):
                widths = Auto().solve_widths(self._get_pruner(option).create_problems(limits)).widths
                scale = self._get_scale(self._count_quarters(widths)) if scale is None else scale
                losses[option] += scale * self._predict_loss(widths)
        return min(losses, key=losses.__getitem__)

    def _count_quarters(self, widths: IntArray) -> int:
        space = self._channels.space
        dense, floor, kept = (
            space.compute_costs(w)["params"] for w in (space.dense_widths, space.floor_widths, widths)
        )
        return int(np.clip(round(4 * (dense - kept) / max(dense - floor, 1)), 1, 3))

    @use_fast_matmul()
    def propose_candidate(self, limits: Mapping[str, float], warm_start: Candidate | None = None) -> Candidate:
        levels = self._select_levels(limits)
        excesses = self._compute_excesses(levels, limits, is_floor=True)
        if name := next((name for name, excess in excesses.items() if excess and name not in LATENCY_COSTS), None):
            floor = to_absolute_limit(limits[name], self.dense_costs[name]) / self.dense_costs[name] + excesses[name]
            raise BudgetError(
                f"max_{name}={limits[name]:.10g} is out of reach: with this `structure`, the floor is "
                f"{floor * self.dense_costs[name]:,.0f} {SIZE_UNITS[name]}, {floor:.2%} of the model's."
            )
        candidate = self._get_pruner(levels).propose_candidate(limits, warm_start)
        for reduction, level in zip(self._reductions, levels, strict=True):
            candidate = reduction.apply_level(candidate, level) if level else candidate
        return replace(candidate, is_minimal=any(excesses.values()))
