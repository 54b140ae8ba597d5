"""Quantising one ONNX graph: measure, equalise, round, and insert the integer operators."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from secateur.core.progress import track_progress
from secateur.quantization.activations import FeatureStatistics, Feeds, measure_activations
from secateur.quantization.conversion import insert_integer_operators, list_integer_nodes, list_quantizable_layers
from secateur.quantization.equalization import ScalingGroup, apply_scales, choose_scales, find_scaling_groups
from secateur.quantization.layers import WEIGHT_LIMIT, OnnxConvolution, OnnxLayer
from secateur.quantization.noise import Sensitivities, create_noise_models
from secateur.quantization.recipe import Recipe
from secateur.quantization.rounding import compute_scales, round_with_compensation


@dataclass(frozen=True)
class RecipeTuning:
    min_gain: float = 0.02
    """Of the divergence that remains. A change that removes less is not worth any time."""
    max_float_macs: float = 0.03
    """A float layer takes two to four times as long, with its conversions, so this bounds the slow-down."""


_TUNING = RecipeTuning()


def _round_weights(layer: OnnxLayer, features: FeatureStatistics, input_scales: Tensor | None) -> None:
    """Move the weights onto the grid that ONNX Runtime will derive from them, and correct the bias."""
    matrix = layer.read_matrix()
    steps = compute_scales(matrix, WEIGHT_LIMIT)
    values = matrix / steps
    # The largest weight of a row stays at the limit, since it determines the step.
    peaks = values.abs().argmax(2, keepdim=True)
    lower, upper = (
        torch.full_like(values, bound).scatter_(2, peaks, values.gather(2, peaks).round())
        for bound in (-WEIGHT_LIMIT, WEIGHT_LIMIT)
    )
    gram, mean = features.moments.compute_gram(centred=layer.bias_operand is not None), features.moments.mean[:, None]
    if input_scales is not None:
        scales = features.split_blocks(layer.to_features(input_scales), fill=1.0)
        gram, mean = gram / scales / scales.mT, mean / scales
    values, lower, upper = (features.split_blocks(part) for part in (values, lower, upper))
    rounded = features.join_blocks(round_with_compensation(values, torch.ones_like(values), lower, upper, gram)) * steps
    layer.update_bias(shift=((matrix - rounded) @ features.join_blocks(mean).mT).flatten())
    layer.write_matrix(rounded)


def _select_gains(gains: Mapping[str, tuple[float, float]], excess: float, max_cost: float) -> tuple[str, ...]:
    """The names whose (gain, cost) pairs remove the most for their cost, until `excess` is removed."""
    selected, total = [], sum(gain for gain, _ in gains.values())
    for name, (gain, cost) in sorted(gains.items(), key=lambda item: -item[1][0] / item[1][1]):
        if excess > 0 and gain > _TUNING.min_gain * total and cost <= max_cost:
            selected.append(name)
            excess, total, max_cost = excess - gain, total - gain, max_cost - cost
    return tuple(selected)


def _is_applied(group: ScalingGroup, scaled_tensors: Collection[str]) -> bool:
    return not group.multiplied_values or group.name in scaled_tensors


def _list_integer_values(graph: Any, layers: Sequence[OnnxLayer]) -> list[Any]:
    values = (value for node in list_integer_nodes(graph, layers) for value in (*node.inputs, *node.outputs))
    return [value for value in values if value is not None and value.const_value is None]


def quantize_draft(model: Any, recipe: Recipe) -> Any:
    """A graph with the operators of `recipe` and arbitrary ranges, which needs no data. `model` is modified."""
    layers = list_quantizable_layers(model.graph)
    for group in find_scaling_groups(layers):
        if group.name in recipe.scaled_tensors:
            apply_scales(group, torch.full((group.channel_count,), 2.0))
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    return insert_integer_operators(model, recipe, {value.name: (0.0, 8.0) for value in values})


@dataclass(frozen=True, eq=False)
class RoundedGraph:
    """A float graph whose weights lie on their integer grids, and the range of each activation."""

    model: Any
    ranges: dict[str, tuple[float, float]]


class CalibratedGraph:
    """An optimised float graph, which is never modified, with its activation statistics."""

    def __init__(self, model: Any, calibration: Sequence[Feeds], sensitivities: Sensitivities) -> None:
        self._model, self._layers = model, (layers := list_quantizable_layers(model.graph))
        self._groups = find_scaling_groups(layers)
        channel_axes = dict.fromkeys(_list_integer_values(model.graph, layers), 1)
        channel_axes |= {layer.input: layer.channel_axis for layer in layers}
        channel_axes |= {value: group.channel_axis for group in self._groups for value in group.values}
        self._statistics = measure_activations(model, layers, channel_axes, calibration)
        self._noise = create_noise_models(layers, self._statistics, sensitivities)
        self._choices = {group.name: choose_scales(group, self._statistics, self._noise) for group in self._groups}

    @cached_property
    def product_fraction(self) -> float:
        """Of the layers' MACs, those in matrix products."""
        macs = [(self._noise[layer.name].mac_count, isinstance(layer, OnnxConvolution)) for layer in self._layers]
        return sum(count for count, is_convolution in macs if not is_convolution) / max(
            1, sum(count for count, _ in macs)
        )

    def _predict_divergences(self, scaled_tensors: Collection[str]) -> dict[str, float]:
        applied = (group for group in self._groups if _is_applied(group, scaled_tensors))
        scales, unit = (
            {value: self._choices[group.name][0] for group in applied for value in group.values},
            torch.ones(1),
        )
        return {
            name: noise.predict_input_noise(scales.get(noise.layer.input, unit))
            + noise.predict_output_noise(scales.get(noise.layer.output, unit))
            for name, noise in self._noise.items()
        }

    def propose_recipe(self, recipe: Recipe, kept_fraction: float) -> Recipe:
        """`recipe` with the added nodes, then float layers, that should leave `kept_fraction` of its divergence."""
        extremes, total = self._statistics.extremes, sum(self._predict_divergences(()).values())
        gains = {
            group.name: (self._choices[group.name][1], sum(extremes[value.name].element_count for value in values))
            for group in self._groups
            if (values := group.multiplied_values)
        }
        scaled_tensors = _select_gains(gains, (1 - kept_fraction) * total, torch.inf)
        divergences = self._predict_divergences(scaled_tensors)
        gains = {name: (divergence, self._noise[name].mac_count) for name, divergence in divergences.items()}
        max_macs = _TUNING.max_float_macs * sum(cost for _, cost in gains.values())
        float_layers = _select_gains(gains, sum(divergences.values()) - kept_fraction * total, max_macs)
        return Recipe(mode=recipe.mode, float_layers=float_layers, scaled_tensors=scaled_tensors)

    def round_graph(self, recipe: Recipe) -> RoundedGraph:
        model, extremes = self._model.clone(), self._statistics.extremes
        layers, input_scales = list_quantizable_layers(model.graph), dict[OnnxLayer, Tensor]()
        ranges = {name: item.compute_range() for name, item in extremes.items()}
        for group in find_scaling_groups(layers):
            if _is_applied(group, recipe.scaled_tensors):
                origins = apply_scales(group, scales := self._choices[group.name][0])
                ranges |= {name: extremes[origin].compute_range(divisor) for name, (origin, divisor) in origins.items()}
                input_scales |= dict.fromkeys(group.consumers, scales)
        for layer in track_progress(layers, "Rounding weights"):
            if layer.name not in recipe.float_layers and not layer.is_shared:
                _round_weights(layer, self._statistics.features[layer.name], input_scales.get(layer))
        return RoundedGraph(model, ranges)
