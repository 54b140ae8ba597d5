"""Latency as a function of the groups' widths, from timed of each layer at many widths."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from math import ceil, log2

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from secateur.core.progress import track_progress
from secateur.cost.counts import AxisLengths, FloatArray, Polynomial, Shrinkage
from secateur.cost.shapes import LayerShape
from secateur.cost.workload import Workload
from secateur.graph.labels import Axis
from secateur.graph.layers import Layer
from secateur.graph.rules.elementwise import IDENTITIES
from secateur.graph.tape import Op
from secateur.graph.units import IntArray


@dataclass(frozen=True)
class LatencyModelTuning:
    points_per_axis: int = 16
    """Enough to find the steps in a kernel's cost, while a table takes seconds to measure."""
    elements_per_mac: float = 0.03
    """The approximate cost of one MAC of an untimed contraction, in output elements written."""
    anchor_fractions: tuple[float, ...] = 1.0, 0.625, 0.25
    """The relative widths of the whole models that are timed to fit the three coefficients."""


_TUNING = LatencyModelTuning()


def list_timed_lengths(length: int, multiple: int = 1) -> IntArray:
    """The lengths at which an axis is timed: multiples of a power of two, where kernel latency has steps.

    >>> list_timed_lengths(96).tolist()
    [2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96]
    """
    step = max(8, 2 ** ceil(log2(length / _TUNING.points_per_axis)))
    lengths = np.array([step // 4, step // 2, *range(step, length, step), length])
    return np.unique((-(-lengths // multiple) * multiple).clip(max=length))


def _measure_curve(workload: Workload, shape: LayerShape, side: str) -> tuple[float, FloatArray]:
    """Return the layer's latency, and the fraction of it at each length of `side`, from 0 up."""
    length = getattr(shape, side)
    lengths = list_timed_lengths(length, 1 if shape.is_depthwise else shape.groups)

    def measure_times() -> list[float]:
        shapes = (shape.resize_side(side, size) for size in lengths.tolist())
        return workload.time_layers(resized.build_layer(workload.device, workload.dtype) for resized in shapes)

    times = (
        np.array(workload.table.get_or_measure_latencies(["layer", shape, side], len(lengths), measure_times)) + 1e-9
    )
    # A width that is slower than a wider one is never optimal, and the search skips it when filling the budget.
    times = np.minimum.accumulate(times[::-1])[::-1] * (1 + 1e-3 * lengths / length)
    return times[-1], np.interp(np.arange(length + 1), [0, *lengths], [times[0] / 2, *times]) / times[-1]


def measure_layer_latency(workload: Workload, shape: LayerShape) -> float:
    def measure_times() -> list[float]:
        return workload.time_layers([shape.build_layer(workload.device, workload.dtype)])

    return workload.table.get_or_measure_latencies(["layer", shape], 1, measure_times)[0]


def _find_prunable_sides(workload: Workload, layer: Layer, shape: LayerShape) -> dict[str, list[Axis]]:
    """The axes of each prunable side of `layer`."""
    get_axes = workload.graph.propagator.get_value_axes
    weight = get_axes(layer.weight)
    sides = {"inputs": [get_axes(layer.input)[dim] for dim in layer.dims]}
    if not shape.is_depthwise:
        sides["outputs"] = [weight[dim] for dim in layer.order[: -len(layer.dims)]] if layer.order else weight[:1]
    return {side: axes for side, axes in sides.items() if any(map(workload.graph.units.can_cut, axes))}


class LatencyModel:
    """Latency in milliseconds. A layer takes its dense latency times a measured factor for each of its two sides."""

    def __init__(self, workload: Workload, width_grids: Sequence[IntArray]) -> None:
        graph = workload.graph
        self._lengths = AxisLengths(graph.units)
        self.sizes = np.array([group.size for group in graph.units.groups], dtype=np.int64)
        self._workload = workload
        self._timed_ops: list[Op] = []
        curves, dense_latencies, rows = [], [], []
        for layer in track_progress(graph.layers.values(), "Timing layers"):
            if shape := workload.get_layer_shape(layer):
                self._timed_ops.append(layer.op)
                sides = _find_prunable_sides(workload, layer, shape)
                timed = {side: _measure_curve(workload, shape, side) for side in sides}
                times = [latency for latency, _ in timed.values()]
                dense_latencies.append(np.mean(times) if times else measure_layer_latency(workload, shape))
                for side in "inputs", "outputs":
                    # Of several axes that form one side, only one is prunable.
                    axis = max(sides[side], key=graph.units.can_cut) if side in sides else None
                    rows.append(0 if axis is None else self._lengths.get_row_index(axis))
                    curves.append(np.ones(2) if axis is None else timed[side][1][:: getattr(shape, side) // len(axis)])
        self._rows, self._dense_latencies = np.array(rows, dtype=np.int64), np.array(dense_latencies)
        self._offsets = np.cumsum([0, *map(len, curves)])[:-1]
        self._factors = np.concatenate([[], *curves])
        self._untimed = _count_untimed_work(workload, dict.fromkeys(self._timed_ops, 0))
        self._dense_untimed = max(float(self._untimed(self.sizes)), 1)
        build_anchors = partial(self._build_anchors, width_grids)
        self.coefficients = workload.fit_coefficients("channels", len(_TUNING.anchor_fractions), build_anchors)

    def _build_anchors(self, width_grids: Sequence[IntArray]) -> list[tuple[nn.Module, float, float]]:
        graph, anchors = self._workload.graph, []
        for fraction in _TUNING.anchor_fractions:
            # At least 2, since model code often has a special case for a single head.
            widths = np.array([w[abs(w - max(2, fraction * w[-1])).argmin()] for w in width_grids], dtype=np.int64)
            keep_mask = graph.units.compute_keep_mask(widths, np.zeros(len(graph.units.group_of)))
            model = graph.model if fraction == 1 else graph.create_cut(keep_mask).apply_to(graph.model)
            layer_ms = float(self.compute_layer_latencies(widths).sum(-1))
            anchors.append((model, layer_ms, float(self._untimed(widths)) / self._dense_untimed))
        return anchors

    def shrink_model(self, shrinkage: Shrinkage) -> LatencyModel:
        """Return a copy after `shrinkage`, without the removed modules' fraction of the fixed overhead."""
        ops, reduced = self._workload.graph.trace.tape.ops, copy(self)
        fractions = {op: shrinkage.get_work_fraction(op) for op in ops}
        reduced._dense_latencies = self._dense_latencies * [fractions[op] for op in self._timed_ops]
        reduced._untimed = _count_untimed_work(self._workload, fractions | dict.fromkeys(self._timed_ops, 0))
        reduced.coefficients = self.coefficients * [1, 1, np.count_nonzero([*fractions.values()]) / len(ops)]
        return reduced

    def compute_layer_latencies(self, widths: ArrayLike) -> FloatArray:
        """The latency of each timed layer in isolation."""
        lengths = self._lengths(widths)[..., self._rows].astype(np.int64)
        factors = self._factors[self._offsets + lengths]
        return factors[..., ::2] * factors[..., 1::2] * self._dense_latencies

    def __call__(self, widths: ArrayLike) -> FloatArray:
        a, b, c = self.coefficients
        return a * self.compute_layer_latencies(widths).sum(-1) + b * self._untimed(widths) / self._dense_untimed + c

    def compute_marginal_costs(self, widths: IntArray, levels: IntArray) -> FloatArray:
        trials = np.where(np.eye(len(widths), dtype=bool)[:, None], levels[:, :, None], widths)
        return np.stack([self(trial) for trial in trials]) - self(widths)


def _count_untimed_work(workload: Workload, fractions: Mapping[Op, float]) -> Polynomial:
    """Count the elements that operators write, with MACs converted to elements. `fractions` default to 1."""
    terms: list[tuple[float, Sequence[Axis]]] = []
    for link in workload.graph.trace.op_contexts:
        if not link.op.target.is_view and link.op.family not in (*IDENTITIES, "dropout"):
            fraction = fractions.get(link.op, 1)
            terms += [(fraction, link.get_axes(value)) for value in link.op.outputs if value.from_input]
            terms += [(fraction * _TUNING.elements_per_mac, term) for term in link.macs]
    return Polynomial(workload.graph.units, terms)
