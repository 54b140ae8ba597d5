"""The regression for one weight: its features in the pruned model, and its targets in the dense one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import ceil
from typing import cast

import torch
from torch import Tensor

from secateur.core.statistics import Moments
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.epilogue import find_epilogue
from secateur.graph.interpreter import recompute_value
from secateur.graph.layers import MAX_WIDTH, ExpertLayer, Layer
from secateur.graph.layerwise import LayerBatch, LayerwiseRunner, PausedReplay, get_memory_allowance
from secateur.graph.surgery import get_kept_indices, slice_tensor
from secateur.graph.units import BoolArray
from secateur.importance.position_weights import compute_row_weights
from secateur.recovery.regression import Sparsifier, is_finite, refit_matrix
from secateur.recovery.weights import write_matrix
from secateur.recovery.wide_layers import StoredRows


@dataclass(frozen=True)
class RepairTuning:
    rows_per_feature: int = 16
    min_rows: int = 8192
    min_samples: int = 256
    """The rows of one sample are correlated, so a fit needs enough samples as well as enough rows."""
    shortcut_damping: float = 1e-3
    """Without it, correcting the shortcut through a channel with near-zero gain would need very large weights."""


TUNING = RepairTuning()


def _count_fit_rows(layer: Layer) -> int:
    row_count = max(TUNING.rows_per_feature * layer.width, TUNING.min_rows)
    if layer.width <= MAX_WIDTH:
        return row_count
    return min(row_count, ceil(get_memory_allowance() / (layer.width * layer.input.dtype.itemsize)))  # they are stored


def _select_rows(output: Tensor, layer: Layer, rows: Tensor) -> Tensor:
    assert layer.output_dim is not None
    channels_last = output.reshape(layer.op.outputs[0].shape).movedim(layer.output_dim, -1)
    return channels_last.reshape(-1, channels_last.shape[-1]).index_select(0, rows).float()


class LayerFit:
    """The regression for one weight, over all of its uses.

    With `teacher_forced`, the features come from the dense model, without the pruned channels.
    """

    def __init__(
        self, graph: DependencyGraph, keep_mask: BoolArray, runner: LayerwiseRunner, teacher_forced: bool
    ) -> None:
        self.get_axes, self.keep_mask, self.runner = graph.propagator.get_value_axes, keep_mask, runner
        self.teacher_forced = teacher_forced
        self.moments: Moments | StoredRows = Moments()

    def add_batches(self, traced: Layer, layer_batches: list[LayerBatch], position_weights: Tensor | None) -> None:
        dense, pruned = layer_batches[0][1]
        if not hasattr(self, "paused") and pruned.layer.width > MAX_WIDTH:
            self.moments = StoredRows()
        self.paused, self.epilogue = pruned, find_epilogue(pruned.replay.tape, pruned.layer)
        # A row of the dense matrix is kept if any of its weights is.
        # Its axis of tokens, which no channel is on, may be shorter than the traced one.
        axes = zip(self.get_axes(traced.weight), dense.layer.weight.shape, strict=True)
        axis_masks = [torch.as_tensor(self.keep_mask[axis][:size]) for axis, size in axes]
        kept_rows = dense.layer.to_matrix(reduce(lambda a, b: a[..., None] & b, axis_masks)).any(2).flatten()
        outputs = kept_rows.nonzero()[:, 0].to(dense.input.device)
        kept = get_kept_indices(self.get_axes(traced.input), self.keep_mask)
        channels = {dim: kept[dim] for dim in traced.dims if dim in kept}
        row_counts = {batch: paused.layer.rows for batch, (_, paused) in layer_batches}
        weights = {batch: compute_row_weights(position_weights, batch, count) for batch, count in row_counts.items()}
        sampled_rows = self.runner.sample_weighted_rows(weights, _count_fit_rows(pruned.layer), outputs.device)
        for (_, (dense, pruned)), (rows, row_weights) in zip(layer_batches, sampled_rows, strict=True):
            source = slice_tensor(dense.input, channels) if self.teacher_forced else pruned.input
            features = pruned.layer.gather_features((dense if self.teacher_forced else pruned).replay, source, rows)
            targets = self._compute_dense_output(dense, rows, len(layer_batches))[:, outputs] - pruned.get_bias()
            targets += self._compute_correction(dense, pruned, rows, outputs)
            self.moments.add_rows(features, targets.unflatten(1, (len(features), -1)).transpose(0, 1), row_weights)

    def _compute_dense_output(self, dense: PausedReplay, rows: Tensor, batch_count: int) -> Tensor:
        if dense.layer.output_dim is not None:
            return _select_rows(dense.compute_output(batch_count), dense.layer, rows)
        products = dense.layer.extract_features(dense.input, rows).float() @ dense.get_matrix().mT
        return products.transpose(0, 1).flatten(1) + dense.get_bias()

    def _compute_correction(
        self, dense: PausedReplay, pruned: PausedReplay, rows: Tensor, outputs: Tensor
    ) -> Tensor | float:
        """The last layer of a residual branch also compensates for the error in the shortcut."""
        pruned_shortcut = find_epilogue(pruned.replay.tape, pruned.layer).shortcut
        dense_shortcut = find_epilogue(dense.replay.tape, dense.layer).shortcut
        if pruned_shortcut is None or dense_shortcut is None or self.teacher_forced:
            return 0.0
        error = _select_rows(dense.replay[dense_shortcut], dense.layer, rows)[:, outputs]
        error -= _select_rows(pruned.replay[pruned_shortcut], pruned.layer, rows)
        gain = self.epilogue.compute_gain(pruned.replay.state)
        return error * (gain / (gain.square() + TUNING.shortcut_damping * gain.square().mean() + 1e-12))

    def reduce_across_ranks(self) -> bool:
        """Sum the moments of all ranks, and return whether there are any rows."""
        if hasattr(self, "paused"):
            self.moments.reduce_across_ranks()
        return self.moments.count > 0

    def update_weight(self, sparsifier: Sparsifier | None) -> None:
        layer, state, offset = self.paused.layer, self.paused.replay.state, self.epilogue.offset
        initial = layer.to_matrix(recompute_value(layer.weight, state))
        moments, centred = self.moments, offset is not None
        matrix: Tensor | None
        if isinstance(moments, StoredRows):
            matrix, error = moments.refit_matrix(initial, centred)
        else:
            matrix = refit_matrix(moments, initial, centred, not self.epilogue.stays_linear, sparsifier)
        if matrix is None or not is_finite(matrix, layer.weight.dtype):
            return
        write_matrix(layer, matrix, lambda: cast(Moments, moments).compute_gram(centred), state)
        if offset is not None:
            if isinstance(moments, Moments):
                matrix = layer.to_matrix(recompute_value(layer.weight, state)).float()
                error = moments.target_mean - (matrix @ moments.mean[..., None])[..., 0]
            recompute_value(offset, state).add_(error.flatten(), alpha=self.epilogue.sign)


class ExpertFit:
    """One regression per expert, on the dense model's rows, since the pruned model may route tokens differently."""

    def __init__(
        self, graph: DependencyGraph, keep_mask: BoolArray, runner: LayerwiseRunner, kept_experts: Sequence[int]
    ) -> None:
        self.get_axes, self.keep_mask, self.runner = graph.propagator.get_value_axes, keep_mask, runner
        self.kept_experts = kept_experts
        self.moments: defaultdict[int, Moments] = defaultdict(Moments)

    def add_batches(self, traced: Layer, layer_batches: list[LayerBatch], position_weights: Tensor | None) -> None:
        dense, self.paused = layer_batches[0][1]
        _, output_axis, channel_axis = (self.get_axes(traced.weight)[dim] for dim in traced.order)
        if self.keep_mask[channel_axis].all():
            return
        outputs, channels = (get_kept_indices([axis], self.keep_mask) for axis in (output_axis, channel_axis))
        matrices = dense.replay[dense.layer.weight].permute(traced.order)
        inputs = [paused.layer.to_channel_rows(paused.input) for _, (paused, _) in layer_batches]
        row_experts = {
            batch: cast(ExpertLayer, paused.layer).get_row_experts(paused.replay).cpu()
            for batch, (paused, _) in layer_batches
        }
        for index, expert in enumerate(self.kept_experts):
            matrix = slice_tensor(matrices[expert], outputs).float()
            masks = {batch: (experts == expert).float() for batch, experts in row_experts.items()}
            sampled_rows = self.runner.sample_weighted_rows(masks, _count_fit_rows(self.paused.layer), inputs[0].device)
            for source, (rows, weights) in zip(inputs, sampled_rows, strict=True):
                features = source[rows].float()
                kept_features = slice_tensor(features.T, channels).T
                self.moments[index].add_rows(kept_features[None], (features @ matrix.T)[None], weights)

    def reduce_across_ranks(self) -> bool:
        for moments in self.moments.values():
            moments.reduce_across_ranks()
        return bool(self.moments)

    def update_weight(self, sparsifier: Sparsifier | None) -> None:
        layer, state = self.paused.layer, self.paused.replay.state
        matrices = recompute_value(layer.weight, state).permute(layer.order).clone()
        for expert, moments in self.moments.items():
            matrix = refit_matrix(moments, matrices[expert, None], False, False) if moments.count else None
            if matrix is not None and is_finite(matrix, layer.weight.dtype):
                matrices[expert] = matrix[0]
        get_gram = partial(torch.eye, layer.width, device=matrices.device)  # the experts share no Gram matrix
        write_matrix(layer, matrices.flatten(0, 1)[None], get_gram, state)
