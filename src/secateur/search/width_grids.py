"""The widths that each group may take."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, gcd, lcm

import numpy as np
from torch import nn

from secateur.core.batch import Batch
from secateur.core.errors import check_count
from secateur.graph.dependency_graph import DependencyGraph, build_graph
from secateur.graph.stock import StockGraph, build_stock_graph, check_stock_model
from secateur.graph.units import IntArray
from secateur.targets.protocol import WidthConstraints

_DEFAULT_ALIGNMENTS = 16, 8, 4, 2, 1
_STOCK_ALIGNMENTS = 128, 64, 32
"""Tried first under `stock_config`, since its results are quantised in groups of these sizes."""
_MAX_LEVELS = 256


@dataclass(frozen=True, kw_only=True)
class Channels:
    """Remove channels, neurons and attention heads, to widths that are multiples of `align`.

    Args:
        align: By default 16 for groups of 128 channels or more, 8 from 32, and less below. Under `stock_config`
            it is up to 128. The default is lowered if the budget could otherwise not be met to within 2 points.
        stock_config: Whether a transformers model takes only widths that its config can express, so that
            `from_pretrained` loads the saved directory without Secateur.
    """

    align: int | None = None
    stock_config: bool = False

    def __post_init__(self) -> None:
        if self.align is not None:
            check_count("align", self.align)

    def apply_constraints(self, constraints: WidthConstraints) -> Channels:
        align = lcm(self.align or 1, constraints.alignment) if constraints.alignment > 1 else self.align
        return Channels(align=align, stock_config=self.stock_config or constraints.is_uniform)

    def build_graph(self, model: nn.Module, batches: list[Batch], keep: Sequence[str]) -> DependencyGraph:
        if not self.stock_config:
            return build_graph(model, batches, keep)
        check_stock_model(model)
        return build_stock_graph(build_graph(model, batches, keep))

    def build_width_grids(self, graph: DependencyGraph, allows_coarse: bool = True) -> list[list[IntArray]]:
        """Every group's levels under each alignment that may be tried, coarsest first."""
        shapes = list(zip((g.size for g in graph.units.groups), count_channels_per_step(graph), strict=True))
        if self.align is not None:
            grids = [[_list_widths(size, channels, self.align) for size, channels in shapes]]
        else:
            widest = max((size * channels for size, channels in shapes), default=0) * self.stock_config * allows_coarse
            coarse = [align for align in _STOCK_ALIGNMENTS if _limit_alignment(align, widest) == align]
            grids = [
                [_list_widths(size, channels, _limit_alignment(align, size * channels)) for size, channels in shapes]
                for align in (*coarse, *_DEFAULT_ALIGNMENTS)
            ]
        return list(map(graph.filter_valid_widths, grids)) if isinstance(graph, StockGraph) else grids


def count_channels_per_step(graph: DependencyGraph) -> IntArray:
    """The largest number of channels that divides what a step of each group's width takes from any weight."""
    units = graph.units
    counts = np.zeros(len(units.groups), dtype=np.int64)
    for name, parameter in graph.model.named_parameters():
        if parameter.ndim < 2:
            continue
        for axis in graph.propagator.state[name]:
            for group, slope in units.get_slopes(axis).items():
                counts[group] = gcd(counts[group], slope)
    return counts.clip(min=1)


def _limit_alignment(align: int, channels: int) -> int:
    while align > 1 and channels < align * max(4, align // 2):
        align //= 2
    return align


def _list_widths(size: int, channels: int, align: int) -> IntArray:
    step = align // gcd(align, channels)
    lowest = step * ceil(2 / (step * channels))  # a dimension of size 1 may be broadcast or squeezed
    while size > step * _MAX_LEVELS:
        step *= 2
    return np.unique([min(lowest, size), *(w for w in range(step, size, step) if w > lowest), size])
