"""The affine operators between a layer's output and the next non-linearity."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateur.graph.interpreter import recompute_value
from secateur.graph.layers import Layer
from secateur.graph.rules import get_rule
from secateur.graph.rules.elementwise import IDENTITIES, propagate_pointwise
from secateur.graph.tape import Op, Tape, Value


@dataclass
class Epilogue:
    offset: Value | None = None
    """The tensor that can absorb a constant error: the bias, or the running mean of a BatchNorm."""
    sign: int = 1
    scalings: list[Op] = field(default_factory=list)
    shortcut: Value | None = None
    """The other operand of the residual sum that the output is added to."""
    stays_linear: bool = False
    """Whether the output reaches a sum that no activation follows, or has no consumer."""

    def compute_gain(self, state: Mapping[str, Tensor]) -> Tensor:
        """Return the per-channel product of `scalings`."""
        gain = torch.ones(())
        for op in self.scalings:
            if op.family == "batch_norm":
                variance, weight = op.arguments["running_var"], op.arguments["weight"]
                gain = gain * (recompute_value(variance, state).float() + op.arguments["eps"]).rsqrt()
            else:
                weight = next(value for value in op.inputs if not value.from_input)
            gain = gain * recompute_value(weight, state).float().flatten() if weight else gain
        return gain


def _is_per_channel(factor: Value, output: Value, dim: int) -> bool:
    padded = (1,) * (len(output.shape) - len(factor.shape)) + factor.shape
    return padded == tuple(size if index == dim else 1 for index, size in enumerate(output.shape))


def _is_activation(op: Op) -> bool:
    return len(op.inputs) == 1 and get_rule(op.target) is propagate_pointwise


def find_epilogue(tape: Tape, layer: Layer) -> Epilogue:
    epilogue = Epilogue()
    if layer.bias is not None and len(layer.bias.shape) == 1:
        is_view = layer.bias.producer is not None and layer.bias.producer.target.is_view
        epilogue.offset = layer.bias if layer.bias.name or is_view else None
    if layer.output_dim is None:
        return epilogue
    value, dim = layer.op.outputs[0], layer.output_dim
    while len(readers := tape.readers.get(value, [])) == 1:
        op = readers[0]
        others = [other for other in op.inputs if other is not value]
        if op.family == "batch_norm" and dim == 1 and not op.arguments["training"]:
            if epilogue.offset is None and not epilogue.scalings and op.arguments["running_mean"].name:
                epilogue.offset, epilogue.sign = op.arguments["running_mean"], -1
            epilogue.scalings.append(op)
        elif op.family == "mul" and others and not others[0].from_input and _is_per_channel(others[0], value, dim):
            epilogue.scalings.append(op)
        elif op.family == "add" and others and op.arguments.get("alpha") == 1:
            is_computed = others[0].producer is not None and others[0].producer.index < layer.op.index
            if is_computed and others[0].from_input and others[0].shape == op.outputs[0].shape:
                epilogue.shortcut = others[0]
            if others[0].from_input:
                sum_readers = tape.readers.get(op.outputs[0], [])
                epilogue.stays_linear = not (len(sum_readers) == 1 and _is_activation(sum_readers[0]))
            break
        elif op.family in ("view", "reshape") and dim == len(value.shape) - 1:
            if op.outputs[0].shape[-1:] != value.shape[-1:]:
                break
            dim = len(op.outputs[0].shape) - 1
        elif op.family not in IDENTITIES and op.family != "dropout":
            break
        value = op.outputs[0]
    epilogue.stays_linear |= not readers
    return epilogue
