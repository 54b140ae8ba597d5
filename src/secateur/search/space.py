"""The widths that a search may choose, and what they cost."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from secateur.core.errors import BudgetError
from secateur.cost.budget import SIZE_UNITS, Budget
from secateur.cost.counts import Cost, Shrinkage, count_costs
from secateur.cost.floor import explain_floor
from secateur.cost.latency import LatencyModel, list_timed_lengths
from secateur.cost.workload import Workload
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.labels import Pin
from secateur.graph.units import IntArray
from secateur.search.width_grids import count_channels_per_step


@dataclass(frozen=True, eq=False)
class SearchSpace:
    graph: DependencyGraph
    costs: Mapping[str, Cost]
    width_grids: list[list[IntArray]]
    """Every group's widths under each alignment, coarsest first."""
    min_widths: IntArray
    """For a search that ignores the grids."""

    @classmethod
    def from_grids(cls, graph: DependencyGraph, width_grids: list[list[IntArray]]) -> SearchSpace:
        return cls(graph, vars(count_costs(graph)), width_grids, np.ones(len(graph.units.groups), dtype=np.int64))

    @property
    def dense_widths(self) -> IntArray:
        return np.array([group.size for group in self.graph.units.groups], dtype=np.int64)

    @property
    def floor_widths(self) -> IntArray:
        return np.array([widths[0] for widths in self.width_grids[-1]], dtype=np.int64)

    def compute_costs(self, widths: IntArray) -> dict[str, float]:
        return {name: float(cost(widths)) for name, cost in self.costs.items()}

    def create_budget(self, limits: Mapping[str, float]) -> Budget:
        """Raises BudgetError if a limit on size is below the minimum achievable cost."""
        budget = Budget(limits, self.costs, self.dense_widths)
        for limit in budget.limits:
            if limit.name in SIZE_UNITS and (floor := float(limit.cost(self.floor_widths))) > limit.allowed:
                raise BudgetError(
                    f"max_{limit.name}={limits[limit.name]:.10g} is out of reach: the floor is "
                    f"{floor:,.0f} {SIZE_UNITS[limit.name]}, {floor / limit.dense:.2%} of the model's. "
                    + explain_floor(self.graph, self.floor_widths, limit.name)
                )
        return budget

    def add_latency_costs(self, workloads: Mapping[str, Workload]) -> SearchSpace:
        """The widths that are timed rather than interpolated become the first grid."""
        timed = [
            widths[np.isin(widths * step, list_timed_lengths(widths[-1] * step)) | (widths == widths[0])]
            for widths, step in zip(self.width_grids[0], count_channels_per_step(self.graph), strict=True)
        ]
        latencies = {name: LatencyModel(workload, timed) for name, workload in workloads.items()}
        return replace(self, costs={**self.costs, **latencies}, width_grids=[timed, *self.width_grids])

    def shrink_model(self, shrinkage: Shrinkage) -> SearchSpace:
        latencies = {
            name: cost.shrink_model(shrinkage) for name, cost in self.costs.items() if isinstance(cost, LatencyModel)
        }
        return replace(self, costs=vars(count_costs(self.graph, shrinkage)) | latencies)

    def fix_widths(self) -> SearchSpace:
        """The space in which no channel is removed."""
        return replace(self, width_grids=[list(self.dense_widths[:, None])], min_widths=self.dense_widths)

    def exclude_failed_widths(self, pins: list[Pin], widths: IntArray) -> SearchSpace:
        """Exclude `widths` on the axes of `pins`. Width 1 is excluded first, since code often special-cases it."""
        graph, min_widths = self.graph, self.min_widths.copy()
        groups = sorted({group for pin in pins for group in graph.units.get_slopes(pin.axis)})
        if (widths[groups] == 1).any():
            min_widths[groups] = min_widths[groups].clip(min=2)
        else:
            min_widths[groups] = self.dense_widths[groups]
            graph = replace(graph, units=graph.units.add_reasons(pins))
        grids = [[row[row >= low] for row, low in zip(grid, min_widths, strict=True)] for grid in self.width_grids]
        return SearchSpace(graph, self.costs, grids, min_widths)
