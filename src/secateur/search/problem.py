"""The input, the output and the base class of a width search."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from secateur.calibration.dataset import CalibrationSet
from secateur.cost.budget import Budget
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.units import Group, IntArray
from secateur.importance.ranking import Ranking
from secateur.recovery.training import Trainer


@dataclass(frozen=True, eq=False)
class Problem:
    graph: DependencyGraph
    calibration: CalibrationSet
    trainer: Trainer
    budget: Budget
    """The narrowest widths in `width_grid` meet it."""
    width_grid: list[IntArray]
    """For each group, the widths that it may take, ascending to its full size."""
    ranking: Ranking
    min_widths: IntArray
    """The narrowest width of each group, for a search that ignores `width_grid`."""

    def compute_slack(self, widths: IntArray) -> float:
        """The margin of `widths` under the tightest limit, as a fraction of the dense cost."""
        return 0.0 if (widths == self.dense_widths).all() else -float(self.budget.compute_excess(widths))

    @property
    def groups(self) -> list[Group]:
        return self.graph.units.groups

    @property
    def dense_widths(self) -> IntArray:
        return np.array([levels[-1] for levels in self.width_grid], dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Solution:
    widths: IntArray
    history: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """Further entries for the report's "search"."""


class Search(ABC):
    name: ClassVar[str]
    is_slow: ClassVar[bool] = False
    """Whether it runs or trains the model, so that a second budget is better met by rescaling its solution."""

    @property
    def needs_curves(self) -> bool:
        return False

    @property
    def validation_samples(self) -> int:
        """How many samples of `val_data` it reads."""
        return 0

    def check_data(self, graph: DependencyGraph, calibration: CalibrationSet) -> None:
        """Raise DataError, before ranking starts, if the search cannot use `calibration`."""
        return

    @abstractmethod
    def solve_widths(self, problems: Sequence[Problem]) -> Solution:
        """`problems` differ only in their alignment, coarsest first."""
