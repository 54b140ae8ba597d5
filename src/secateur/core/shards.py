"""Tensors that FSDP has sharded over the ranks, without importing it in a run that has none."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gather_tensor(tensor: Any) -> Tensor:
    """The whole of a sharded tensor, which is a collective. Any other tensor is returned as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(template: Any, tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, which every rank has, if `template` is sharded and has the same rows."""
    if not is_sharded(template) or tensor.ndim != template.ndim:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(template.device), template.device_mesh, template.placements, src_data_rank=None)
