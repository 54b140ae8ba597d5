"""Propagating labels through the operators of a tape."""

from dataclasses import dataclass, field

from torch import nn

from secateur.core.batch import Batch
from secateur.core.models import get_state
from secateur.graph.labels import Axis, Labels, get_fixed_axis
from secateur.graph.op_context import Axes, OpContext
from secateur.graph.rules import get_rule
from secateur.graph.signature import UnsupportedOperatorError
from secateur.graph.tape import Op, Tape, Value


@dataclass(eq=False)
class Trace:
    """One labelled call of the model."""

    batch: Batch
    training: bool
    tape: Tape
    op_contexts: list[OpContext] = field(default_factory=list)


class LabelPropagator:
    """The labels of every tensor on several tapes. All tapes share the labels of parameters and buffers."""

    def __init__(self, model: nn.Module) -> None:
        self.labels = Labels()
        self.state: dict[str, Axes] = {
            name: [self.labels.create_axis(size) for size in tensor.shape] for name, tensor in get_state(model).items()
        }
        self.traces: list[Trace] = []
        self._output_axes: dict[Value, Axes] = {}

    def get_value_axes(self, value: Value) -> Axes:
        if value.name is not None:
            return self.state[value.name]
        return self._output_axes.get(value) or [get_fixed_axis(size) for size in value.shape]

    def get_op_axes(self, ctx: OpContext) -> list[Axis]:
        """Return the axes of an operator's size arguments, then those of its outputs and inputs."""
        size_axes = [axis for axes in ctx.sizes.values() for axis in axes]
        return size_axes + [axis for value in ctx.op.outputs + ctx.op.inputs for axis in self.get_value_axes(value)]

    def list_axes(self) -> list[Axis]:
        contexts = [ctx for trace in self.traces for ctx in trace.op_contexts]
        return [
            *(axis for axes in self.state.values() for axis in axes),
            *(axis for ctx in contexts for axis in self.get_op_axes(ctx)),
            *(axis for ctx in contexts for _, axis in ctx.size_attributes),
        ]

    def add_trace(self, trace: Trace) -> None:
        tape = trace.tape
        for op in tape.ops:
            trace.op_contexts.append(self._apply_rule(op))
        for ctx in trace.op_contexts[tape.end :]:
            reason = f"shapes depend on the data from {tape.ops[tape.end].location} on"
            self.labels.pin_axes(self.get_op_axes(ctx), reason)
        for previous_op, value in tape.escapes:
            reason = f"it leaves PyTorch after {previous_op.location}" if previous_op else ""
            self.labels.pin_axes(self.get_value_axes(value), reason)
        for _, value in tape.outputs:
            self.labels.pin_axes(self.get_value_axes(value), "it is an output of the model")
        self.traces.append(trace)

    def _apply_rule(self, op: Op) -> OpContext:
        ctx, rule = OpContext(op, self.labels, self.get_value_axes), get_rule(op.target)
        try:
            if rule is None:
                raise UnsupportedOperatorError
            outputs = rule(ctx)
            if [tuple(map(len, axes)) for axes in outputs] != [value.shape for value in op.outputs]:
                raise UnsupportedOperatorError
            self._output_axes.update(zip(op.outputs, outputs, strict=True))
        except UnsupportedOperatorError:
            ctx = OpContext(op, self.labels, self.get_value_axes, macs=ctx.macs, has_cost_formula=bool(ctx.macs))
            ctx.pin_axes(*self.get_op_axes(ctx), reason=f"there is no rule for {op.target}")
        return ctx
