"""Operators that rearrange axes."""

from collections.abc import Iterator, Sequence

import numpy as np

from secateur.graph.labels import get_fixed_axis, is_fixed
from secateur.graph.op_context import Axes, OpContext
from secateur.graph.rules.registry import register_families
from secateur.graph.signature import UnsupportedOperatorError


def _match_reshape_dims(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of dimensions that hold the same elements before and after a reshape."""
    left = (dim for dim, size in enumerate(before) if size != 1)
    right = (dim for dim, size in enumerate(after) if size != 1)
    for first in left:
        sources, targets, source_numel, target_numel = [first], [], before[first], 1
        while source_numel != target_numel:
            if target_numel < source_numel:
                targets.append(next(right))
                target_numel *= after[targets[-1]]
            else:
                sources.append(next(left))
                source_numel *= before[sources[-1]]
        yield sources, targets


@register_families("view reshape unsafe_view squeeze unsqueeze")
def propagate_reshape(ctx: OpContext) -> list[Axes]:
    source, axes = ctx.source, [get_fixed_axis(size) for size in ctx.shape]
    if 0 in ctx.shape or ctx.op.inputs[0].dtype.itemsize != ctx.op.outputs[0].dtype.itemsize:
        raise UnsupportedOperatorError
    for sources, targets in _match_reshape_dims(ctx.op.inputs[0].shape, ctx.shape):
        flattened = ctx.labels.flatten_axes([source[dim] for dim in sources])
        parts = ctx.labels.unflatten_axis(flattened, [ctx.shape[dim] for dim in targets])
        for dim, part in zip(targets, parts, strict=True):
            axes[dim] = part
    ctx.sizes.update(size=axes, shape=axes)
    return [axes]


@register_families("permute")
def propagate_permute(ctx: OpContext) -> list[Axes]:
    return [[ctx.source[dim] for dim in ctx.get_dims("dims")]]


@register_families("transpose t")
def propagate_transpose(ctx: OpContext) -> list[Axes]:
    axes = ctx.source
    if axes:
        first, second = (0, -1) if ctx.op.family == "t" else (ctx["dim0"], ctx["dim1"])
        axes[first], axes[second] = axes[second], axes[first]
    return [axes]


@register_families("expand repeat")
def propagate_expand(ctx: OpContext) -> list[Axes]:
    source = [get_fixed_axis(1)] * (len(ctx.shape) - len(ctx.source)) + ctx.source
    axes = []
    for axis, size in zip(source, ctx.shape, strict=True):
        if len(axis) in (1, size):
            axes.append(axis if len(axis) == size else ctx.labels.create_axis(size))
        else:
            axes.append(ctx.labels.flatten_axes([get_fixed_axis(size // len(axis)), axis]))
    ctx.sizes["size"] = axes
    ctx.sizes["repeats"] = [new if len(old) == 1 else get_fixed_axis(1) for old, new in zip(source, axes, strict=True)]
    return [axes]


@register_families("pixel_shuffle pixel_unshuffle")
def propagate_pixel_shuffle(ctx: OpContext) -> list[Axes]:
    *batch, channels, height, width = ctx.source
    ctx.pin_axes(height, width)
    if is_fixed(channels):
        channels = get_fixed_axis(ctx.shape[-3])
    elif ctx.op.family == "pixel_unshuffle":
        channels = np.repeat(channels, ctx["downscale_factor"] ** 2)
    else:
        area = ctx["upscale_factor"] ** 2
        channels = ctx.labels.unify_axes(*(channels[offset::area] for offset in range(area)))
    return [[*batch, channels, *map(get_fixed_axis, ctx.shape[-2:])]]


@register_families("channel_shuffle")
def propagate_channel_shuffle(ctx: OpContext) -> list[Axes]:
    axes = ctx.source
    parts = axes[1].reshape(ctx["groups"], -1)
    ctx.labels.unify_axes(*parts)
    axes[1] = parts.T.ravel()
    return [axes]


@register_families("im2col")
def propagate_im2col(ctx: OpContext) -> list[Axes]:
    *batch, channels, height, width = ctx.source
    ctx.pin_axes(height, width)
    patches = ctx.labels.flatten_axes([channels, get_fixed_axis(ctx.shape[-2] // len(channels))])
    return [[*batch, patches, get_fixed_axis(ctx.shape[-1])]]


@register_families("unfold")
def propagate_unfold(ctx: OpContext) -> list[Axes]:
    axes = ctx.source
    for dim in ctx.get_dims("dimension"):
        ctx.pin_axes(axes[dim])
        axes[dim] = get_fixed_axis(ctx.shape[dim])
    return [[*axes, get_fixed_axis(ctx.shape[-1])]]


def _register_spatial_rules() -> None:
    template = "{}max_pool{}d {}max_pool{}d_with_indices {}avg_pool{}d"
    resamplers = ["nearest", "nearest_exact", "linear", "bilinear", "bicubic", "trilinear"]
    for rank in (1, 2, 3):
        names = [template.format(*[prefix, rank] * 3) for prefix in ("", "adaptive_")]
        names += [f"upsample_{mode}{rank}d{suffix}" for mode in resamplers for suffix in ("", "_aa")]

        def propagate_spatial(ctx: OpContext, term: str = "..." + "_" * rank) -> list[Axes]:
            return ctx.apply_signature(f"{term}->{','.join([term] * len(ctx.op.outputs))}")

        register_families(" ".join(names))(propagate_spatial)
    register_families("grid_sampler")(lambda ctx: ctx.apply_signature("bc__,b___->bc__"))


_register_spatial_rules()
