"""Removing channels, neurons and heads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from secateur.checkpoint import history
from secateur.context import PruningContext
from secateur.core.arithmetic import use_fast_matmul
from secateur.core.distributed import get_distributed_context
from secateur.core.models import copy_model
from secateur.cost.budget import LATENCY_COSTS, to_absolute_limit
from secateur.importance.ranking import Ranking
from secateur.search.auto import Auto
from secateur.search.problem import Problem, Search, Solution
from secateur.search.space import SearchSpace
from secateur.search.uniform import Rescaled, Uniform
from secateur.search.width_grids import Channels
from secateur.structures.protocol import Candidate
from secateur.structures.recovery import recover_model


@dataclass(frozen=True, eq=False)
class ChannelPruner:
    context: PruningContext
    search: Search
    space: SearchSpace
    dense_costs: Mapping[str, float]
    """Of the whole model, even if `space` omits dropped modules."""

    @classmethod
    def from_context(cls, context: PruningContext) -> ChannelPruner:
        space = context.space
        if context.config.budgets.speeds or not context.workloads["latency"].table.is_local:
            space = space.add_latency_costs(context.workloads)
        if not context.config.get_structure(Channels):
            space = space.fix_widths()
        return cls(context, context.config.search, space, space.compute_costs(space.dense_widths))

    def _convert_limits(self, limits: Mapping[str, float]) -> dict[str, float]:
        """As fractions of the space's costs. Latencies are clamped to the minimum: only a timing can reject one."""
        space, fractions = self.space, dict(limits)
        full, floor = space.compute_costs(space.dense_widths), space.compute_costs(space.floor_widths)
        for name, value in limits.items():
            if name in LATENCY_COSTS or full[name] != self.dense_costs[name]:
                minimum = floor[name] * (1 + 1e-9) if name in LATENCY_COSTS else 0
                fractions[name] = min(1.0, max(to_absolute_limit(value, self.dense_costs[name]), minimum) / full[name])
        return fractions

    def create_problems(self, limits: Mapping[str, float], needs_ranking: bool = True) -> list[Problem]:
        """The problem under each alignment that can meet `limits`, coarsest first."""
        context, space = self.context, self.space
        budget = space.create_budget(self._convert_limits(limits))
        if needs_ranking or not budget.is_met(space.dense_widths):
            ranking = context.ranking
        else:  # nothing will be removed, so the order of the units is irrelevant
            curves = [np.zeros(size + 1) for size in space.dense_widths]
            ranking = Ranking(np.zeros(len(context.graph.units.group_of)), curves)
        return [
            Problem(context.graph, context.calibration, context.trainer, budget, grid, ranking, space.min_widths)
            for grid in space.width_grids
            if budget.is_met([widths[0] for widths in grid])
        ]

    def propose_candidate(self, limits: Mapping[str, float], warm_start: Candidate | None = None) -> Candidate:
        """Search, slice and verify. If verification fails, the search reruns without the failed widths."""
        search, space, graph = self.search, self.space, self.context.graph
        if warm_start is not None and search.is_slow:
            search = Rescaled(warm_start.widths, warm_start.sections["search"])
        problems = self.create_problems(limits, needs_ranking=not isinstance(search, Auto | Uniform))
        solution = search.solve_widths(problems) if graph.units.groups else Solution(space.dense_widths)
        widths = get_distributed_context().all_gather_object(solution.widths)[0]
        keep_mask = graph.units.compute_keep_mask(widths, problems[0].ranking.scores)
        cut = graph.create_cut(keep_mask)
        model = history.apply_cuts(graph.model, [cut])
        with use_fast_matmul():
            failure = graph.verify_model(model, keep_mask) if cut.kept else None
        if failure is not None:
            del model
            restricted = space.exclude_failed_widths(graph.find_mismatch_axes(*failure, keep_mask), widths)
            return replace(self, space=restricted).propose_candidate(limits, warm_start)
        floor, latency_names = space.compute_costs(space.floor_widths), limits.keys() & LATENCY_COSTS
        return Candidate(
            model=model,
            costs=space.compute_costs(widths),
            widths=widths,
            keep_mask=keep_mask,
            graph=space.graph if self.context.config.get_structure(Channels) else None,
            is_minimal=any(floor[name] >= limits[name] * self.dense_costs[name] for name in latency_names),
            sections={"search": {"name": search.name, "history": solution.history, **solution.details}},
        )

    def recover_candidate(self, candidate: Candidate, quick: bool = False) -> Candidate:
        model = copy_model(candidate.model) if quick else candidate.model
        recover_model(candidate.get_context(self.context), model, candidate.keep_mask, quick, candidate.removals)
        return replace(candidate, model=model)
