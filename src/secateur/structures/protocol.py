"""The `Pruner` protocol, and the candidates that pruners produce."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import nn

from secateur.context import PruningContext
from secateur.cost.counts import Shrinkage
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.units import BoolArray, IntArray
from secateur.recovery.repair import NO_REMOVALS, Removals
from secateur.targets.protocol import Artifact


@dataclass(frozen=True)
class Timing:
    before_ms: float
    after_ms: float
    quantized_ms: float | None = None
    """Of the dense model after quantisation."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    model: nn.Module
    costs: Mapping[str, float]
    """MACs, parameters and bytes, and any latencies as the table predicts them."""
    widths: IntArray
    keep_mask: BoolArray
    graph: DependencyGraph | None = None
    """With the reason for each axis that is not prunable. None if channels were not searched."""
    removals: Removals = NO_REMOVALS
    context: PruningContext | None = None
    """If tokens were removed, the context whose data and dense model use the new ids."""
    is_minimal: bool = False
    """Whether a latency limit was below what the table says can be met."""
    artifact: Artifact | None = None
    """The finished form of `model` in the target, once that is built."""
    timings: Mapping[str, Timing] = field(default_factory=dict)
    """The timings that verified the speed budgets."""
    sections: Mapping[str, Any] = field(default_factory=dict)
    """Sections of the report, which stages add to and never branch on."""

    def get_context(self, default: PruningContext) -> PruningContext:
        return self.context or default


class Pruner(Protocol):
    """Prunes one structure. A proposal depends on its arguments alone, never on an earlier proposal."""

    @property
    def dense_costs(self) -> Mapping[str, float]: ...

    def propose_candidate(self, limits: Mapping[str, float], warm_start: Candidate | None = None) -> Candidate:
        """A model within `limits` that is not yet recovered. A slow search only adjusts `warm_start`."""

    def recover_candidate(self, candidate: Candidate, quick: bool = False) -> Candidate:
        """Recover on a small part of the data if `quick`. Otherwise `candidate` may be modified."""


class Reduction(Protocol):
    """A structure that is removed in nested levels. Level 0 removes nothing."""

    def measure_loss(self, level: int) -> float | None:
        """The loss that `level` causes by itself, on the scale of a divergence. None past the last level."""

    def get_shrinkage(self, level: int) -> Shrinkage: ...

    def apply_level(self, candidate: Candidate, level: int) -> Candidate:
        """Like `get_shrinkage`, for a level whose loss has been measured."""


def extend_section(candidate: Candidate, name: str, **entries: Any) -> Mapping[str, Any]:
    return {**candidate.sections, name: candidate.sections.get(name, {}) | entries}


def create_dense_candidate(context: PruningContext, costs: Mapping[str, float]) -> Candidate:
    keep_mask = np.ones(len(context.graph.units.of_label), dtype=bool)
    return Candidate(model=context.dense_model, costs=costs, widths=context.space.dense_widths, keep_mask=keep_mask)
