"""LSTMs, GRUs and plain recurrent layers."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from secateur.graph.labels import get_fixed_axis
from secateur.graph.op_context import Axes, OpContext, Reduction
from secateur.graph.rules.registry import register_families
from secateur.graph.tape import RECURRENT, Op, Value, flatten_items, get_op_family


def is_stacked(target: OpOverload, args: tuple[Any, ...]) -> bool:
    """Whether this call runs several layers or directions over a padded batch."""
    return get_op_family(target) in RECURRENT and target._overloadname == "input" and (args[4] > 1 or args[7])


def run_layer_by_layer(
    target: OpOverload,
    sequence: Tensor,
    hidden: Tensor | list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Run `target` one layer and direction at a time, which exposes each one's input to reconstruction."""
    directions, time_dim = 1 + bidirectional, int(batch_first)
    param_count = len(params) // (layer_count * directions)
    final_states: list[list[Tensor]] = []
    for layer in range(layer_count):
        outputs = []
        sequence = torch.dropout(sequence, dropout, train) if layer else sequence
        for backward in range(directions):
            index = len(final_states)
            states = [state[index : index + 1] for state in flatten_items(hidden, Tensor)]
            output, *final = target(
                sequence.flip(time_dim) if backward else sequence,
                states[0] if isinstance(hidden, Tensor) else states,
                params[index * param_count : (index + 1) * param_count],
                *(has_biases, 1, 0.0, train, False, batch_first),
            )
            outputs.append(output.flip(time_dim) if backward else output)
            final_states.append(final)
        sequence = torch.cat(outputs, -1)
    return sequence, *(torch.cat(states) for states in zip(*final_states, strict=True))


def make_differentiable(op: Op, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return equivalent `arguments` for which cuDNN has a backward pass: it has none in eval mode."""
    return arguments | {"train": True, "dropout": 0.0} if op.family in RECURRENT else arguments


@register_families(" ".join(RECURRENT))
def propagate_recurrent(ctx: OpContext) -> list[Axes]:
    labels = ctx.labels
    *positions, features = ctx.source
    states = [ctx.get_axes(value) for value in flatten_items(ctx["hx"], Value)]
    ctx.pin_axes(*positions, *(axis for state in states for axis in state[:-1]))
    # With a projection, the hidden state is narrower than the cell state.
    hidden, cell = states[0][-1], states[-1][-1]
    ctx.name_axis(features, "input_size")
    ctx.name_axis(cell, "hidden_size")
    ctx.name_axis(hidden, "proj_size")
    ctx.add_reductions(ctx.op.inputs[0], [-1])
    directions = 1 + ctx["bidirectional"]
    param_count = len(ctx["params"]) // (ctx["num_layers"] * directions)
    output = labels.flatten_axes([get_fixed_axis(directions), hidden])
    for start in range(0, len(ctx["params"]), param_count):
        params = ctx["params"][start : start + param_count]
        (gates, inputs), (hidden_gates, previous), *rest = map(ctx.get_axes, params)
        labels.unify_axes(gates, hidden_gates, labels.flatten_axes([get_fixed_axis(len(gates) // len(cell)), cell]))
        labels.unify_axes(inputs, features if start < param_count * directions else output)
        labels.unify_axes(previous, hidden)
        ctx.macs += [[*positions, gates, inputs], [*positions, gates, previous]]
        for axes in rest:
            labels.unify_axes(axes[0], gates if len(axes) == 1 else hidden)
            if len(axes) == 2:
                ctx.macs.append([*positions, hidden, labels.unify_axes(axes[1], cell)])
        if len(rest) % 2 == 0:
            labels.unify_axes(hidden, cell)
    ctx.reductions.append(Reduction(ctx.op.outputs[0], len(positions), "sum", cell))
    return [[*positions, output], *states]
