"""Operators that apply weights to activations, each represented as a matrix times rows of features."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod

import torch
from torch import Tensor, nn

from secateur.graph.interpreter import TapeInterpreter
from secateur.graph.rules.contract import (
    CONVOLUTIONS,
    DEFORMABLE_CONVOLUTION,
    PRODUCTS,
    is_transposed,
    parse_contraction,
)
from secateur.graph.rules.experts import GROUPED_PRODUCTS, get_expert_indices
from secateur.graph.tape import RECURRENT, Op, OpKey, Tape, Value, flatten_items

type LayerKey = tuple[OpKey, int]
MAX_WIDTH = 16384
"""More features than this are handled in chunks, since their Gram matrix would exceed a gigabyte."""


def split_features(count: int) -> list[slice]:
    size = ceil(count / ceil(count / MAX_WIDTH))
    return [slice(start, start + size) for start in range(0, count, size)]


def find_source_names(value: Value) -> set[str]:
    """Return the names of the parameters and buffers that `value` is computed from."""
    if value.producer is None:
        return {value.name} if value.name else set()
    return set().union(*map(find_source_names, value.producer.inputs))


def is_parameter_view(value: Value) -> bool:
    return value.name is not None or (
        value.producer is not None and value.producer.target.is_view and is_parameter_view(value.producer.inputs[0])
    )


def get_weight_identity(value: Value) -> Hashable:
    """Return a key that is equal for two uses of the same weight."""
    if value.producer is None:
        return value.name
    op = value.producer
    settings = [repr(item) for item in op.passed_arguments.values() if not list(flatten_items(item, Value))]
    return op.target, op.outputs.index(value), *settings, *map(get_weight_identity, op.inputs)


@dataclass(eq=False)
class Layer:
    """A row is one position of one sample: a token, or a pixel of a convolution's output."""

    op: Op
    input: Value
    dims: list[int]
    """The dimensions of the input that hold its channels."""
    weight: Value
    order: list[int]
    """The permutation of the weight that puts its output dimensions first and `dims` last."""
    bias: Value | None = None
    output_dim: int | None = None
    """The channel dimension of the operator's output, if that output is this layer's, row for row."""
    groups = 1
    taps = 1
    expert_count = 1

    @property
    def weight_reader(self) -> Op:
        return self.op

    @property
    def input_ready_index(self) -> int:
        """The tape index at which the input is available."""
        return self.op.index + (self.input.producer is self.op)

    @property
    def channels(self) -> int:
        return prod(self.input.shape[dim] for dim in self.dims)

    @property
    def width(self) -> int:
        """How many features each output is computed from."""
        return self.taps * self.channels // self.groups

    @property
    def outputs(self) -> int:
        return prod(self.weight.shape) // self.width

    @property
    def rows(self) -> int:
        return prod(self.input.shape) // self.channels

    def to_channel_rows(self, activations: Tensor) -> Tensor:
        """Reshape `activations` to (positions, channels)."""
        return activations.movedim(self.dims, list(range(-len(self.dims), 0))).reshape(-1, self.channels)

    def extract_features(self, activations: Tensor, rows: Tensor) -> Tensor:
        """Return the features of `rows`, with shape (groups, rows, width)."""
        return self.to_channel_rows(activations).index_select(0, rows)[None]

    def gather_features(self, replay: TapeInterpreter, activations: Tensor, rows: Tensor) -> Tensor:
        """Like `extract_features`, for layers that need their other operands from the paused `replay`."""
        return self.extract_features(activations, rows)

    def to_matrix(self, weight: Tensor) -> Tensor:
        """Reshape `weight` to (groups, outputs, width), with the channels of each kernel position contiguous."""
        return weight.permute(self.order).reshape(self.groups, -1, self.width)

    def to_weight(self, matrix: Tensor) -> Tensor:
        positions = torch.arange(matrix.numel(), device=matrix.device).view(self.weight.shape)
        weight = matrix.new_empty(matrix.numel())
        weight[self.to_matrix(positions).flatten()] = matrix.flatten()
        return weight.view(self.weight.shape)


class Convolution(Layer):
    def __init__(self, op: Op) -> None:
        source, weight = op.arguments["input"], op.arguments["weight"]
        self.kernel = weight.shape[2:]
        dim = len(source.shape) - len(self.kernel) - 1
        super().__init__(op, source, [dim], weight, [], op.arguments["bias"], dim)
        self.groups, self.taps = op.arguments["groups"], prod(self.kernel)
        self.extent = op.outputs[0].shape[dim + 1 :]

    @property
    def rows(self) -> int:
        return prod(self.input.shape[: self.dims[0]]) * prod(self.extent)

    def to_matrix(self, weight: Tensor) -> Tensor:
        grouped = weight.reshape(self.groups, -1, weight.shape[1], self.taps)
        order = (0, 2, 3, 1) if is_transposed(self.op) else (0, 1, 3, 2)
        return grouped.permute(order).reshape(self.groups, -1, self.width)

    def get_argument(self, name: str, axis: int) -> int:
        argument = self.op.arguments[name]
        if isinstance(argument, str):
            return 0 if argument == "valid" else self.get_argument("dilation", axis) * (self.kernel[axis] - 1) // 2
        return argument if isinstance(argument, int) else argument[axis % len(argument)]

    @cached_property
    def _windows(self) -> Tensor:
        """For each output position and kernel position, the flat input index, or -1 for padding."""
        flat_indices, in_bounds = torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1, dtype=torch.bool)
        for axis, size in enumerate(self.input.shape[self.dims[0] + 1 :]):
            stride, padding, dilation = (self.get_argument(n, axis) for n in ("stride", "padding", "dilation"))
            position, offset = torch.arange(self.extent[axis])[:, None], torch.arange(self.kernel[axis]) * dilation
            if is_transposed(self.op):
                shifted = position + padding - offset
                indices = torch.where(shifted % stride == 0, shifted // stride, -1)
            else:
                indices = position * stride - padding + offset
            flat_indices = (flat_indices[:, None, :, None] * size + indices[:, None, :]).flatten(2).flatten(0, 1)
            is_valid = (indices >= 0) & (indices < size)
            in_bounds = (in_bounds[:, None, :, None] & is_valid[:, None, :]).view(flat_indices.shape)
        return torch.where(in_bounds, flat_indices, -1)

    def extract_features(self, activations: Tensor, rows: Tensor) -> Tensor:
        area = prod(self.extent)
        windows = self._windows.to(rows.device)[rows % area]
        starts = rows // area * prod(self.input.shape[self.dims[0] + 1 :])
        patches = self.to_channel_rows(activations).index_select(0, (starts[:, None] + windows.clamp(min=0)).flatten())
        patches.index_fill_(0, (windows < 0).flatten().nonzero()[:, 0], 0)
        return self._split_groups(patches.view(len(rows), self.taps, self.channels))

    def _split_groups(self, patches: Tensor) -> Tensor:
        """Rearrange (rows, taps, channels) as (groups, rows, width)."""
        return patches.unflatten(2, (self.groups, -1)).permute(2, 0, 1, 3).flatten(2)


class DeformableConvolution(Convolution):
    def gather_features(self, replay: TapeInterpreter, activations: Tensor, rows: Tensor) -> Tensor:
        """Run the operator depthwise with one-hot kernels, which returns the values that it samples."""
        kernels = torch.eye(self.taps).to(activations).repeat(self.channels, 1).view(-1, 1, *self.kernel)
        arguments = self.op.resolve_arguments(replay.__getitem__)
        bias = kernels.new_zeros(len(kernels))
        arguments |= {"input": activations, "weight": kernels, "bias": bias, "groups": self.channels}
        patches = self.op.call(**arguments).movedim(1, -1).reshape(-1, self.channels, self.taps)
        return self._split_groups(patches[rows].mT)


class ExpertLayer(Layer):
    """Each row is multiplied by one expert's matrix. `to_matrix` concatenates the outputs of all experts."""

    def __init__(self, op: Op, source: Value, dim: int, order: list[int], weight_reader: Op) -> None:
        """`weight_reader` is a grouped product, or the `index` operator that selects matrices for `op`."""
        weight, self._routing = weight_reader.inputs[1:3] if weight_reader is op else weight_reader.inputs
        super().__init__(op, source, [dim], weight, order)
        self._weight_reader, self.expert_count = weight_reader, weight.shape[0]

    @property
    def weight_reader(self) -> Op:
        return self._weight_reader

    def get_row_experts(self, replay: TapeInterpreter) -> Tensor:
        """Return the expert index of each row."""
        routing = replay[self._routing]
        if self.weight_reader is self.op:
            return torch.bucketize(torch.arange(self.rows).to(routing), routing, right=True)
        return routing.repeat_interleave(self.rows // max(len(routing), 1))


def _find_expert_layer(op: Op) -> ExpertLayer | None:
    if op.family in GROUPED_PRODUCTS and [len(value.shape) for value in op.inputs] == [2, 3, 1]:
        return ExpertLayer(op, op.inputs[0], 1, [0, 2, 1], op)
    if op.family in ("bmm", "matmul") and all(len(value.shape) == 3 for value in op.inputs):
        left, right = op.inputs[:2]
        if left.shape[0] != right.shape[0]:
            return None
        if left.producer and get_expert_indices(left.producer):
            return ExpertLayer(op, right, 1, [0, 1, 2], left.producer)
        if right.producer and get_expert_indices(right.producer):
            return ExpertLayer(op, left, 2, [0, 2, 1], right.producer)
    return None


def _find_product_layer(op: Op) -> Layer | None:
    contraction = parse_contraction(op)
    side = int(contraction.operands[1].from_input)
    source, term = contraction.operands[side], contraction.terms[side]
    weight, weight_term = contraction.operands[1 - side], contraction.terms[1 - side]
    summed = [symbol for symbol in term if symbol in weight_term]
    outputs = [symbol for symbol in weight_term if symbol not in term]
    is_scaled = op.arguments.get("alpha", 1) != 1 or op.arguments.get("beta", 1) != 1
    output_term = contraction.output
    if is_scaled or not summed or set(summed) & set(output_term) or not set(outputs) <= set(output_term):
        return None
    if any(source.shape[term.index(symbol)] != weight.shape[weight_term.index(symbol)] for symbol in summed):
        return None
    preserves_rows = [s for s in output_term if s in term] == [s for s in term if s not in weight_term]
    output_dim = output_term.index(outputs[0]) if len(outputs) == 1 and preserves_rows else None
    dims, order = [term.index(symbol) for symbol in summed], [weight_term.index(symbol) for symbol in outputs + summed]
    return Layer(op, source, dims, weight, order, contraction.bias, output_dim)


def _find_recurrent_layers(op: Op) -> list[Layer]:
    """Return the input-to-hidden and hidden-to-hidden layers. A single layer's hidden state is its output."""
    params, dims = op.arguments["params"], [len(op.inputs[0].shape) - 1]
    if op.arguments["num_layers"] > 1 or op.arguments["bidirectional"]:
        return []
    biases = params[2:4] if op.arguments["has_biases"] else [None, None]
    return [
        Layer(op, op.inputs[0], dims, params[0], [0, 1], biases[0]),
        Layer(op, op.outputs[0], dims, params[1], [0, 1], biases[1]),
    ]


def find_layers(tape: Tape) -> dict[LayerKey, Layer]:
    """Return the layers of `tape`, in execution order."""
    layers = {}
    for key, op in tape.ops_by_key.items():
        op_layers: list[Layer] = []
        if op.family in CONVOLUTIONS:
            op_layers = [Convolution(op)]
        elif op.family == DEFORMABLE_CONVOLUTION:
            op_layers = [DeformableConvolution(op)]
        elif expert_layer := _find_expert_layer(op):
            op_layers = [expert_layer]
        elif op.family in PRODUCTS and (layer := _find_product_layer(op)):
            op_layers = [layer]
        elif op.family in RECURRENT:
            op_layers = _find_recurrent_layers(op)
        for index, layer in enumerate(op_layers):
            if layer.input.from_input and not layer.weight.from_input and find_source_names(layer.weight):
                layers[key, index] = layer
    return layers


def find_refittable_layers(tape: Tape, layers: dict[LayerKey, Layer]) -> dict[LayerKey, Layer]:
    """Return the layers whose weights only layers read, unlike an output layer that is tied to an embedding."""
    layer_reads = {(layer.weight_reader, layer.weight) for layer in layers.values()}
    shared_names = {
        name
        for op in tape.ops
        if any(value.from_input for value in op.inputs)
        for value in op.inputs
        if not value.from_input and (op, value) not in layer_reads
        for name in find_source_names(value)
    }
    # A computed weight is optimized under its whole Gram matrix, and each expert needs its own.
    return {
        key: layer
        for key, layer in layers.items()
        if (layer.width <= MAX_WIDTH or (is_parameter_view(layer.weight) and not isinstance(layer, ExpertLayer)))
        and not find_source_names(layer.weight) & shared_names
    }


def find_single_layer_modules(model: nn.Module, tape: Tape, layers: dict[LayerKey, Layer]) -> dict[str, LayerKey]:
    """Return the layer key of each leaf module whose only non-view operator is a layer."""
    ops: dict[str, list[Op]] = {}
    for op in tape.ops:
        if not op.target.is_view:
            ops.setdefault(op.module, []).append(op)
    return {
        layer.op.module: key
        for key, layer in layers.items()
        if ops[layer.op.module] == [layer.op]
        and layer.output_dim is not None
        and not any(model.get_submodule(layer.op.module).children())
    }
