"""Turning a dense model into the one that a manifest describes."""

from collections.abc import Mapping

from torch import Tensor, nn

from secateur.checkpoint.manifest import Manifest
from secateur.checkpoint.transforms.blocks import SparsifyBlocks
from secateur.checkpoint.transforms.channels import SliceChannels
from secateur.checkpoint.transforms.depth import DropModules
from secateur.checkpoint.transforms.layers import RemoveLayers
from secateur.checkpoint.transforms.protocol import Transform
from secateur.core.errors import CheckpointError
from secateur.core.models import copy_model, get_state

TRANSFORMS: tuple[Transform, ...] = RemoveLayers(), SliceChannels(), DropModules(), SparsifyBlocks()
"""In the order in which they are replayed."""


def build_meta_model(manifest: Manifest, dense: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """The pruned model's modules and shapes, with its ordinary tensors on the meta device."""
    model = copy_model(dense, {name: tensor.to("meta") for name, tensor in get_state(dense).items()})
    for transform in TRANSFORMS:
        model = transform.replay_change(model, manifest, weights)
    return model


def assemble_model(manifest: Manifest, dense: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    model = build_meta_model(manifest, dense, weights)
    state = get_state(model)
    if unmatched := state.keys() ^ weights.keys():
        name = min(unmatched)
        raise CheckpointError(f"only {'the model' if name in state else 'the checkpoint'} has '{name}'")
    for name, tensor in state.items():
        stored = weights[name]
        if stored.shape != tensor.shape or stored.is_floating_point() != tensor.is_floating_point():
            raise CheckpointError(
                f"'{name}' is stored as {stored.dtype} {tuple(stored.shape)}, "
                f"and should be {tensor.dtype} {tuple(tensor.shape)}"
            )
    return copy_model(model, weights)
