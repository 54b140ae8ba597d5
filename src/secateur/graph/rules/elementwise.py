"""Elementwise operators and tensor factories."""

from secateur.graph.labels import get_fixed_axis
from secateur.graph.op_context import Axes, OpContext
from secateur.graph.rules.registry import register_families

IDENTITIES = frozenset({"contiguous", "clone", "alias", "detach", "to", "to_copy", "type_as", "lift_fresh"})
"""Operators that preserve values. Whether they are dispatched at all can depend on strides."""


@register_families(
    "pointwise copy fill zero masked_fill hardswish hardsigmoid mish elu celu selu softplus log_sigmoid "
    "rrelu relu6 threshold floor_divide rsub and or xor isclose complex polar bernoulli normal uniform "
    "isfinite isinf isnan"
)
def propagate_pointwise(ctx: OpContext) -> list[Axes]:
    if not ctx.op.inputs:
        return propagate_factory(ctx)
    inputs, outputs = (",".join(["..."] * len(values)) for values in (ctx.op.inputs, ctx.op.outputs))
    return ctx.apply_signature(f"{inputs}->{outputs}")


@register_families(
    " ".join(IDENTITIES) + " dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout "
    "zeros_like ones_like full_like empty_like rand_like randn_like"
)
def propagate_identity(ctx: OpContext) -> list[Axes]:
    return [ctx.source for _ in ctx.op.outputs]


@register_families("zeros ones full empty rand randn new_zeros new_ones new_full new_empty")
def propagate_factory(ctx: OpContext) -> list[Axes]:
    ctx.sizes["size"] = axes = [ctx.labels.create_axis(size) for size in ctx.shape]
    return [axes]


@register_families("prelu")
def propagate_prelu(ctx: OpContext) -> list[Axes]:
    axes = ctx.source
    for slopes in ctx.get_axes("weight"):
        ctx.labels.unify_axes(*axes[1:2], slopes)
        ctx.name_axis(slopes, "num_parameters")
    return [axes]


@register_families("local_scalar_dense assert_async assert_tensor_metadata")
def propagate_scalar_output(ctx: OpContext) -> list[Axes]:
    return [[get_fixed_axis(size) for size in value.shape] for value in ctx.op.outputs]
