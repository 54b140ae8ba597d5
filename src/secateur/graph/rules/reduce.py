"""Reductions and norms."""

from secateur.graph.labels import Axis, get_fixed_axis
from secateur.graph.op_context import Axes, OpContext
from secateur.graph.rules.registry import register_families


def _get_reduced_axes(ctx: OpContext) -> list[Axes]:
    dims = ctx.get_dims()
    axes = [get_fixed_axis(1) if dim in dims else axis for dim, axis in enumerate(ctx.source)]
    if len(ctx.shape) < len(axes):
        axes = [axis for dim, axis in enumerate(axes) if dim not in dims]
    return [axes for _ in ctx.op.outputs]


@register_families("sum linalg_vector_norm norm all any")
def propagate_sum(ctx: OpContext) -> list[Axes]:
    ctx.add_reductions(ctx.op.inputs[0], ctx.get_dims())
    ctx.is_size_dependent = True
    return _get_reduced_axes(ctx)


@register_families("mean var std var_mean std_mean amax amin logsumexp max min")
def propagate_statistic(ctx: OpContext) -> list[Axes]:
    ctx.add_reductions(ctx.op.inputs[0], ctx.get_dims(), "mean")
    return _get_reduced_axes(ctx)


@register_families("argmax argmin prod median")
def propagate_positional_statistic(ctx: OpContext) -> list[Axes]:
    ctx.pin_axes(*(ctx.source[dim] for dim in ctx.get_dims()))
    return _get_reduced_axes(ctx)


@register_families(
    "softmax log_softmax safe_softmax cumsum cumprod logcumsumexp sort topk roll flip tril triu fft_c2c fft_r2c fft_c2r"
)
def propagate_axis_operation(ctx: OpContext) -> list[Axes]:
    axes = ctx.source
    dims = [-2, -1] if ctx.op.family in ("tril", "triu") else ctx.get_dims("dims" if ctx["dims"] else "dim")
    for dim in dims:
        ctx.pin_axes(axes[dim])
        axes[dim] = get_fixed_axis(ctx.shape[dim])
    return [axes for _ in ctx.op.outputs]


def _unify_channel_parameters(ctx: OpContext, channels: Axis) -> None:
    for name in "weight", "bias", "running_mean", "running_var":
        if ctx[name] is not None:
            ctx.labels.unify_axes(channels, ctx.labels.flatten_axes(ctx.get_axes(name)))


@register_families("batch_norm instance_norm")
def propagate_batch_norm(ctx: OpContext) -> list[Axes]:
    axes = ctx.source
    _unify_channel_parameters(ctx, axes[1])
    ctx.name_axis(axes[1], "num_features")
    if ctx["training"] or ctx["use_input_stats"]:
        ctx.add_reductions(ctx["input"], [0, *range(2, len(axes))], "norm")
    return [axes]


@register_families("layer_norm rms_norm")
def propagate_layer_norm(ctx: OpContext) -> list[Axes]:
    (axes,) = ctx.apply_signature("...,...,...->...")
    count = len(ctx["normalized_shape"])
    ctx.sizes["normalized_shape"] = axes[-count:]
    for axis in axes[-count:]:
        ctx.name_axis(axis, "normalized_shape")
    ctx.add_reductions(ctx["input"], range(-count, 0), "norm")
    return [axes]


@register_families("group_norm")
def propagate_group_norm(ctx: OpContext) -> list[Axes]:
    axes, count = ctx.source, ctx["num_groups"]
    _unify_channel_parameters(ctx, axes[1])
    if 1 < count < len(axes[1]) // count:
        ctx.labels.balance_axes(*axes[1].reshape(count, -1))
    else:
        groups, _ = ctx.labels.unflatten_axis(axes[1], [count, len(axes[1]) // count])
        ctx.sizes["num_groups"] = [groups]
        ctx.name_axis(groups, "num_groups")
    ctx.name_axis(axes[1], "num_channels")
    ctx.add_reductions(ctx["input"], range(1, len(axes)), "norm")
    return [axes]
