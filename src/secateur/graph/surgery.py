"""Removing slices from a copy of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secateur.core.models import copy_model, get_state
from secateur.core.streaming import store_like
from secateur.graph.attributes import AttributeRef
from secateur.graph.labels import Axis, is_fixed
from secateur.graph.units import BoolArray

type KeptIndices = dict[int, list[int]]
"""For each pruned dimension, the kept indices."""


def get_kept_indices(axes: Sequence[Axis], keep_mask: BoolArray) -> KeptIndices:
    masks = {dim: keep_mask[axis] for dim, axis in enumerate(axes) if not is_fixed(axis)}
    return {dim: mask.nonzero()[0].tolist() for dim, mask in masks.items() if not mask.all()}


def slice_tensor(tensor: Tensor, kept: KeptIndices) -> Tensor:
    for dim, indices in kept.items():
        tensor = tensor.index_select(dim, torch.tensor(indices, dtype=torch.long, device=tensor.device))
    return tensor


def restore_shape(tensor: Tensor, shape: tuple[int, ...], kept: KeptIndices) -> Tensor:
    """Invert `slice_tensor`, with zeros at the removed indices."""
    for dim, indices in kept.items():
        restored = tensor.new_zeros(*tensor.shape[:dim], shape[dim], *tensor.shape[dim + 1 :])
        tensor = restored.index_copy_(dim, torch.tensor(indices, dtype=torch.long, device=tensor.device), tensor)
    return tensor


@dataclass(frozen=True)
class Cut:
    """The tensor indices and attribute values that turn a dense model into a pruned one."""

    kept: dict[str, KeptIndices]
    sizes: dict[AttributeRef, int]

    def apply_to[Model: nn.Module](self, model: Model) -> Model:
        """Return a pruned copy of `model`."""
        state = get_state(model)
        slices = {
            name: store_like(state[name], slice_tensor(state[name].detach(), kept)) for name, kept in self.kept.items()
        }
        pruned = copy_model(model, slices)
        write_sizes(pruned, self.sizes)
        return pruned


def write_sizes(model: nn.Module, sizes: Mapping[AttributeRef, int]) -> None:
    for ref, size in sizes.items():
        ref.write_value(model, size)
