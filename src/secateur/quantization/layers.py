"""The convolutions and matrix products of an ONNX graph, each as a matrix times rows of features."""

from dataclasses import dataclass
from math import prod
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

WEIGHT_LIMIT = 64
"""Without VNNI, x86 adds each two products in 16 bits, which 2 x 255 x 64 just fits."""


def read_constant(value: Any) -> Tensor | None:
    """A copy of `value`, if it is a float32 initializer."""
    if value is None or value.const_value is None or value.const_value.dtype != ir.DataType.FLOAT:
        return None
    return torch.tensor(value.const_value.numpy())


def add_constant(graph: Any, name: str, tensor: Tensor) -> Any:
    while name in graph.initializers:
        name += "_"
    value = ir.Value(name=name, const_value=ir.tensor(tensor.contiguous().numpy(), name=name))
    graph.register_initializer(value)
    return value


def write_operand(node: Any, index: int, tensor: Tensor) -> None:
    """Set a constant input of `node`, leaving any other node that shares it unchanged."""
    node.resize_inputs(max(index + 1, len(node.inputs)))
    value = node.inputs[index]
    if value is not None and len(value.uses()) == 1:
        value.const_value = ir.tensor(tensor.contiguous().numpy(), name=value.name)
    else:
        node.replace_input_with(index, add_constant(node.graph, f"{node.name}_operand_{index}", tensor))


def get_sole_consumer(value: Any) -> Any:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


@dataclass(frozen=True, eq=False)
class OnnxLayer:
    """A MatMul with a constant matrix, and the Add of its bias if that follows."""

    node: Any

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def input(self) -> Any:
        return self.node.inputs[0]

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return tuple(self.node.inputs[1].const_value.shape)

    @property
    def is_shared(self) -> bool:
        return len(self.node.inputs[1].uses()) > 1

    @property
    def channel_axis(self) -> int:
        return -1

    @property
    def taps(self) -> int:
        return 1

    @property
    def output_count(self) -> int:
        return self.weight_shape[1]

    @property
    def group_count(self) -> int:
        return 1

    @property
    def channel_count(self) -> int:
        return prod(self.weight_shape) // (self.output_count * self.taps) * self.group_count

    @property
    def bias_operand(self) -> tuple[Any, int] | None:
        consumer = get_sole_consumer(self.node.outputs[0])
        for index, value in enumerate(consumer.inputs if consumer and consumer.op_type == "Add" else ()):
            if (bias := read_constant(value)) is not None and bias.shape == self.weight_shape[1:]:
                return consumer, index
        return None

    @property
    def output(self) -> Any:
        return (self.bias_operand or [self.node])[0].outputs[0]

    def read_matrix(self) -> Tensor:
        """(groups, outputs, width), with the kernel positions of each channel contiguous."""
        return torch.tensor(self.node.inputs[1].const_value.numpy()).T[None]

    def write_matrix(self, matrix: Tensor) -> None:
        weight = self.node.inputs[1]
        weight.const_value = ir.tensor(self._to_weight(matrix).contiguous().numpy(), name=weight.name)

    def _to_weight(self, matrix: Tensor) -> Tensor:
        return matrix[0].T

    def update_bias(self, gain: Tensor | float = 1.0, shift: Tensor | float = 0.0) -> None:
        if operand := self.bias_operand:
            bias = read_constant(operand[0].inputs[operand[1]])
            assert bias is not None
            write_operand(*operand, bias * gain + shift)

    def to_features(self, channel_values: Tensor) -> Tensor:
        """Repeat one value per input channel as (groups, 1, width)."""
        return channel_values.repeat_interleave(self.taps).view(self.group_count, 1, -1)

    def extract_patches(self, activations: Tensor) -> Tensor:
        """A view of `activations` as (samples, *positions, channels, *kernel)."""
        return activations.reshape(-1, activations.shape[-1])

    def count_rows(self, patches: Tensor) -> int:
        return len(patches)

    def select_features(self, patches: Tensor, rows: Tensor) -> Tensor:
        """(groups, rows, width)"""
        return patches[rows][None]


class OnnxConvolution(OnnxLayer):
    """A Conv, which always has a bias."""

    @property
    def channel_axis(self) -> int:
        return 1

    @property
    def taps(self) -> int:
        return prod(self.weight_shape[2:])

    @property
    def output_count(self) -> int:
        return self.weight_shape[0]

    @property
    def group_count(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def bias_operand(self) -> tuple[Any, int]:
        return self.node, 2

    def read_matrix(self) -> Tensor:
        weight = torch.tensor(self.node.inputs[1].const_value.numpy())
        return weight.reshape(self.group_count, len(weight) // self.group_count, -1)

    def _to_weight(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(self.weight_shape)

    def extract_patches(self, activations: Tensor) -> Tensor:
        kernel, get_ints = self.weight_shape[2:], self.node.attributes.get_ints
        rank = len(kernel)
        pads, strides, dilations = (
            get_ints("pads", [0] * 2 * rank),
            *(get_ints(name, [1] * rank) for name in ("strides", "dilations")),
        )
        if any(pads):
            padding = [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
            activations = functional.pad(activations, padding)
        for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
            activations = activations.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        return activations.movedim(1, 1 + rank)

    def count_rows(self, patches: Tensor) -> int:
        return prod(patches.shape[: len(self.weight_shape) - 1])

    def select_features(self, patches: Tensor, rows: Tensor) -> Tensor:
        selected = patches[torch.unravel_index(rows, patches.shape[: len(self.weight_shape) - 1])]
        return selected.reshape(len(rows), self.group_count, -1).transpose(0, 1)


def find_layers(graph: Any) -> list[OnnxLayer]:
    """The layers of `graph`, in execution order. Each convolution that lacks a bias is given zeros."""
    layers: list[OnnxLayer] = []
    for node in graph:
        if node.domain or node.op_type not in ("Conv", "MatMul") or node.inputs[0].const_value is not None:
            continue
        weight = node.inputs[1].const_value
        if weight is None or weight.dtype != ir.DataType.FLOAT or not weight.size:
            continue
        if node.op_type == "MatMul" and len(weight.shape) == 2:
            layers.append(OnnxLayer(node))
        elif node.op_type == "Conv" and node.attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID"):
            if len(node.inputs) < 3 or node.inputs[2] is None:
                write_operand(node, 2, torch.zeros(weight.shape[0]))
            if node.inputs[2].const_value is not None:
                layers.append(OnnxConvolution(node))
    return layers
