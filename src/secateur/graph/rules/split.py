"""Operators that concatenate, split, slice or pad tensors."""

import numpy as np

from secateur.graph.labels import Axis, get_fixed_axis, is_fixed
from secateur.graph.op_context import Axes, OpContext
from secateur.graph.rules.registry import register_families


def _concatenate_axes(parts: list[Axis]) -> Axis:
    if all(is_fixed(part) for part in parts):
        return get_fixed_axis(sum(map(len, parts)))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _slice_axis(axis: Axis, section: slice) -> Axis:
    return get_fixed_axis(len(axis[section])) if is_fixed(axis) else axis[section]


def _replace_axis(axes: Axes, dim: int, *replacement: Axis) -> Axes:
    return [*axes[:dim], *replacement, *axes[dim + 1 :]]


@register_families("cat")
def propagate_cat(ctx: OpContext) -> list[Axes]:
    rank = len(ctx.shape)
    # `cat` accepts an empty 1-D tensor among operands of any rank.
    operands = [ctx.get_axes(value) for value in ctx["tensors"] if len(value.shape) == rank]
    output_axes = [
        _concatenate_axes(list(axes)) if dim == ctx["dim"] % rank else ctx.labels.unify_axes(*axes)
        for dim, axes in enumerate(zip(*operands, strict=True))
    ]
    return [output_axes]


@register_families("stack")
def propagate_stack(ctx: OpContext) -> list[Axes]:
    axes = [ctx.labels.unify_axes(*axes) for axes in zip(*map(ctx.get_axes, ctx["tensors"]), strict=True)]
    axes.insert(ctx["dim"] % len(ctx.shape), get_fixed_axis(len(ctx["tensors"])))
    return [axes]


@register_families("split unsafe_split split_with_sizes unsafe_split_with_sizes")
def propagate_split(ctx: OpContext) -> list[Axes]:
    source, (dim,) = ctx.source, ctx.get_dims()
    ends = np.cumsum([value.shape[dim] for value in ctx.op.outputs]).tolist()
    parts = [_slice_axis(source[dim], slice(start, end)) for start, end in zip([0, *ends], ends, strict=False)]
    if not isinstance(ctx["split_size"], int):
        ctx.sizes.update(split_sizes=parts, split_size=parts)
    elif len(parts[0]) == len(parts[-1]):
        ctx.labels.balance_axes(*parts)
        ctx.sizes["split_size"] = parts[:1]
    else:
        ctx.pin_axes(source[dim], reason="it is split into unequal chunks")
    return [_replace_axis(source, dim, part) for part in parts]


@register_families("slice")
def propagate_slice(ctx: OpContext) -> list[Axes]:
    source, (dim,) = ctx.source, ctx.get_dims()
    axis, step = source[dim], ctx["step"]
    start, end, _ = slice(ctx["start"], ctx["end"]).indices(len(axis))
    if step > 1 and len(axis) % step == 0 and start < step and end == len(axis):
        ctx.labels.unify_axes(*(_slice_axis(axis, slice(offset, None, step)) for offset in range(step)))
    elif step > 1:
        ctx.pin_axes(axis)
    elif not is_fixed(axis):
        for name, bound in ("start", start), ("end", end):
            if ctx[name]:
                ctx.sizes[name] = [axis[:bound] if ctx[name] > 0 else axis[bound:]]
    return [_replace_axis(source, dim, _slice_axis(axis, slice(start, end, step)))]


@register_families("select unbind")
def propagate_select(ctx: OpContext) -> list[Axes]:
    source, (dim,) = ctx.source, ctx.get_dims()
    ctx.pin_axes(source[dim])
    return [_replace_axis(source, dim) for _ in ctx.op.outputs]


@register_families("glu")
def propagate_glu(ctx: OpContext) -> list[Axes]:
    source, (dim,) = ctx.source, ctx.get_dims()
    return [_replace_axis(source, dim, ctx.labels.unify_axes(*np.split(source[dim], 2)))]


@register_families("pad constant_pad_nd")
def propagate_pad(ctx: OpContext) -> list[Axes]:
    axes, amounts = ctx.source, ctx["pad"]
    borders = [get_fixed_axis(abs(amount)) for amount in amounts]
    for index in range(0, len(amounts), 2):
        dim, sides = -1 - index // 2, amounts[index : index + 2]
        if not any(sides):
            continue
        if is_fixed(axes[dim]) or min(sides) < 0 or ctx["mode"] not in (None, "constant"):
            ctx.pin_axes(axes[dim])
            axes[dim] = get_fixed_axis(ctx.shape[dim])
        else:
            borders[index : index + 2] = map(ctx.labels.create_axis, sides)
            axes[dim] = _concatenate_axes([borders[index], axes[dim], borders[index + 1]])
    ctx.sizes["pad"] = borders
    return [axes]
