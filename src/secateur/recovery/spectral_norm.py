"""Writing a weight that is computed as W / (uᵀ W v), where u and v are buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

from secateur.graph.interpreter import recompute_value
from secateur.graph.layers import find_source_names
from secateur.graph.tape import Value

_POWER_ITERATIONS = 15


@dataclass(frozen=True)
class SpectralNorm:
    parameter_name: str
    matrix: Value
    """The parameter, flattened to two dimensions."""
    left_name: str
    right_name: str

    def write_weight(self, weight: Tensor, state: Mapping[str, Tensor]) -> None:
        """Make the normalized weight equal `weight` in eval mode.

        u and v become its leading singular vectors, and u is scaled so that the divisor is 1. Training
        normalizes u again.
        """
        matrix = recompute_value(self.matrix, {**state, self.parameter_name: weight}).float()
        right = matrix[matrix.norm(dim=1).argmax()]
        for _ in range(_POWER_ITERATIONS):
            right = normalize(matrix.T @ normalize(matrix @ right, dim=0), dim=0)
        left = matrix @ right
        if left.any():
            state[self.parameter_name].copy_(weight)
            state[self.left_name].copy_(left / left.square().sum())
            state[self.right_name].copy_(right)


def find_spectral_norm(weight: Value) -> SpectralNorm | None:
    """Match the operators that compute `weight` against those of PyTorch's two `spectral_norm` functions."""
    division = weight.producer
    if not division or division.family != "div" or len(division.inputs) != 2:
        return None
    parameter, dot = division.inputs[0], division.inputs[1].producer
    if not parameter.name or not dot or dot.family not in ("dot", "vdot"):
        return None
    left, product = dot.inputs[0], dot.inputs[1].producer
    if not product or product.family != "mv":
        return None
    matrix, right = product.inputs[:2]
    left_names, right_names = find_source_names(left), find_source_names(right)
    if find_source_names(matrix) != {parameter.name} or len(left_names) != 1 or len(right_names) != 1:
        return None
    return SpectralNorm(parameter.name, matrix, *left_names, *right_names)
