"""The reference for verifying a pruned model: the dense model with the pruned channels zeroed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from secateur.graph.interpreter import TapeInterpreter
from secateur.graph.label_propagation import Trace
from secateur.graph.labels import Axis
from secateur.graph.op_context import OpContext
from secateur.graph.rules.elementwise import IDENTITIES
from secateur.graph.surgery import KeptIndices, get_kept_indices, restore_shape, slice_tensor
from secateur.graph.tape import Op, Value, flatten_items
from secateur.graph.units import BoolArray

_UNMASKED_OPS = "embedding", "linear"


def compute_expected_arguments(ctx: OpContext, keep_mask: BoolArray) -> dict[str, Any]:
    """Return the size arguments that an operator must receive after pruning to `keep_mask`."""
    expected: dict[str, Any] = {}
    for name, axes in ctx.sizes.items():
        dense = ctx[name]
        numbers = [dense] if isinstance(dense, int) else dense
        if numbers is None or len(numbers) != len(axes):
            continue
        # Other values, such as -1, do not depend on the axis's length.
        sizes = [
            int(keep_mask[axis].sum()) * (number // len(axis)) if abs(number) == len(axis) > 1 else number
            for number, axis in zip(numbers, axes, strict=True)
        ]
        expected[name] = sizes[0] if isinstance(dense, int) else sizes
    return expected


def zero_removed_indices(tensor: Tensor, axes: Sequence[Axis], keep_mask: BoolArray) -> Tensor:
    """Zero, in place, the indices that `keep_mask` prunes."""
    for dim in get_kept_indices(axes, keep_mask):
        tensor.index_fill_(dim, torch.as_tensor((~keep_mask[axes[dim]]).nonzero()[0], device=tensor.device), 0)
    return tensor


def may_alias_input(op: Op) -> bool:
    """Whether the output of `op` may share storage with its input, and so must not be written to."""
    return op.target.is_view or op.family in IDENTITIES or "dropout" in op.family


class MaskedInterpreter(TapeInterpreter):
    """Runs at dense shapes. A norm or mean over a pruned axis covers only the kept channels."""

    def __init__(self, trace: Trace, state: Mapping[str, Tensor], inputs: Sequence[Tensor], keep_mask: BoolArray):
        super().__init__(trace.tape, state, inputs)
        self.contexts, self.keep_mask = trace.op_contexts, keep_mask

    def get_kept_indices(self, value: Value) -> KeptIndices:
        return get_kept_indices(self.contexts[0].get_value_axes(value), self.keep_mask)

    def _mask_tensor(self, tensor: Tensor, value: Value) -> Tensor:
        return zero_removed_indices(tensor, self.contexts[0].get_value_axes(value), self.keep_mask)

    def load_value(self, value: Value) -> Tensor:
        readers = self.tape.readers.get(value, [])
        # These layers have zeroed inputs and outputs, so their large weights need no masked copy.
        if value.name and all(op.family in _UNMASKED_OPS and op.passed_arguments["weight"] is value for op in readers):
            return super().load_value(value)
        return self._mask_tensor(super().load_value(value).clone(), value)

    def execute_op(self, op: Op, arguments: dict[str, Any]) -> Any:
        ctx = self.contexts[op.index]
        if ctx.is_size_dependent:
            sliced = op.resolve_arguments(lambda value: slice_tensor(self[value], self.get_kept_indices(value)))
            outputs = flatten_items(op.call(**sliced | compute_expected_arguments(ctx, self.keep_mask)), Tensor)
            pairs = zip(outputs, op.outputs, strict=True)
            return [restore_shape(tensor, value.shape, self.get_kept_indices(value)) for tensor, value in pairs]
        pairs = zip(flatten_items(op.call(**arguments), Tensor), op.outputs, strict=True)
        return [tensor if may_alias_input(op) else self._mask_tensor(tensor, value) for tensor, value in pairs]
