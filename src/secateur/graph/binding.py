"""Finding, by trial, which module attribute stores the length of which axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby

from torch import nn

from secateur.graph.attributes import AttributeRef, list_integer_attributes
from secateur.graph.label_propagation import LabelPropagator, Trace
from secateur.graph.labels import Axis
from secateur.graph.surgery import write_sizes
from secateur.graph.tape import Op
from secateur.graph.units import BoolArray
from secateur.graph.verify import Mismatch, compare_with_trace

type Bindings = dict[AttributeRef, Axis]
type _Changes = dict[AttributeRef, Axis | None]
"""New bindings. None unbinds an attribute, which restores its dense value."""
type Address = tuple[int, int]
"""An axis relative to an operator: the offset of another operator on the tape, and an index into `get_op_axes`."""


@dataclass(frozen=True)
class BindingTuning:
    search_radius: int = 48
    """In operators. A size may be read far from the operator that has its axis."""
    base_length_count: int = 4
    """Pruned lengths tried per attribute, plus one per mismatched axis. Each costs a forward pass."""
    max_paired_candidates: int = 8
    """The number of pairs is quadratic in this."""
    min_screened_candidates: int = 4
    """Screening costs a forward pass, so fewer candidates are tried directly."""


_TUNING = BindingTuning()


def find_nearby_axes(
    propagator: LabelPropagator, trace: Trace, op: Op, keep_mask: BoolArray
) -> Iterator[tuple[Address, Axis]]:
    """Yield the axes that `keep_mask` shortens, nearest to `op` first."""
    for offset in sorted(range(-_TUNING.search_radius, _TUNING.search_radius), key=abs):
        if 0 <= op.index + offset < trace.tape.end:
            for index, axis in enumerate(propagator.get_op_axes(trace.op_contexts[op.index + offset])):
                if not keep_mask[axis].all():
                    yield (offset, index), axis


def get_axis_at(propagator: LabelPropagator, trace: Trace, op: Op, address: Address) -> Axis | None:
    offset, index = address
    axes = (
        propagator.get_op_axes(trace.op_contexts[op.index + offset]) if 0 <= op.index + offset < trace.tape.end else []
    )
    return axes[index] if index < len(axes) else None


def find_ops_at_call_site(trace: Trace, op: Op) -> list[Op]:
    """Return `op` and the later operators from its call site. A patch that fixes one usually fixes all."""
    ops = trace.tape.ops[op.index : trace.tape.end]
    return [other for other in ops if (other.site, other.target) == (op.site, op.target)]


def find_conventional_bindings(model: nn.Module, propagator: LabelPropagator) -> Bindings:
    """Bind attributes such as `in_features`, which must be correct even though forward does not read them."""
    bindings: Bindings = {}
    for ctx in (ctx for trace in propagator.traces for ctx in trace.op_contexts if ctx.size_attributes):
        refs = list(list_integer_attributes(model.get_submodule(ctx.op.module), ctx.op.module))
        for name, axis in ctx.size_attributes:
            unbound = [ref for ref, size in refs if ref.name == name and size == len(axis) and ref not in bindings]
            bindings.update(dict.fromkeys(unbound[:1], axis))
    return bindings


type _Candidate = tuple[int, str, AttributeRef, Address | None]
"""The depth from the end of `op.scope`, the name of a child of that module, the attribute, and the axis or None."""


@dataclass(frozen=True)
class _AttributePatch:
    module: str
    refs: set[AttributeRef]
    undo: _Changes


class AttributeBinder:
    """Greedily patches the attributes of a trial pruned model, while that improves `Mismatch.progress`."""

    def __init__(
        self, dense: nn.Module, pruned: nn.Module, propagator: LabelPropagator, keep_mask: BoolArray, bindings: Bindings
    ):
        self.dense, self.pruned, self.propagator, self.keep_mask = dense, pruned, propagator, keep_mask
        self.bindings = dict(bindings)

    def bind_attributes(self, trace: Trace) -> Mismatch | None:
        """Return the first mismatch that no attribute patch fixes."""
        patches: list[_AttributePatch] = []
        mismatch = self._patch_greedily(trace, patches, set())
        # In `heads * depth` with equal factors, patching either seems to work. Backtrack and try the other.
        modules = [patch.module for patch in patches]
        if mismatch is None or mismatch.op.module not in modules:
            return mismatch
        first_index = modules.index(mismatch.op.module)
        for patch in reversed(patches[first_index:]):
            self._apply_changes(patch.undo)
        return self._patch_greedily(trace, [], patches[first_index].refs) and mismatch

    def _patch_greedily(
        self, trace: Trace, patches: list[_AttributePatch], excluded: set[AttributeRef]
    ) -> Mismatch | None:
        mismatch = compare_with_trace(self.pruned, trace, self.keep_mask)
        while mismatch is not None and (candidates := self._find_patch(trace, mismatch, excluded)):
            changes = [self._resolve_patch(trace, op, candidates) for op in find_ops_at_call_site(trace, mismatch.op)]
            undo = self._apply_changes({ref: axis for change in reversed(changes) for ref, axis in change.items()})
            patches.append(_AttributePatch(mismatch.op.module, set(changes[0]), undo))
            progress, mismatch = mismatch.progress, compare_with_trace(self.pruned, trace, self.keep_mask)
            if mismatch is not None and mismatch.progress <= progress:
                break
        return mismatch

    def _find_patch(self, trace: Trace, mismatch: Mismatch, excluded: set[AttributeRef]) -> Sequence[_Candidate]:
        op = mismatch.op
        length_count = _TUNING.base_length_count + len(mismatch.axes)
        allowed = [item for item in self._generate_candidates(trace, op, length_count) if item[2] not in excluded]
        by_owner = groupby(allowed, lambda item: (item[2].module, item[2].name.rpartition(".")[0]))
        candidates = [item for _, items in by_owner for item in self._screen_candidates(trace, mismatch, list(items))]
        # An assertion, or a bound that is a sum, may need two attributes before anything improves.
        trials: list[tuple[_Candidate, ...]] = list(zip(candidates))
        if math.isinf(mismatch.distance) or op.family == "slice":
            trials += combinations(candidates[: _TUNING.max_paired_candidates], 2)
        for patch in trials:
            undo = self._apply_changes(self._resolve_patch(trace, op, patch))
            outcome = compare_with_trace(self.pruned, trace, self.keep_mask, until=op.index)
            self._apply_changes(undo)
            if outcome is None or outcome.progress > mismatch.progress:
                return patch
        return ()

    def _screen_candidates(self, trace: Trace, mismatch: Mismatch, candidates: list[_Candidate]) -> list[_Candidate]:
        """Return no candidates if perturbing all their attributes, in one forward pass, leaves `mismatch` unchanged."""
        if len(candidates) < _TUNING.min_screened_candidates or not mismatch.wrong_values:
            return candidates
        sizes = {ref: ref.read_value(self.pruned) or 0 for _, _, ref, _ in candidates}
        write_sizes(self.pruned, {ref: 2 * size + i + 1 for i, (ref, size) in enumerate(sizes.items())})
        outcome = compare_with_trace(self.pruned, trace, self.keep_mask, until=mismatch.op.index)
        write_sizes(self.pruned, sizes)
        is_unchanged = outcome and (outcome.op, outcome.wrong_values) == (mismatch.op, mismatch.wrong_values)
        return [] if is_unchanged else candidates

    def _generate_candidates(self, trace: Trace, op: Op, length_count: int) -> Iterator[_Candidate]:
        addresses: dict[int, dict[int, Address]] = {}
        for address, axis in find_nearby_axes(self.propagator, trace, op, self.keep_mask):
            addresses.setdefault(len(axis), {}).setdefault(int(self.keep_mask[axis].sum()), address)
        for depth, owner in enumerate(op.scope[::-1]):
            module = self.dense.get_submodule(owner)
            children = [(name, child) for name, child in module.named_children() if not depth]
            for child_name, child in [("", module), *children]:
                for ref, size in list_integer_attributes(child, _join_names(owner, child_name)):
                    if child_name and ref in self.bindings:
                        continue
                    current_size = ref.read_value(self.pruned)
                    if current_size != size:
                        yield depth, child_name, ref, None
                    for pruned_size, address in list(addresses.get(size, {}).items())[:length_count]:
                        if pruned_size != current_size:
                            yield depth, child_name, ref, address

    def _resolve_patch(self, trace: Trace, op: Op, patch: Sequence[_Candidate]) -> _Changes:
        changes: _Changes = {}
        for depth, child, template, address in patch:
            if depth < len(op.scope):
                ref = AttributeRef(_join_names(op.scope[-1 - depth], child), template.name, template.item)
                axis = get_axis_at(self.propagator, trace, op, address) if address else None
                size = ref.read_value(self.dense)
                if size is not None and (axis is None or len(axis) == size):
                    changes[ref] = axis
        return changes

    def _apply_changes(self, changes: _Changes) -> _Changes:
        """Apply `changes`, and return the changes that undo them."""
        undo = {ref: self.bindings.pop(ref, None) for ref in changes}
        for ref, axis in changes.items():
            if axis is None:
                ref.write_value(self.pruned, ref.read_value(self.dense) or 0)
            else:
                self.bindings[ref] = axis
                ref.write_value(self.pruned, int(self.keep_mask[axis].sum()))
        return undo


def _join_names(parent: str, child: str) -> str:
    return f"{parent}.{child}".strip(".")
