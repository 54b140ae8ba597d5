"""The properties of a layer that determine its latency."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import nn

from secateur.calibration.reader import BatchReader
from secateur.core.batch import Batch
from secateur.graph.layers import Convolution, DeformableConvolution, ExpertLayer, Layer
from secateur.graph.rules.contract import is_transposed
from secateur.graph.tape import RECURRENT

_CONVOLUTIONS: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


@dataclass(frozen=True)
class LayerShape:
    inputs: int
    outputs: int
    rows: int
    """For a convolution, the batch size."""
    extent: tuple[int, ...] = ()
    window: tuple[tuple[int, ...], ...] = ()
    """Kernel, stride, padding and dilation."""
    groups: int = 1
    channels_last: bool = False

    def __str__(self) -> str:
        """The key in a latency table, whose format fixes this order."""
        values = self.inputs, self.outputs, self.rows, self.extent, self.window, self.groups, self.channels_last
        return ",".join(str(value).replace(" ", "") for value in values)

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.inputs

    def resize_side(self, side: str, length: int) -> LayerShape:
        """Return a copy with `length` "inputs" or "outputs". In a depthwise convolution, both change."""
        if self.is_depthwise:
            return replace(self, inputs=length, outputs=length * self.outputs // self.inputs, groups=length)
        return replace(self, inputs=length) if side == "inputs" else replace(self, outputs=length)

    def build_layer(self, device: torch.device, dtype: torch.dtype) -> tuple[nn.Module, Batch]:
        """Build a synthetic layer and batch. Constant values are fast to create and do not affect the latency."""
        layer: nn.Module
        if self.extent:
            layer = _CONVOLUTIONS[len(self.extent)](self.inputs, self.outputs, *self.window, self.groups, device="meta")
        else:
            layer = nn.Linear(self.inputs, self.outputs, device="meta")
        layer = layer.to(dtype).to_empty(device=device).requires_grad_(False)
        for parameter in layer.parameters():
            parameter.fill_(0.01)
        example = torch.ones((), device=device, dtype=dtype).expand(self.rows, self.inputs, *self.extent)
        return layer, replace(BatchReader(layer).convert_batch(example), channels_last=self.channels_last)


def get_layer_shape(layer: Layer, repeats: float, rows: int | None, channels_last: bool) -> LayerShape | None:
    """For `repeats` times the traced samples, or else for `rows` tokens. None if `layer` cannot be timed alone."""
    if layer.op.family in RECURRENT or (isinstance(layer, Convolution) and is_transposed(layer.op)):
        return None
    if isinstance(layer, DeformableConvolution | ExpertLayer):
        return None
    if not isinstance(layer, Convolution):
        return LayerShape(layer.channels, layer.outputs, rows or max(1, round(layer.rows * repeats)))
    dim, axes = layer.dims[0], range(len(layer.kernel))
    window = [tuple(layer.get_argument(name, axis) for axis in axes) for name in ("stride", "padding", "dilation")]
    return LayerShape(
        layer.channels,
        layer.outputs,
        max(1, round(prod(layer.input.shape[:dim]) * repeats)),
        layer.input.shape[dim + 1 :],
        (layer.kernel, *window),
        layer.groups,
        channels_last and len(axes) == 2,
    )
