"""The same pruning ratio in every group, or the same multiple of given ratios."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from secateur.core.schema import register_schema
from secateur.graph.units import IntArray
from secateur.search.problem import Problem, Search, Solution
from secateur.search.rescale import rescale_widths, solve_most_aligned


@register_schema("Uniform")
@dataclass(frozen=True)
class Uniform(Search):
    name: ClassVar[str] = "uniform"

    def solve_widths(self, problems: Sequence[Problem]) -> Solution:
        return solve_most_aligned(problems, lambda problem: rescale_widths(problem, np.ones(len(problem.width_grid))))


@dataclass(frozen=True, eq=False)
class Rescaled(Search):
    """The pruning ratios of an earlier search, rescaled to another budget, with that search's `report` section."""

    widths: IntArray
    report: dict[str, Any]
    name: ClassVar[str] = "rescaled"

    def solve_widths(self, problems: Sequence[Problem]) -> Solution:
        ratios = (1 - self.widths / problems[0].dense_widths).clip(min=0.01)
        widths = solve_most_aligned(problems, lambda problem: rescale_widths(problem, ratios)).widths
        return Solution(widths, details=self.report)
