"""One pruner followed by block pruning of what remains, under one budget."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from secateur.context import PruningContext
from secateur.core.arithmetic import use_fast_matmul
from secateur.core.batching import run_forward, take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import BudgetError
from secateur.cost.budget import to_absolute_limit
from secateur.search.block_costs import BlockCostModel
from secateur.structures.blocks import BlockCandidate, BlockPruner
from secateur.structures.protocol import Candidate, Pruner, extend_section
from secateur.tasks.metrics import compute_divergence

_SCORED_SAMPLES = 128
_SPLIT_POWERS = 0.25, 0.5, 0.75, 1.0
"""The first pruner takes a budget's fraction to this power, and blocks take the rest."""


@dataclass(frozen=True, eq=False)
class CompositePruner:
    """The two structures predict their losses in different ways, so splits are compared by building them."""

    context: PruningContext
    first: Pruner
    floor_costs: Mapping[str, float]
    """The minimum costs that `first` can achieve."""
    cost_model: BlockCostModel

    @property
    def dense_costs(self) -> Mapping[str, float]:
        return {**self.first.dense_costs, **self.cost_model.dense}

    def _propose_split(self, limits: Mapping[str, float], power: float) -> Candidate:
        first_limits, first_costs = {}, self.first.dense_costs
        for name, value in limits.items():
            fraction = min(1.0, to_absolute_limit(value, self.dense_costs[name]) / self.dense_costs[name])
            first_limits[name] = min(1.0, max(fraction**power, self.floor_costs[name] / first_costs[name] + 1e-9))
        base = self.first.recover_candidate(self.first.propose_candidate(first_limits))
        return BlockPruner(self.context, self.cost_model, base, first_costs).propose_candidate(limits)

    @use_fast_matmul()
    def _measure_divergence(self, candidate: Candidate) -> float:
        model, dense = self.recover_candidate(candidate, quick=True).model, self.context.dense_model
        # A quick recovery reads only the leading batches, so these are held out from it.
        batches = take_leading_batches(reversed(self.context.calibration.batches), _SCORED_SAMPLES)
        return get_distributed_context().run_on_main_rank(
            lambda: fmean(float(compute_divergence(run_forward(model, b), run_forward(dense, b), b)) for b in batches)
        )

    def propose_candidate(self, limits: Mapping[str, float], warm_start: Candidate | None = None) -> Candidate:
        with suppress(BudgetError):
            if isinstance(warm_start, BlockCandidate):
                candidate, splits = warm_start.pruner.propose_candidate(limits), warm_start.sections["search"]["splits"]
                if not candidate.is_minimal:
                    return replace(candidate, sections=extend_section(candidate, "search", splits=splits))
        splits = []
        best: tuple[tuple[bool, float], Candidate] | None = None
        for power in reversed(_SPLIT_POWERS):  # from the most channel pruning down, while the divergence falls
            try:
                candidate = self._propose_split(limits, power)
            except BudgetError:
                if best is None:
                    raise
                break
            splits.append({"power": power, "divergence": (divergence := self._measure_divergence(candidate))})
            if best is not None and (candidate.is_minimal, divergence) >= best[0]:
                break
            best = (candidate.is_minimal, divergence), candidate
        assert best is not None
        return replace(best[1], sections=extend_section(best[1], "search", splits=splits))

    def recover_candidate(self, candidate: Candidate, quick: bool = False) -> Candidate:
        assert isinstance(candidate, BlockCandidate)
        return candidate.pruner.recover_candidate(candidate, quick)
