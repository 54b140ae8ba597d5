"""A model's parameters, grouped by the units that they belong to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secateur.cost.counts import FloatArray
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.layers import find_source_names


@dataclass(frozen=True, eq=False)
class _Slicing:
    """One parameter, along one of its dimensions."""

    name: str
    dim: int
    shape: list[int]
    """The shape in which one value per slice broadcasts over the parameter."""


def _find_normalized_parameters(graph: DependencyGraph) -> set[str]:
    """Parameters that the model divides by their own norm, and so cannot be zero."""
    ops = [op for op in graph.trace.tape.ops if op.inputs and not any(v.from_input for v in op.inputs)]
    return {name for op in ops if "norm" in op.family for name in find_source_names(op.inputs[0])}


class _QuadraticPenalty(torch.autograd.Function):
    """Has the gradient of ½·Σ c·w², at one multiplication for each tensor."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, coefficients: Sequence[Tensor], *weights: Tensor) -> Tensor:
        ctx.coefficients, ctx.weights = coefficients, weights
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch._foreach_mul(ctx.weights, ctx.coefficients)
        torch._foreach_mul_(gradients, scale)
        return None, None, *gradients


class UnitWeights:
    """A unit's weights are its slices of every parameter: producers, norms, biases and consumers."""

    def __init__(self, graph: DependencyGraph, model: nn.Module) -> None:
        self.model, self.unit_count = model, len(graph.units.group_of)
        self._slicings: list[_Slicing] = []
        units, skipped = [np.zeros(0, dtype=np.int64)], _find_normalized_parameters(graph)
        for name, parameter in graph.model.named_parameters():
            for dim, axis in enumerate(graph.propagator.state[name]):
                if graph.units.can_cut(axis) and name not in skipped and parameter.is_floating_point():
                    shape = [len(axis) if index == dim else 1 for index in range(parameter.ndim)]
                    self._slicings.append(_Slicing(name, dim, shape))
                    units.append(graph.units.of_label[axis])
        self._units = np.concatenate(units)
        self.weights = [model.get_parameter(slicing.name) for slicing in self._slicings]

    @torch.no_grad()
    def compute_energies(self) -> FloatArray:
        """Each unit's sum of squares."""
        norms = [
            torch.linalg.vector_norm(w.unsqueeze(-1), dim=[d for d in range(w.ndim + 1) if d != slicing.dim]).float()
            for w, slicing in zip(self.weights, self._slicings, strict=True)
        ]
        squares = torch.cat(norms).square().cpu().numpy() if norms else None
        return np.bincount(self._units, squares, self.unit_count).astype(float)

    def broadcast_to_weights(self, unit_values: FloatArray) -> list[Tensor]:
        """Convert one value per unit to one broadcastable tensor for each of `weights`."""
        if not self.weights:
            return []
        flat = torch.as_tensor(unit_values[self._units], dtype=torch.float32).to(self.weights[0].device)
        parts = flat.split([slicing.shape[slicing.dim] for slicing in self._slicings])
        return [part.view(slicing.shape) for part, slicing in zip(parts, self._slicings, strict=True)]

    def compute_quadratic(self, value: Tensor, coefficients: Sequence[Tensor]) -> Tensor:
        return _QuadraticPenalty.apply(value, coefficients, *self.weights) if self.weights else value

    @torch.no_grad()
    def scale_weights(self, factors: Sequence[Tensor]) -> None:
        for weight, factor in zip(self.weights, factors, strict=True):
            weight.mul_(factor)
