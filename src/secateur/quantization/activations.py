"""Activation ranges and Gram matrices, measured by running the floating-point graph in ONNX Runtime."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, inf
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from secateur.core.errors import ModelError
from secateur.core.progress import track_progress
from secateur.core.statistics import Moments
from secateur.export.onnx_file import use_temporary_path
from secateur.export.session import open_session, run_session, save_graph
from secateur.quantization.layers import OnnxLayer, get_sole_consumer

type Feeds = Mapping[str, Tensor]


@dataclass(frozen=True)
class ActivationTuning:
    row_count: int = 4096
    """Per layer. Rounding needs only the strongest correlations, which a few rows per feature show."""
    block_width: int = 1152
    """Correlations are measured within blocks of features, so that all Gram matrices fit beside the weights."""
    range_quantile: float = 0.9
    """Of the samples' extremes. Clipping a few values of a few samples costs less than a coarser step in all."""
    min_range_fraction: float = 0.5
    """Of the largest extreme. Rare samples may be those that matter, so clipping gains one bit at most."""


_TUNING = ActivationTuning()


@dataclass(frozen=True, eq=False)
class ChannelExtremes:
    """The minimum and maximum of each channel in each sample, as (samples, channels)."""

    minima: Tensor
    maxima: Tensor
    element_count: int
    """Of the tensor, over all samples."""

    def compute_range(self, scales: Tensor | float = 1.0) -> tuple[float, float]:
        """The interval to quantise the tensor to, once it is divided by `scales`. It contains 0."""
        extremes = torch.stack([(-self.minima / scales).amax(1), (self.maxima / scales).amax(1)])
        typical = extremes.quantile(_TUNING.range_quantile, 1, interpolation="higher")
        low, high = torch.maximum(typical, _TUNING.min_range_fraction * extremes.amax(1)).clamp(min=0).tolist()
        return -low, high

    @property
    def magnitudes(self) -> Tensor:
        return torch.maximum(-self.minima, self.maxima).amax(0)


@dataclass(eq=False)
class FeatureStatistics:
    """A layer's features, zero-padded and split into blocks."""

    group_count: int
    width: int
    moments: Moments = field(default_factory=Moments)
    row_count: int = 0
    """Of the layer, over all samples, including rows that were not drawn."""

    @property
    def _block_count(self) -> int:
        return ceil(self.width / _TUNING.block_width)

    def split_blocks(self, rows: Tensor, fill: float = 0.0) -> Tensor:
        """(groups, rows, width) as (groups x blocks, rows, block width)."""
        padded = functional.pad(rows, (0, -self.width % self._block_count), value=fill)
        return padded.unflatten(2, (self._block_count, -1)).transpose(1, 2).flatten(0, 1)

    def join_blocks(self, blocks: Tensor) -> Tensor:
        return blocks.unflatten(0, (self.group_count, -1)).transpose(1, 2).flatten(2)[..., : self.width]


@dataclass(frozen=True, eq=False)
class ActivationStatistics:
    extremes: dict[str, ChannelExtremes]
    """By the name of a value."""
    features: dict[str, FeatureStatistics]
    """By the name of a layer."""


def _get_active_interval(value: Any) -> tuple[float, float]:
    """The interval outside which the only consumer of `value` is constant, so that clipping to it is exact."""
    consumer = get_sole_consumer(value)
    if consumer is not None and consumer.op_type == "HardSigmoid":
        alpha, beta = consumer.attributes.get_float("alpha", 0.2), consumer.attributes.get_float("beta", 0.5)
        return (-beta / alpha, (1 - beta) / alpha) if alpha > 0 else (-inf, inf)
    return {"Relu": 0.0, "HardSwish": -3.0}.get(consumer.op_type if consumer else "", -inf), inf


def _measure_extremes(tensor: Tensor, channel_axis: int, sample_count: int) -> Tensor:
    tensor = tensor.reshape(1, -1) if tensor.ndim < 2 else tensor
    sample_count = 1 if len(tensor) % sample_count else sample_count
    if channel_axis == 1:
        positions = tensor.reshape(*tensor.shape[:2], -1)
        extremes = [positions.amin(2), positions.amax(2)]
    else:
        extremes = [tensor, tensor]
    minima, maxima = (part.reshape(sample_count, -1, part.shape[-1]) for part in extremes)
    return torch.stack([minima.amin(1), maxima.amax(1)])


def _open_probe_session(model: Any, values: Sequence[Any]) -> Any:
    outputs = list(model.graph.outputs)
    with use_temporary_path() as path:
        model.graph.outputs.clear()
        model.graph.outputs.extend(values)
        save_graph(model, path)
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs)
        return open_session(path)


def measure_activations(
    model: Any, layers: Sequence[OnnxLayer], channel_axes: Mapping[Any, int], calibration: Sequence[Feeds]
) -> ActivationStatistics:
    """Measure the values in `channel_axes`, which must include the input of each of `layers`."""
    values = [value for value in channel_axes if not value.is_graph_input()]
    for value in values:
        value.dtype = ir.DataType.FLOAT
    session, generator = _open_probe_session(model, values), torch.Generator().manual_seed(0)
    parts, element_counts = defaultdict(list), defaultdict[Any, int](int)
    features: dict[str, FeatureStatistics] = {}
    for feeds in track_progress(calibration, "Measuring activations"):
        tensors = dict(zip(values, run_session(session, feeds), strict=True))
        tensors |= {value: feeds[value.name] for value in channel_axes if value.is_graph_input()}
        sample_count = next((len(tensor) for tensor in feeds.values() if tensor.ndim), 1)
        for value, tensor in tensors.items():
            if tensor.numel():
                parts[value].append(_measure_extremes(tensor, channel_axes[value], sample_count))
                element_counts[value] += tensor.numel()
        for layer in layers:
            patches = layer.extract_patches(tensors[layer.input])
            rows = torch.randperm(row_count := layer.count_rows(patches), generator=generator)
            selected = layer.select_features(patches, rows[: ceil(_TUNING.row_count / len(calibration))])
            statistics = features.setdefault(layer.name, FeatureStatistics(len(selected), selected.shape[2]))
            statistics.moments.add_rows(statistics.split_blocks(selected))
            statistics.row_count += row_count
    extremes = {}
    for value, value_parts in parts.items():
        if len({part.shape[2] for part in value_parts}) > 1:  # the axis is dynamic, so it holds no channels
            value_parts = [torch.stack([part[0].amin(1), part[1].amax(1)])[..., None] for part in value_parts]
        minima, maxima = torch.cat(value_parts, 1).clamp(*_get_active_interval(value))
        if not (minima.isfinite().all() and maxima.isfinite().all()):
            raise ModelError(f"The activation '{value.name}' is not finite on `data`, so it cannot be quantised.")
        extremes[value.name] = ChannelExtremes(minima, maxima, element_counts[value])
    return ActivationStatistics(extremes, features)
