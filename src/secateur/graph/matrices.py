"""Single-layer modules as matrices, with columns in the memory order of their weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secateur.graph.layers import (
    MAX_WIDTH,
    DeformableConvolution,
    Layer,
    LayerKey,
    find_refittable_layers,
    find_single_layer_modules,
)
from secateur.graph.tape import Tape


@dataclass(frozen=True, eq=False)
class Matrix:
    """Its columns are channel-major, whereas the layer's features are ordered by kernel position first."""

    module: str
    key: LayerKey
    layer: Layer
    tape: Tape

    @property
    def shape(self) -> tuple[int, int]:
        return self.layer.outputs, self.layer.width

    def _transpose_columns(self, tensor: Tensor, outer_size: int) -> Tensor:
        return tensor.unflatten(-1, (outer_size, -1)).mT.flatten(-2)

    def from_features(self, tensor: Tensor) -> Tensor:
        return self._transpose_columns(tensor, self.layer.taps)

    def to_features(self, tensor: Tensor) -> Tensor:
        return self._transpose_columns(tensor, self.layer.channels)

    def reorder_gram(self, gram: Tensor) -> Tensor:
        """Permute `gram` from feature order to column order."""
        return self.from_features(self.from_features(gram).T) if self.layer.taps > 1 else gram

    def to_rows(self, weight: Tensor) -> Tensor:
        return self.from_features(self.layer.to_matrix(weight.detach())[0]).to(torch.float32)


def find_matrices(model: nn.Module, tape: Tape, layers: dict[LayerKey, Layer]) -> Iterator[Matrix]:
    """Yield the matrices of the modules that run once, with a weight that no other operator reads."""
    owner_counts = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    refittable, parameters = find_refittable_layers(tape, layers), dict(model.named_parameters())
    for module, key in find_single_layer_modules(model, tape, layers).items():
        layer, name = layers[key], f"{module}.weight"
        owns_weight = layer.weight.name == name and name in parameters and owner_counts[id(parameters[name])] == 1
        is_supported = layer.groups == 1 and layer.width <= MAX_WIDTH and not isinstance(layer, DeformableConvolution)
        if owns_weight and key in refittable and is_supported and len(tape.readers[layer.weight]) == 1:
            yield Matrix(module, key, layer, tape)
