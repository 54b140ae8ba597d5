"""Matrix products and convolutions."""

from dataclasses import dataclass
from math import prod

from secateur.graph.labels import get_fixed_axis, is_fixed
from secateur.graph.op_context import Axes, OpContext, Reduction
from secateur.graph.rules.registry import register_families
from secateur.graph.signature import Subscripts, parse_signature
from secateur.graph.tape import Op, Value

_BIASED_PRODUCTS = "addmm", "addmv", "addbmm", "baddbmm"
PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "mv", "dot", "vdot", "einsum", *_BIASED_PRODUCTS})
DEFORMABLE_CONVOLUTION = "torchvision::deform_conv2d"
CONVOLUTIONS = frozenset({"convolution", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123")})


@dataclass(frozen=True)
class Contraction:
    operands: list[Value]
    terms: list[Subscripts]
    output: Subscripts
    bias: Value | None


def parse_contraction(op: Op) -> Contraction:
    """Express an operator in `PRODUCTS` as a two-operand einsum."""
    operands, bias = op.inputs[:2], op.arguments.get("bias")
    if op.family in _BIASED_PRODUCTS:
        bias, *operands = op.inputs[:3]
    if op.family == "einsum":
        signature = op.arguments["equation"]
    elif op.family == "addbmm":
        signature = "bmk,bkn->mn"
    else:
        rows = "m" if len(operands[0].shape) > 1 else ""
        columns = "n" if len(operands[1].shape) > 1 else ""
        right = f"{columns}k" if op.family == "linear" else f"k{columns}"
        signature = f"...{rows}k,...{right}->...{rows}{columns}"
    terms, (output,) = parse_signature(signature, [len(v.shape) for v in operands], [len(op.outputs[0].shape)])
    return Contraction(operands, terms, output, bias)


def is_transposed(op: Op) -> bool:
    return "transpose" in op.family or bool(op.arguments.get("transposed"))


@register_families(" ".join(PRODUCTS))
def propagate_product(ctx: OpContext) -> list[Axes]:
    contraction = parse_contraction(ctx.op)
    symbol_axes = ctx.unify_terms(contraction.terms, contraction.operands)
    axes = [symbol_axes[symbol] for symbol in contraction.output]
    if contraction.bias is not None:
        for axis, bias_axis in zip(reversed(axes), reversed(ctx.get_axes(contraction.bias)), strict=False):
            ctx.labels.unify_axes(axis, bias_axis)
    ctx.macs.append(list(symbol_axes.values()))
    for term, operand in zip(contraction.terms, contraction.operands, strict=True):
        ctx.add_reductions(operand, [dim for dim, symbol in enumerate(term) if symbol not in contraction.output])
    if all(operand.from_input for operand in contraction.operands):
        batch_axes = [symbol_axes[s] for s in contraction.output if all(s in term for term in contraction.terms)]
        ctx.labels.preferred += batch_axes
        head_size = prod(len(axis) for symbol, axis in symbol_axes.items() if symbol not in contraction.output)
        ctx.heads += [(axis, head_size) for axis in batch_axes]
    elif ctx.op.family in ("linear", "addmm") and "n" in symbol_axes:
        ctx.name_axis(symbol_axes["k"], "in_features", "nx")
        ctx.name_axis(symbol_axes["n"], "out_features", "nf")
    return [axes]


@register_families(" ".join(CONVOLUTIONS))
def propagate_convolution(ctx: OpContext) -> list[Axes]:
    labels, group_count, transposed = ctx.labels, ctx["groups"], is_transposed(ctx.op)
    full_axis, group_axis, *kernel = ctx.get_axes("weight")
    dim = -len(kernel) - 1
    source = ctx.source
    labels.pin_axes(kernel)
    ctx.pin_axes(*source[dim + 1 :])
    # The weight's first axis covers all groups; its second covers one group.
    groups, per_group = labels.unflatten_axis(full_axis, [group_count, len(full_axis) // group_count])
    repeated = labels.flatten_axes([groups, group_axis])
    inputs, outputs = (full_axis, repeated) if transposed else (repeated, full_axis)
    labels.unify_axes(source[dim], inputs)
    if ctx["bias"] is not None:
        labels.unify_axes(outputs, *ctx.get_axes("bias"))
    axes = [*source[:dim], outputs, *map(get_fixed_axis, ctx.shape[dim + 1 :])]
    ctx.macs.append([*source[:dim], full_axis, group_axis, *kernel, *(source if transposed else axes)[dim + 1 :]])
    ctx.sizes["groups"] = [groups]
    ctx.name_axis(groups, "groups")
    ctx.name_axis(inputs, "in_channels")
    ctx.name_axis(outputs, "out_channels")
    ctx.reductions.append(Reduction(ctx["input"], dim % len(source), "sum", per_group if transposed else group_axis))
    return [axes]


@register_families(DEFORMABLE_CONVOLUTION)
def propagate_deformable_convolution(ctx: OpContext) -> list[Axes]:
    outputs = propagate_convolution(ctx)
    batch, channels, *_ = ctx.source
    names = ["offset", "mask"] if ctx["use_mask"] else ["offset"]
    for name in names:
        samples, *other_axes = ctx.get_axes(name)
        ctx.labels.unify_axes(batch, samples)
        ctx.pin_axes(*other_axes)
    if ctx["offset_groups"] > 1 and not is_fixed(channels):
        ctx.labels.balance_axes(*channels.reshape(ctx["offset_groups"], -1))
    return outputs


@register_families("conv_tbc")
def propagate_time_major_convolution(ctx: OpContext) -> list[Axes]:
    (axes,) = ctx.apply_signature("_bi,_io,o->_bo")
    ctx.macs.append([*axes[:2], *ctx.get_axes("weight")])
    return [axes]


@register_families("bilinear")
def propagate_bilinear(ctx: OpContext) -> list[Axes]:
    (axes,) = ctx.apply_signature("...i,...j,oij,o->...o")
    outputs, first, second = ctx.get_axes("weight")
    ctx.macs += [[*axes, first, second], [*axes, second]]
    ctx.name_axis(first, "in1_features")
    ctx.name_axis(second, "in2_features")
    ctx.name_axis(outputs, "out_features")
    return [axes]


@register_families("weight_norm")
def propagate_weight_norm(ctx: OpContext) -> list[Axes]:
    return ctx.apply_signature("...,...->...")
