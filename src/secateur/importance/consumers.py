"""The input statistics of one layer, converted to the matrices that backward elimination uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from math import prod

import numpy as np
import torch
from torch import Tensor

from secateur.core.batch import Batch
from secateur.core.distributed import get_distributed_context
from secateur.core.statistics import Moments, split_rows
from secateur.graph.layerwise import LayerBatch, LayerwiseRunner
from secateur.graph.units import IntArray, Units
from secateur.importance.elimination import Consumer, HeldOut
from secateur.importance.sensitivity import LayerSite


@dataclass(frozen=True)
class ConsumerTuning:
    rows_per_channel: int = 32
    min_rows: int = 8192
    """A covariance needs several rows per channel, and further rows cost more time than they reduce noise."""
    held_out_rows: int = 768
    """These estimate one scalar loss, so they need not grow with the channel count."""
    uniform_fraction: float = 0.2
    """Of the weight, distributed equally over all tokens. The rest is proportional to the squared gradient."""
    damping: float = 0.01
    """The variance of noise added to each channel: with few rows, correlations between channels are spurious."""
    independent_damping: float = 0.001
    """The part of that noise that is independent even between duplicate channels."""
    noise_correlation_exponent: int = 255
    """Odd, to keep the sign. Noise has a correlation of 0.08 where channels have 0.99, and 0.77 at 0.999."""
    shrinkage: float = 0.25
    """Of each channel's measured effect, which is noisy, toward the estimate for its layer."""


_TUNING = ConsumerTuning()


def _compute_row_weights(site: LayerSite, batch: Batch, row_count: int) -> Tensor:
    """Return (samples, positions) weights, with 0 for padding."""
    mask = batch.get_row_mask(row_count)
    weights = torch.ones(row_count) if mask is None else mask.float().cpu()
    energies = site.outputs.positions.get(batch)
    if energies is not None and energies.numel() == row_count:
        relative = (energies / energies.nanmean(1, keepdim=True)).nan_to_num(1, 1, 1)
        weights *= _TUNING.uniform_fraction + (1 - _TUNING.uniform_fraction) * relative.flatten()
    return weights.view(1 if row_count % len(batch) else len(batch), -1)


class LayerInputs:
    """The moments of a layer's input channels on the fitting samples, and weighted rows of the held-out samples.

    Only the channels in `chunk` are covered, so those of different chunks count as uncorrelated.
    """

    def __init__(self, runner: LayerwiseRunner, layer_batches: list[LayerBatch], site: LayerSite, chunk: slice) -> None:
        self.site, self.chunk, self.moments, device = site, chunk, Moments(), site.outputs.energy.device
        fit_weights, held_weights = {}, {}
        for batch, (paused,) in layer_batches:
            weights = _compute_row_weights(site, batch, prod(paused.input.shape) // site.channels)
            is_held_out = site.is_held_out(batch, len(weights))[:, None]
            fit_weights[batch] = weights * ~is_held_out
            held_weights[batch] = weights * is_held_out * runner.is_assigned(batch)
        row_count = max(_TUNING.rows_per_channel * site.channels, _TUNING.min_rows)
        sampled = (
            runner.sample_weighted_rows({batch: w.flatten() for batch, w in split.items()}, count, device)
            for split, count in ((fit_weights, row_count), (held_weights, _TUNING.held_out_rows))
        )
        parts = []
        for (batch, (paused,)), (rows, weights), (held_rows, counts) in zip(layer_batches, *sampled, strict=True):
            channels = paused.layer.to_channel_rows(paused.input)[:, chunk]
            self.moments.add_rows(channels[rows][None], None, weights)
            samples = held_weights[batch].any(1).nonzero()[:, 0]
            if len(samples) and batch in site.held_out_projections:
                by_sample = channels.unflatten(0, held_weights[batch].shape)
                means = _average_positions(by_sample[samples], held_weights[batch][samples])
                activations, gradients, ones = site.held_out_projections[batch]
                projections = activations[..., chunk], gradients[..., chunk], ones
                parts.append((channels[held_rows].float(), counts, means, *projections))
        if layer_batches:
            self.moments.reduce_across_ranks()
        self._held_out_parts = list(chain(*get_distributed_context().all_gather_object(parts)))

    def _create_held_out(self, mean: Tensor, std: Tensor, inverse: Tensor, weights: Tensor) -> HeldOut:
        rows, row_weights, means, activations, gradients, ones = (
            torch.cat([part.to(mean.device) for part in parts]) for parts in zip(*self._held_out_parts, strict=True)
        )
        std = std.clamp(min=1e-2 * float(std.mean()) + 1e-20)
        rows, means = (rows - mean) / std, (means - mean) / std
        mean_scale = (self.site.outputs.coherence / len(means)) ** 0.5
        rows = torch.cat([rows * (row_weights / row_weights.sum()).sqrt()[:, None], means * mean_scale])
        # `weights` already include the measured effect, so `rows` are normalized to leave its magnitude unchanged.
        powers = weights.square().sum(1)
        rows *= (powers.sum() / (powers @ rows.square().sum(0))).sqrt()
        activations, paired = (activations - ones * mean) / std, (gradients * std).flatten(0, 1)
        columns = inverse @ torch.cat([rows, activations.flatten(0, 1)]).nan_to_num_(0, 0, 0).T
        return HeldOut(torch.cat([columns, paired.nan_to_num_(0, 0, 0).T], 1), len(paired), len(gradients))

    def _whiten_inputs(self, matrix: Tensor, weighting: Tensor, centred: bool) -> tuple[Tensor, Tensor, HeldOut | None]:
        """The inverse correlation matrix of the channels, and their weights scaled by effect."""
        gram, mean = self.moments.compute_gram(centred)[0], self.moments.mean[0] * centred
        std = gram.diagonal().clamp(min=0).sqrt()
        inverse = _invert_correlation(gram, std, self.moments.count)

        # The weights give the direction of each channel's effect. Its magnitude is the measured one.
        weights = _scale_weights(
            matrix.unflatten(1, (-1, self.site.channels))[..., self.chunk].flatten(1), weighting, std
        )
        measured = self.site.compute_effects(mean, self.chunk).square().mean(0).to(weights.device)
        predicted = weights.square().sum(1) + 1e-30
        scale = torch.lerp(measured / predicted, measured.sum() / predicted.sum(), _TUNING.shrinkage)
        weights = (weights * scale.sqrt()[:, None]).nan_to_num(0, 0, 0)
        return inverse, weights, self._create_held_out(mean, std, inverse, weights) if self._held_out_parts else None

    def create_consumers(
        self, units: Units, unit_ids: IntArray, matrix: Tensor, weighting: Tensor, centred: bool
    ) -> Iterator[tuple[int, Consumer]]:
        """Yield a `Consumer` for each group that the layer reads. `unit_ids` gives the unit of each input channel."""
        if not self.moments.count:
            return
        inverse, weights, held_out = self._whiten_inputs(matrix, weighting, centred)
        self.moments, unit_ids = Moments(), unit_ids[self.chunk]  # frees the Gram matrix
        order = np.argsort(unit_ids, kind="stable")
        spans, groups = np.bincount(unit_ids)[unit_ids[order]], units.group_of[unit_ids[order]]
        for group, span in np.unique(np.stack([groups, spans]), axis=1).T:
            if group >= 0:
                channels = order[(groups == group) & (spans == span)]
                indices = torch.as_tensor(channels, device=inverse.device)
                block, subset = inverse[indices[:, None], indices], held_out and held_out.select_channels(indices)
                yield group, Consumer(block, weights[indices], unit_ids[channels][::span], span, subset)


def _average_positions(samples: Tensor, weights: Tensor) -> Tensor:
    """The mean of each sample over its positions, weighted by gradient magnitude."""
    fractions = torch.nn.functional.normalize(weights.sqrt(), p=1).to(samples.device)
    return (fractions[:, None] @ samples.float())[:, 0]


def _invert_correlation(gram: Tensor, std: Tensor, row_count: float) -> Tensor:
    scale = 1 / std.clamp(min=1e-6 * float(std.max()) + 1e-20)
    correlation = gram.mul_(scale).mul_(scale[:, None]).nan_to_num_(0).clamp_(-1, 1)
    # Duplicate channels get correlated noise: otherwise removing one would cost as much as a predictable channel.
    damping = _TUNING.damping + len(std) / row_count
    correlation.add_(correlation**_TUNING.noise_correlation_exponent, alpha=damping - _TUNING.independent_damping)
    correlation.diagonal().fill_(1 + damping)
    factor, failed = torch.linalg.cholesky_ex(correlation)
    # Constant inputs leave only rounding noise, so the channels are treated as uncorrelated.
    return torch.eye(len(factor), device=factor.device) if failed else torch.cholesky_inverse(factor)


def _scale_weights(matrix: Tensor, weighting: Tensor, scale: Tensor) -> Tensor:
    """Return (channels, at most channels) weights, scaled by output sensitivity and by input `scale`."""
    channel_count = len(scale)

    def scale_rows(rows: slice) -> Tensor:
        scaled = weighting[rows] @ matrix if weighting.ndim == 2 else weighting[rows, None] * matrix[rows]
        return scaled.reshape(-1, channel_count).T * scale[:, None]

    if matrix.numel() <= channel_count**2:
        return scale_rows(slice(None))
    gram = scale.new_zeros(channel_count, channel_count)
    for weights in map(scale_rows, split_rows(*matrix.shape)):
        gram.addmm_(weights, weights.T)
    gram.diagonal().add_(1e-5 * gram.diagonal().mean() + 1e-30)
    return torch.linalg.cholesky_ex(gram).L
