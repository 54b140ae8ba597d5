"""The registry of rules, by operator family."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from secateur.core.errors import SecateurError
from secateur.graph.op_context import Axes, OpContext
from secateur.graph.signature import parse_signature
from secateur.graph.tape import get_op_family

type Rule = Callable[[OpContext], list[Axes]]
_RULES: dict[str, Rule] = {}
_TERMS_PATTERN = r"[a-zA-Z_]*(\.\.\.)?[a-zA-Z_]*(,[a-zA-Z_]*(\.\.\.)?[a-zA-Z_]*)*"


def register_families(families: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(families.split(), function))
        return function

    return register


def register_rule(operator: str | OpOverload | OpOverloadPacket | CustomOpDef, signature: str) -> None:
    """Allow channels to be pruned through an operator, such as one defined with `torch.library.custom_op`.

    Args:
        operator: The operator or its qualified name, such as `"mylib::scale"`.
        signature: One term per tensor argument and output, as in einsum. Axes with the same letter keep the same
            indices, a letter that no output has is summed over, `...` is broadcast axes and `_` an unprunable axis.
            If exactly two arguments are summed over and no axis is `_`, the MACs are counted as for that einsum.

    >>> register_rule("mylib::scale", "bc__, c -> bc__")
    """
    if not re.fullmatch(f"{_TERMS_PATTERN}->{_TERMS_PATTERN}", signature.replace(" ", "")):
        raise SecateurError(f"The signature {signature!r} is malformed. It should look like 'bc__, c -> bc__'.")
    if isinstance(operator, CustomOpDef):
        operator = operator._qualname
    elif isinstance(operator, OpOverloadPacket):
        operator = operator._qualified_op_name
    elif isinstance(operator, OpOverload):
        operator = operator._schema.name
    if not isinstance(operator, str) or "::" not in operator:
        raise SecateurError(f"{operator!r} is not an operator, or a name such as 'mylib::scale'.")
    register_families(operator.removeprefix("aten::"))(partial(_propagate_signature, signature))


def _propagate_signature(signature: str, ctx: OpContext) -> list[Axes]:
    """Apply a registered signature, and derive the MACs from it where it determines them."""
    outputs = ctx.apply_signature(signature)
    operands = ctx.op.inputs
    terms, output_terms = parse_signature(signature, [len(v.shape) for v in operands], [len(axes) for axes in outputs])
    kept_symbols = {"_"}.union(*output_terms)
    factors = [(term, value) for term, value in zip(terms, operands, strict=True) if set(term) - kept_symbols]
    # A pinned or repeated axis may hide a sum, as the kernel axes of a convolution do.
    opaque = [v for term, v in zip(terms, operands, strict=True) if len(set(term) - {"_"}) < len(term)]
    if len(factors) == 2 and not opaque:
        axes = {s: axis for term, value in factors for s, axis in zip(term, ctx.get_axes(value), strict=True)}
        ctx.macs.append(list(axes.values()))
    else:
        ctx.has_cost_formula = not factors and all(value.from_input for value in opaque)
    return outputs


@cache
def _is_pointwise(target: OpOverload) -> bool:
    out_of_place = getattr(getattr(torch.ops.aten, get_op_family(target), None), target._overloadname, target)
    return torch.Tag.pointwise in (*target.tags, *out_of_place.tags)


def get_rule(target: OpOverload) -> Rule | None:
    return _RULES["pointwise"] if _is_pointwise(target) else _RULES.get(get_op_family(target))


def has_rule(target: OpOverload, args: tuple[Any, ...]) -> bool:
    if get_op_family(target) == "einsum":
        return len(args[1]) == 2  # PyTorch decomposes the others into pairwise contractions
    return get_rule(target) is not None
