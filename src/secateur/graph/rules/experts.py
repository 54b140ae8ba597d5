"""The matrix products of a mixture of experts, whose weights are one (experts, rows, columns) tensor."""

from math import gcd

from secateur.graph.labels import Axis
from secateur.graph.op_context import Axes, OpContext
from secateur.graph.rules.registry import register_families
from secateur.graph.signature import UnsupportedOperatorError
from secateur.graph.tape import Op, Value

GROUPED_PRODUCTS = frozenset({"grouped_mm", "transformers::grouped_mm_fallback"})
_STRIDE_MULTIPLE = 8
"""`grouped_mm` requires strides that are multiples of 16 bytes, which is 8 elements of a 16-bit dtype."""
_SIGNATURES = {(2, 3): "mk,_kn,_->mn", (3, 3): "bmk,bkn->bmn", (3, 2): "_mk,k_,_->m_", (2, 2): "m_,_n,_->_mn"}
"""By the ranks of the two matrix operands. The axis that the offsets partition is pinned."""


def align_strides(ctx: OpContext, *axes: Axis) -> None:
    ctx.labels.multiples += [(axis, gcd(_STRIDE_MULTIPLE, len(axis))) for axis in axes]


def get_expert_indices(op: Op) -> Value | None:
    """If `op` is `weights[expert_indices]`, which selects one matrix per row, return `expert_indices`."""
    if op.family != "index" or len(op.inputs) != 2:
        return None
    weights, indices = op.inputs
    selects_matrices = len(weights.shape) == 3 and op.outputs[0].shape == (*indices.shape, *weights.shape[1:])
    is_routed = len(indices.shape) == 1 and indices.from_input and op.arguments["indices"][0] is indices
    return indices if weights.name and selects_matrices and is_routed else None


@register_families(" ".join(GROUPED_PRODUCTS))
def propagate_grouped_product(ctx: OpContext) -> list[Axes]:
    left, right = map(ctx.get_axes, ctx.op.inputs[:2])
    # With offsets, each row or column is multiplied by one matrix, so the matrix count is not a factor of the MACs.
    ctx.macs.append([*(left if len(left) == len(right) else left[-2:]), right[-1]])
    if ctx["bias"] is not None:
        raise UnsupportedOperatorError
    outputs = ctx.apply_signature(_SIGNATURES[len(left), len(right)])
    if len(left) == 2:
        ctx.pin_axes(left[0])
    align_strides(ctx, *right[-2:])
    return outputs
