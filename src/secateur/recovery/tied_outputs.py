"""Refitting an output layer whose matrix is tied to an embedding, through the gains of the norm before it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from secateur.core.distributed import get_distributed_context
from secateur.core.statistics import split_rows
from secateur.graph.interpreter import recompute_value
from secateur.graph.layers import Layer, find_source_names
from secateur.graph.layerwise import LayerBatch, LayerwiseRunner
from secateur.graph.rules.elementwise import IDENTITIES
from secateur.graph.tape import Tape, Value

_ROW_COUNT = 2048
_DAMPING = 1e-2
_STEP_COUNT = 4


def _is_offset_parameter(value: Value) -> bool:
    """Whether `value` is a parameter, possibly cast or with a constant added, as in Gemma's `1 + weight`."""
    op = value.producer
    if op is None:
        return value.name is not None
    return op.family in (*IDENTITIES, "add", "to") and len(op.inputs) == 1 and _is_offset_parameter(op.inputs[0])


def find_input_gains(tape: Tape, layer: Layer) -> list[Value]:
    """The per-channel parameters that scale all of the input of `layer`, and nothing else."""
    value, outputs = layer.input, {output for _, output in tape.outputs}
    while (op := value.producer) and len(tape.readers[value]) == 1 and value not in outputs:
        if op.family in ("mul", "layer_norm", "rms_norm"):
            gains = [operand for operand in op.inputs if not operand.from_input]
            is_valid = all(gain.shape == (layer.channels,) and _is_offset_parameter(gain) for gain in gains)
            return gains if is_valid and layer.dims == [len(layer.input.shape) - 1] else []
        if op.outputs[0].shape[-1:] != op.inputs[0].shape[-1:] or not (
            op.target.is_view or op.family in (*IDENTITIES, "dropout", "type_as")
        ):
            break
        value = op.inputs[0]
    return []


def _compute_fisher(matrix: Tensor, bias: Tensor | float, rows: Tensor) -> Tensor:
    """The mean Fisher information of the softmax over `rows`, as a metric on the layer's input."""
    probabilities, fisher = matrix.new_zeros(len(matrix)), matrix.new_zeros(matrix.shape[1], matrix.shape[1])
    for chunk in split_rows(len(rows), len(matrix)):
        predictions = (rows[chunk] @ matrix.T + bias).softmax(1)
        probabilities, means = probabilities + predictions.sum(0), predictions @ matrix
        fisher -= means.T @ means
    return (fisher + (matrix.T * probabilities) @ matrix) / max(len(rows), 1)


def refit_input_gains(runner: LayerwiseRunner, layer_batches: list[LayerBatch], state: Mapping[str, Tensor]) -> None:
    """Scale each input channel to minimise the KL divergence from the dense logits, by damped Newton steps."""
    dense, pruned = layer_batches[0][1]
    counts = {batch: paused.layer.rows for batch, (paused, _) in layer_batches}
    sampled_rows = runner.sample_rows(counts, _ROW_COUNT, dense.input.device)
    expected, actual = (
        torch.cat([p.layer.to_channel_rows(p.input)[rows] for p, rows in zip(side, sampled_rows, strict=True)]).float()
        for side in zip(*(pair for _, pair in layer_batches), strict=True)
    )
    dense_matrix, matrix, bias = dense.get_matrix()[0], pruned.get_matrix()[0], pruned.get_bias()

    def compute_loss(factors: Tensor) -> tuple[Tensor, Tensor]:
        """The cross-entropy, and its gradient."""
        loss, gradient = matrix.new_zeros(1), torch.zeros_like(factors)
        for chunk in split_rows(len(actual), len(matrix)):
            targets = (expected[chunk] @ dense_matrix.T + bias).softmax(1)
            log_predictions = (actual[chunk] * factors @ matrix.T + bias).log_softmax(1)
            loss -= (targets * log_predictions).sum()
            gradient += ((log_predictions.exp() - targets) @ matrix * actual[chunk]).sum(0)
        get_distributed_context().all_reduce_sum(loss, gradient)
        return loss, gradient

    hessian = _compute_fisher(matrix, bias, actual) * (actual.T @ actual)
    get_distributed_context().all_reduce_sum(hessian)
    hessian.diagonal().mul_(1 + _DAMPING).add_(1e-30)
    factors, step_size = actual.new_ones(actual.shape[1]), 1.0
    loss, gradient = compute_loss(factors)
    for _ in range(_STEP_COUNT):
        trial = factors - step_size * torch.linalg.solve_ex(hessian, gradient).result
        if (outcome := compute_loss(trial))[0] < loss:
            factors, (loss, gradient) = trial, outcome
        else:
            step_size /= 4
    for gain in find_input_gains(pruned.replay.tape, pruned.layer):
        parameter = state[find_source_names(gain).pop()]
        parameter += ((factors - 1) * recompute_value(gain, state)).to(parameter.dtype)
