"""Range equalisation: dividing activation channels by scales that the layers reading them multiply back.

All channels of a tensor share one quantisation step, so a few wide channels leave the others only a few levels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from secateur.quantization.activations import ActivationStatistics
from secateur.quantization.layers import OnnxLayer, add_constant, read_constant, write_operand
from secateur.quantization.noise import LayerNoise

_HOMOGENEOUS = {"Relu", "LeakyRelu", "Identity"}
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}


@dataclass(frozen=True)
class EqualizationTuning:
    strengths: tuple[float, ...] = 0.25, 0.5, 0.75, 1.0
    """The exponents tried. At 1 all channels get one range, and the weights take the whole imbalance."""
    min_magnitude: float = 0.25
    """Of the median channel's. A channel that the calibration data barely activates may be larger on other data."""


_TUNING = EqualizationTuning()


@dataclass(eq=False)
class ScalingGroup:
    """Values that must share their per-channel scales, and the nodes that produce and read them."""

    channel_axis: int
    values: list[Any] = field(default_factory=list)
    producers: list[OnnxLayer] = field(default_factory=list)
    norms: list[Any] = field(default_factory=list)
    """Nodes whose constant operands scale their output."""
    consumers: list[OnnxLayer] = field(default_factory=list)
    other_sources: list[Any] = field(default_factory=list)
    other_uses: list[tuple[Any, int]] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The same in the dense and the pruned graph."""
        return f"{self.consumers[0].name}.input" if self.consumers else f"{self.producers[0].name}.output"

    @property
    def channel_count(self) -> int:
        return self.consumers[0].channel_count if self.consumers else self.producers[0].output_count

    @property
    def multiplied_values(self) -> list[Any]:
        """Those whose scales no constant can absorb, so that a Mul applies them at run time."""
        return list(dict.fromkeys([*self.other_sources, *(node.inputs[index] for node, index in self.other_uses)]))


def _list_scaled_inputs(node: Any, channel_axis: int) -> list[int]:
    """The inputs which, multiplied by positive per-channel scales, multiply the output of `node` by them."""
    if node.domain or len(node.outputs) != 1 or node.outputs[0].is_graph_output():
        return []
    if node.op_type in _HOMOGENEOUS or (channel_axis == 1 and node.op_type in _POOLS):
        return [0]
    shapes = [value.shape if value is not None else None for value in (*node.inputs, *node.outputs)]
    layouts = {(len(shape), shape[channel_axis]) if shape and len(shape) > 1 else (0, None) for shape in shapes}
    has_same_channels = len(layouts) == 1 and isinstance(layouts.pop()[1], int)
    if not has_same_channels or any(value.const_value is not None for value in node.inputs):
        return []
    if node.op_type == "Add" and channel_axis == 1:
        return [0, 1]
    # The other factor is a gate, which passes through the unscaled side of a nonlinearity.
    gates = [getattr(value.producer(), "op_type", "") in ("Sigmoid", "HardSigmoid") for value in node.inputs]
    return [int(gates[0])] if node.op_type == "Mul" and sum(gates) == 1 else []


def _list_affine_operands(node: Any, channel_axis: int) -> list[int]:
    """The constant inputs of a normalisation that scale its output channels."""
    operands = {"LayerNormalization": [1, 2], "Mul": [0, 1]}.get(node.op_type, []) if channel_axis == -1 else []
    constants = {index: read_constant(node.inputs[index]) for index in operands if index < len(node.inputs)}
    indices = [index for index, constant in constants.items() if constant is not None and constant.ndim == 1]
    return indices if len(indices) == (1 if node.op_type == "Mul" else len(constants)) else []


def _collect_group(start: Any, channel_axis: int, layers: Sequence[OnnxLayer]) -> ScalingGroup:
    scalable = [layer for layer in layers if layer.channel_axis == channel_axis and not layer.is_shared]
    producers, consumers = {layer.output: layer for layer in scalable}, {layer.node: layer for layer in scalable}
    group = ScalingGroup(channel_axis, [start])
    for value in group.values:  # which grows
        node, neighbours = value.producer(), []
        if value in producers:
            group.producers.append(producers[value])
        elif node is not None and (indices := _list_scaled_inputs(node, channel_axis)):
            neighbours += [node.inputs[index] for index in indices]
        elif node is not None and _list_affine_operands(node, channel_axis):
            group.norms.append(node)
        else:
            group.other_sources.append(value)
        for node, index in value.uses():
            if node in consumers and index == 0:
                group.consumers.append(consumers[node])
            elif index in (indices := _list_scaled_inputs(node, channel_axis)):
                neighbours += [node.outputs[0], *(node.inputs[other] for other in indices)]
            elif node.op_type != "Shape":
                group.other_uses.append((node, index))
        group.values += [item for item in dict.fromkeys(neighbours) if item not in group.values]
    group.consumers.sort(key=layers.index)
    return group


def find_scaling_groups(layers: Sequence[OnnxLayer]) -> list[ScalingGroup]:
    """Disjoint groups that cover the rounded inputs and outputs of `layers`, except where a scale cannot apply."""
    groups, seen = [], set[Any]()
    for layer in layers:
        for value in [layer.input, layer.output] if layer.channel_axis == 1 else [layer.input]:
            if value not in seen:
                group = _collect_group(value, layer.channel_axis, layers)
                is_disjoint = seen.isdisjoint(group.values)
                seen.update(group.values)
                is_internal = not any(item.is_graph_output() for item in group.values)
                reads_elsewhere = any(node.graph is not layer.node.graph for node, _ in group.other_uses)
                if is_disjoint and is_internal and not reads_elsewhere and (group.consumers or group.producers):
                    groups.append(group)
    return groups


def choose_scales(
    group: ScalingGroup, statistics: ActivationStatistics, noise: Mapping[str, LayerNoise]
) -> tuple[Tensor, float]:
    """The scales with the least predicted noise, and how much noise they remove."""

    def predict_noise(scales: Tensor) -> float:
        input_noise = sum(noise[layer.name].predict_input_noise(scales) for layer in group.consumers)
        return input_noise + sum(noise[layer.name].predict_output_noise(scales) for layer in group.producers)

    rounded = [layer.input for layer in group.consumers]
    rounded += [layer.output for layer in group.producers if group.channel_axis == 1]
    if len({len(statistics.extremes[value.name].magnitudes) for value in group.values}) > 1:  # by broadcasting
        return torch.ones(group.channel_count), 0.0
    magnitudes = torch.stack([statistics.extremes[value.name].magnitudes for value in rounded])
    magnitudes = (magnitudes / magnitudes.amax(1, keepdim=True).clamp(min=1e-30)).amax(0)
    magnitudes = magnitudes.clamp(min=max(_TUNING.min_magnitude * float(magnitudes.median()), 1e-4))
    weights = torch.stack([noise[layer.name].channel_weights for layer in group.consumers] or [magnitudes**0]).amax(0)
    weights = weights.clamp(min=_TUNING.min_magnitude)
    candidates = [torch.ones_like(magnitudes), *(magnitudes**s / weights ** (1 - s) for s in _TUNING.strengths)]
    predictions = torch.tensor([predict_noise(scales) for scales in candidates]).nan_to_num(torch.inf)
    return candidates[int(predictions.argmin())], float(predictions[0] - predictions.min())


def _insert_multiplication(value: Any, factors: Tensor, group: ScalingGroup, rank: int) -> Any:
    graph = value.graph
    name = f"{value.name}_scaled_{len(graph)}"
    shape = (-1, *[1] * (rank - 2)) if group.channel_axis == 1 else (-1,)
    node = ir.node("Mul", [value, add_constant(graph, f"{name}_factors", factors.view(shape))], name=name)
    node.outputs[0].name, node.outputs[0].type, node.outputs[0].shape = f"{name}_output", value.type, value.shape
    if value.producer():
        graph.insert_after(value.producer(), node)
    else:
        graph.insert_before(graph[0], node)
    return node.outputs[0]


def apply_scales(group: ScalingGroup, scales: Tensor) -> dict[str, tuple[str, Tensor]]:
    """Divide the values of `group` by `scales`, without changing the model's outputs.

    Returns, for each value that is new or changed, the name of the original value and what that was divided by.
    """
    rank, origins = len((group.consumers or group.producers)[0].weight_shape), {}
    for layer in group.producers:
        matrix = layer.read_matrix()
        layer.write_matrix(matrix / scales.view(len(matrix), -1, 1))
        layer.update_bias(gain=1 / scales)
    for node in group.norms:
        for index in _list_affine_operands(node, group.channel_axis):
            write_operand(node, index, torch.tensor(node.inputs[index].const_value.numpy()) / scales)
    for layer in group.consumers:
        matrix = layer.read_matrix()
        layer.write_matrix(matrix * layer.to_features(scales))
    for value in group.values:
        is_source = value in group.other_sources
        if not is_source:
            origins[value.name] = value.name, scales
        # A source is scaled for the uses within the group. Any other value is unscaled for the uses outside it.
        if uses := [use for use in value.uses() if (tuple(use) in group.other_uses) != is_source]:
            product = _insert_multiplication(value, 1 / scales if is_source else scales, group, rank)
            origins[product.name] = value.name, scales if is_source else torch.ones(1)
            for node, index in uses:
                node.replace_input_with(index, product)
    return origins
