"""The predicted effect of quantising one layer, as the divergence that it causes in the model's outputs."""

from collections.abc import Mapping, Sequence
from statistics import median

import torch
from torch import Tensor

from secateur.quantization.activations import ActivationStatistics, ChannelExtremes
from secateur.quantization.layers import WEIGHT_LIMIT, OnnxConvolution, OnnxLayer

type Sensitivities = Mapping[str, Sequence[Tensor]]
"""By module, for each of its layers: each output's squared gradient times the squared norm of its weights.

That product does not change when a BatchNorm is folded into the layer.
"""
_COMPENSATED_FRACTION = 0.3
"""Of the error of rounding to nearest, which compensation typically leaves."""


def _compute_rounding_variance(extremes: ChannelExtremes, scales: Tensor) -> float:
    low, high = extremes.compute_range(scales)
    return ((high - low) / 255) ** 2 / 12


class LayerNoise:
    """Each method takes the per-channel scales that the layer's input or output is divided by."""

    def __init__(self, layer: OnnxLayer, statistics: ActivationStatistics, sensitivity: Tensor) -> None:
        self.layer, self._extremes = layer, statistics.extremes
        features, matrix = statistics.features[layer.name], layer.read_matrix()
        energies = matrix.square().unflatten(2, (-1, layer.taps))
        self._output_gains = sensitivity.view(matrix.shape[:2]) / energies.sum((2, 3)).clamp(min=1e-30)
        self._input_gains = (self._output_gains[:, None] @ energies.sum(3)).flatten()
        self._peak_energies = energies.amax(3)
        variances = features.moments.compute_gram(centred=True).diagonal(dim1=1, dim2=2)[:, None].clamp(min=0)
        self._variances = features.join_blocks(variances).reshape(len(matrix), -1, layer.taps).sum(2)
        self.mac_count = features.row_count * matrix.numel()

    @property
    def channel_weights(self) -> Tensor:
        """The largest weight that reads each input channel, relative to the largest in its row."""
        return (self._peak_energies / self._peak_energies.amax(2, True).clamp(min=1e-30)).amax(1).sqrt().flatten()

    def predict_input_noise(self, scales: Tensor) -> float:
        """From rounding the input, and from rounding the weights, which absorb `scales`."""
        squares = scales.square().expand(len(self._input_gains))
        noise = _compute_rounding_variance(self._extremes[self.layer.input.name], scales) * (
            self._input_gains @ squares
        )
        squares = squares.view_as(self._variances)
        weight_variances = (self._peak_energies * squares[:, None]).amax(2) / (12 * WEIGHT_LIMIT**2)
        row_noise = (self._output_gains * weight_variances).sum(1) * (self._variances / squares).sum(1)
        return float(noise + _COMPENSATED_FRACTION * row_noise.sum())

    def predict_output_noise(self, scales: Tensor) -> float:
        """Only a convolution's output is rounded."""
        if not isinstance(self.layer, OnnxConvolution):
            return 0.0
        variance = _compute_rounding_variance(self._extremes[self.layer.output.name], scales)
        return variance * float((self._output_gains.flatten() * scales.square()).sum())


def create_noise_models(
    layers: Sequence[OnnxLayer], statistics: ActivationStatistics, sensitivities: Sensitivities
) -> dict[str, LayerNoise]:
    """By name. A layer that matches none of `sensitivities` is taken to be as sensitive as the median one."""
    remaining = {module: list(vectors) for module, vectors in sensitivities.items()}
    typical = median([float(vector.sum()) for vectors in remaining.values() for vector in vectors] or [1.0])
    models = {}
    for layer in layers:
        vectors, count = remaining.get(layer.name.partition("#")[0], []), layer.output_count
        index = next((index for index, vector in enumerate(vectors) if len(vector) == count), None)
        sensitivity = torch.full((count,), typical / count) if index is None else vectors.pop(index)
        models[layer.name] = LayerNoise(layer, statistics, sensitivity)
    return models
