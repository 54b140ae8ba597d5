"""Indexing operators. The indexed axis is pinned."""

import torch

from secateur.graph.labels import get_fixed_axis
from secateur.graph.op_context import Axes, OpContext
from secateur.graph.rules.experts import align_strides, get_expert_indices
from secateur.graph.rules.registry import register_families


@register_families("embedding")
def propagate_embedding(ctx: OpContext) -> list[Axes]:
    rows, features = ctx.get_axes("weight")
    ctx.labels.pin_axes([rows])
    ctx.name_axis(features, "embedding_dim")
    return [[*ctx.get_axes("indices"), features]]


@register_families("embedding_bag")
def propagate_embedding_bag(ctx: OpContext) -> list[Axes]:
    rows, features = ctx.get_axes("weight")
    ctx.labels.pin_axes([rows, *(axis for value in ctx.op.inputs[1:] for axis in ctx.get_axes(value))])
    ctx.name_axis(features, "embedding_dim")
    auxiliary = [[get_fixed_axis(size) for size in value.shape] for value in ctx.op.outputs[1:]]
    return [[get_fixed_axis(ctx.shape[0]), features], *auxiliary]


def _apply_indices(ctx: OpContext) -> tuple[Axes, int]:
    """Return the axes that advanced indexing preserves, and the position among them of the index dimensions."""
    source, position = ctx.source, 0
    indexed_dims: list[int] = []
    for index in ctx["indices"]:
        width = len(index.shape) if index and index.dtype == torch.bool else 1
        if index:
            indexed_dims += range(position, position + width)
            ctx.pin_axes(*ctx.get_axes(index))
        position += width
    ctx.pin_axes(*(source[dim] for dim in indexed_dims))
    is_adjacent = bool(indexed_dims) and indexed_dims[-1] - indexed_dims[0] + 1 == len(indexed_dims)
    return [axis for dim, axis in enumerate(source) if dim not in indexed_dims], indexed_dims[0] if is_adjacent else 0


@register_families("index")
def propagate_index(ctx: OpContext) -> list[Axes]:
    preserved, position = _apply_indices(ctx)
    if get_expert_indices(ctx.op):
        align_strides(ctx, *preserved)  # transformers runs the same weights through grouped_mm at other sizes
    index_shape = ctx.shape[position : position + len(ctx.shape) - len(preserved)]
    return [[*preserved[:position], *map(get_fixed_axis, index_shape), *preserved[position:]]]


@register_families("index_put")
def propagate_index_put(ctx: OpContext) -> list[Axes]:
    preserved, position = _apply_indices(ctx)
    trailing, values = preserved[position:], ctx.get_axes("values")
    for target, value in zip(reversed(trailing), reversed(values), strict=False):
        ctx.labels.unify_axes(target, value)
    leading = values[: max(len(values) - len(trailing), 0)]
    if leading:
        ctx.pin_axes(*leading, *preserved[:position])
    return [ctx.source]


@register_families("index_select index_add index_copy index_fill gather scatter scatter_add scatter_reduce")
def propagate_gather_scatter(ctx: OpContext) -> list[Axes]:
    rank = len(ctx.shape)
    term = [str(dim) if dim not in ctx.get_dims() else "_" for dim in range(rank)]
    operands = [value for value in ctx.op.inputs if len(value.shape) == rank]
    if ctx.op.family.startswith("index"):
        ctx.pin_axes(*ctx.get_axes("index"))
    symbol_axes = ctx.unify_terms([term] * len(operands), operands)
    axes = [symbol_axes.get(symbol, get_fixed_axis(size)) for symbol, size in zip(term, ctx.shape, strict=True)]
    # Unlike broadcasting, these allow an index that is shorter than the source.
    short_dims = [dim for dim, axis in enumerate(axes) if len(axis) != ctx.shape[dim]]
    ctx.pin_axes(*(axes[dim] for dim in short_dims))
    return [[get_fixed_axis(ctx.shape[dim]) if dim in short_dims else axis for dim, axis in enumerate(axes)]]


@register_families("pack_padded_sequence pad_packed_sequence")
def propagate_packed_sequence(ctx: OpContext) -> list[Axes]:
    *steps, features = ctx.source
    ctx.pin_axes(*steps, *ctx.get_axes(ctx.op.inputs[1]))
    lengths = [get_fixed_axis(size) for size in ctx.op.outputs[1].shape]
    return [[*map(get_fixed_axis, ctx.shape[:-1]), features], lengths]
