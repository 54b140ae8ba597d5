"""The dependency graph of a model: its channel groups, each verified by a trial pruning."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np
from torch import nn

from secateur.core.batch import Batch
from secateur.graph.binding import (
    AttributeBinder,
    Bindings,
    find_conventional_bindings,
    find_nearby_axes,
    find_ops_at_call_site,
    get_axis_at,
)
from secateur.graph.constraints import (
    bind_multihead_attention,
    find_kept_tensors,
    pin_streamed_axes,
    pin_unused_parameters,
)
from secateur.graph.label_propagation import LabelPropagator, Trace
from secateur.graph.labels import Axis, Pin
from secateur.graph.layers import Layer, LayerKey, find_layers, find_refittable_layers
from secateur.graph.stacks import has_prefix
from secateur.graph.surgery import Cut, get_kept_indices
from secateur.graph.tape import Value
from secateur.graph.units import BoolArray, IntArray, Units, solve_constraints
from secateur.graph.variants import trace_variants
from secateur.graph.verify import Mismatch, compare_with_trace


@dataclass(eq=False)
class DependencyGraph:
    model: nn.Module
    propagator: LabelPropagator
    units: Units
    bindings: Bindings

    @property
    def trace(self) -> Trace:
        """The trace at the first batch's shape, on which costs are counted."""
        return self.propagator.traces[0]

    @cached_property
    def layers(self) -> dict[LayerKey, Layer]:
        return find_layers(self.trace.tape)

    @cached_property
    def refittable_layers(self) -> dict[LayerKey, Layer]:
        return find_refittable_layers(self.trace.tape, self.layers)

    def get_units_along(self, value: Value, dims: Sequence[int]) -> IntArray:
        """Return the unit of each index along `dims` of `value`, flattened."""
        axes = self.propagator.get_value_axes(value)
        return reduce(np.maximum.outer, [self.units.of_label[axes[dim]] for dim in dims]).ravel()

    def find_inner_groups(self, modules: Collection[str]) -> list[int]:
        """Return the groups that only the tensors of `modules` have."""
        within, outside = set[int](), set[int]()
        for name, axes in self.propagator.state.items():
            groups = within if has_prefix([name], modules) else outside
            groups.update(group for axis in axes for group in self.units.get_slopes(axis))
        return sorted(within - outside)

    def create_cut(self, keep_mask: BoolArray) -> Cut:
        kept = {name: get_kept_indices(axes, keep_mask) for name, axes in self.propagator.state.items()}
        sizes = {ref: int(keep_mask[axis].sum()) for ref, axis in self.bindings.items() if not keep_mask[axis].all()}
        return Cut({name: indices for name, indices in kept.items() if indices}, sizes)

    def verify_model(self, pruned: nn.Module, keep_mask: BoolArray) -> tuple[Trace, Mismatch] | None:
        """Return the first mismatch between `pruned` and the dense model with the same channels zeroed."""
        for trace in self.propagator.traces:
            if mismatch := compare_with_trace(pruned, trace, keep_mask, self.model):
                return trace, mismatch
        return None

    def find_mismatch_axes(self, trace: Trace, mismatch: Mismatch, keep_mask: BoolArray) -> list[Pin]:
        """Return the pins that remove `mismatch`, at every operator from the same call site."""
        nearby = list(find_nearby_axes(self.propagator, trace, mismatch.op, keep_mask))
        nearest = [(address, axis) for address, axis in nearby if address[0] == nearby[0][0][0]]
        # Pin few axes, since the next trial shows if that sufficed: size arguments, else operands, else all.
        operands = [
            axis for value in mismatch.op.inputs if value.from_input for axis in self.propagator.get_value_axes(value)
        ]
        addresses = (
            [address for address, axis in nearest if any(axis is other for other in mismatch.axes)]
            or [address for address, axis in nearest if any(axis is other for other in operands)]
            or [address for address, _ in nearest]
        )
        pins = [
            Pin(axis, f"{mismatch.problem} in {op.location}")
            for op in find_ops_at_call_site(trace, mismatch.op)
            for address in addresses
            if (axis := get_axis_at(self.propagator, trace, op, address)) is not None
        ]
        reason = f"{mismatch.problem} in {mismatch.op.location}"
        return pins or [Pin(axis, reason) for axes in self.propagator.state.values() for axis in axes]


def create_trial_mask(units: Units) -> BoolArray:
    """Prune every group, and consecutive groups of equal size by different amounts, so that their widths differ."""
    occurrences: dict[int, int] = {}
    widths = []
    for group in units.groups:
        occurrence = occurrences[group.size] = occurrences.get(group.size, -1) + 1
        widths.append(group.size - 1 - occurrence % max(1, min(group.size - 2, 11)))
    return units.compute_keep_mask(widths, np.random.default_rng(0).random(len(units.group_of)))


@dataclass
class _FallbackConstraints:
    """Constraints added after failed trials. A call site gets balanced pairs first, and pins if it fails again."""

    pins: list[Pin] = field(default_factory=list)
    balances: dict[Hashable, list[tuple[Axis, Axis]]] = field(default_factory=dict)

    def add_mismatch(self, graph: DependencyGraph, trace: Trace, mismatch: Mismatch, keep_mask: BoolArray) -> None:
        site = mismatch.op.site
        if site not in self.balances and (pairs := _find_balances(graph, trace, mismatch, keep_mask)):
            self.balances[site] = pairs
        else:
            self.balances[site] = []
            self.pins += graph.find_mismatch_axes(trace, mismatch, keep_mask)


def _find_balances(
    graph: DependencyGraph, trace: Trace, mismatch: Mismatch, keep_mask: BoolArray
) -> list[tuple[Axis, Axis]]:
    """Find the pairs of axes that must keep equal lengths, as code such as `y.view(B, T, C)` assumes."""
    nearby = list(find_nearby_axes(graph.propagator, trace, mismatch.op, keep_mask))
    if not mismatch.axes or not nearby:
        return []
    failing = nearby[0][1] if all(keep_mask[axis].all() for axis in mismatch.axes) else np.concatenate(mismatch.axes)
    failing_groups = graph.units.get_slopes(failing).keys()
    involved = {address: graph.units.get_slopes(axis).keys() & failing_groups for address, axis in nearby}
    for partner_address, partner in nearby:
        if partner_address[0] > 0 or involved[partner_address]:
            continue
        for address, axis in nearby:
            if involved[address] and len(partner) == len(axis):
                pairs = [
                    [get_axis_at(graph.propagator, trace, op, item) for item in (address, partner_address)]
                    for op in find_ops_at_call_site(trace, mismatch.op)
                ]
                return [(a, b) for a, b in pairs if a is not None and b is not None and len(a) == len(b)]
    return []


def _run_trial(graph: DependencyGraph, keep_mask: BoolArray) -> tuple[Trace, Mismatch] | None:
    pruned = graph.create_cut(keep_mask).apply_to(graph.model)
    binder = AttributeBinder(graph.model, pruned, graph.propagator, keep_mask, graph.bindings)
    for trace in graph.propagator.traces:
        if mismatch := binder.bind_attributes(trace):
            return trace, mismatch
    graph.bindings = binder.bindings
    return graph.verify_model(pruned, keep_mask)


def build_graph(model: nn.Module, batches: list[Batch], keep: Sequence[str] = ()) -> DependencyGraph:
    propagator = LabelPropagator(model)
    for name in find_kept_tensors(model, keep):
        propagator.labels.pin_axes(propagator.state[name], "it is named by `keep`")
    for trace in trace_variants(model, batches):
        propagator.add_trace(trace)
    pin_unused_parameters(model, propagator)
    pin_streamed_axes(model, propagator)
    bindings = find_conventional_bindings(model, propagator) | bind_multihead_attention(model, propagator)
    axes = [*propagator.list_axes(), *bindings.values()]
    weights = [axis for name, _ in model.named_parameters() for axis in propagator.state[name]]
    fallback = _FallbackConstraints()
    while True:
        balances = [pair for pairs in fallback.balances.values() for pair in pairs]
        units = solve_constraints(propagator.labels, axes, weights, fallback.pins, balances)
        graph = DependencyGraph(model, propagator, units, bindings)
        keep_mask = create_trial_mask(graph.units)
        failure = _run_trial(graph, keep_mask) if graph.units.groups else None
        if failure is None:
            return graph
        fallback.add_mismatch(graph, *failure, keep_mask)
