"""Which positions of a sequence the outputs depend on. In a classifier's last layers that is one token."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from secateur.core.batch import Batch
from secateur.core.batching import take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.core.models import get_device
from secateur.graph.layers import Convolution, LayerKey
from secateur.graph.tape_cache import TapeCache
from secateur.importance.sensitivity import BackwardPass, LayerSite

type PositionWeights = Mapping[LayerKey, Tensor]
"""For each position bucket, the squared gradient at a layer's output, as a multiple of its sample's mean."""
_BUCKET_COUNT = 32


@dataclass(frozen=True)
class PositionWeightTuning:
    min_samples: int = 4
    max_samples: int = 32
    token_count: int = 2048
    """Sets the sample count between those bounds, so long sequences use fewer samples."""
    uniform_fraction: float = 0.5
    """Of the weight, distributed equally over all rows: a few rows cannot determine a matrix."""


_TUNING = PositionWeightTuning()


def _bucketize_positions(length: int) -> Tensor:
    """Bucket indices for positions 0, 1, 2 to 3, 4 to 7 and so on. The last position has a separate bucket."""
    buckets = torch.frexp(torch.arange(length).float()).exponent.long()
    buckets[-1] = _BUCKET_COUNT - 1
    return buckets


def compute_row_weights(position_weights: Tensor | None, batch: Batch, row_count: int) -> Tensor:
    if position_weights is None or row_count % len(batch):
        return torch.ones(row_count)
    uniform, buckets = _TUNING.uniform_fraction, _bucketize_positions(row_count // len(batch))
    return (uniform + (1 - uniform) * position_weights[buckets]).repeat(len(batch))


def measure_position_weights(tapes: TapeCache, batches: Sequence[Batch], seed: int) -> PositionWeights:
    first_batch = batches[0]
    layers = {
        key: layer
        for key, layer in tapes[first_batch][1].items()
        if layer.rows > len(first_batch) and layer.output_dim is not None and not isinstance(layer, Convolution)
    }
    if not layers:
        return {}
    length = max(layer.rows for layer in layers.values()) // len(first_batch)
    sample_count = max(_TUNING.min_samples, min(_TUNING.max_samples, _TUNING.token_count // length))
    backward_pass = BackwardPass(tapes, take_leading_batches(batches, sample_count), seed)
    weights: dict[LayerKey, Tensor] = {}
    for segment in backward_pass.segments:  # sites that outlived their segment would make memory grow with depth
        op_range, device = segment.get_op_range(tapes[first_batch][0]), get_device(tapes.model)
        sites = {key: LayerSite(key, layer, device) for key, layer in layers.items() if layer.op.index in op_range}
        backward_pass.measure_segment(segment, list(sites.values()))
        weights |= {key: _average_by_bucket(site.outputs.positions.values()) for key, site in sites.items()}
    return weights


def _average_by_bucket(energies: Iterable[Tensor]) -> Tensor:
    """Average (samples, positions) `energies`, with NaN for padding. An empty bucket gets the weight 1."""
    totals, counts = torch.zeros(2, _BUCKET_COUNT)
    for energy in energies:
        relative, buckets = energy / energy.nanmean(1, keepdim=True), _bucketize_positions(energy.shape[1])
        totals.index_add_(0, buckets, relative.nan_to_num(0, 0, 0).sum(0))
        counts.index_add_(0, buckets, relative.isfinite().float().sum(0))
    get_distributed_context().all_reduce_sum(totals, counts)
    return (totals + 1) / (counts + 1)
