"""The copy of a streamed model that is trained: on one device, or sharded over the ranks with FSDP2."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secateur.core.distributed import get_distributed_context
from secateur.core.errors import SecateurError, describe_error
from secateur.core.mapped_tensors import has_mapped_weights
from secateur.core.models import copy_modules, get_device, get_state
from secateur.core.shards import gather_tensor, is_sharded, shard_like
from secateur.core.streaming import get_streamer
from secateur.graph.stacks import list_blocks
from secateur.recovery.optimizer import make_trainable


def _load_replica(model: nn.Module, is_trained: bool) -> nn.Module:
    """Load one block at a time, and shard it before the next. Trained weights are in at least float32."""
    replica, device, size = copy_modules(model), get_device(model), get_distributed_context().size
    if size > 1:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (size,))
    owner_counts = Counter(id(parameter) for _, parameter in replica.named_parameters(remove_duplicate=False))
    blocks = map(replica.get_submodule, list_blocks(replica))
    for module in *(block for block in blocks if all(owner_counts[id(p)] == 1 for p in block.parameters())), replica:
        for parameter in (parameter for parameter in module.parameters() if not is_sharded(parameter)):
            is_float = is_trained and parameter.is_floating_point()
            dtype = torch.promote_types(parameter.dtype, torch.float32) if is_float else parameter.dtype
            parameter.data = parameter.data.to(device, dtype, copy=True)
            parameter.requires_grad_(is_float)
        if size > 1:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return replica


@dataclass(frozen=True, eq=False)
class Replicas:
    """For a model in memory, `student` is `model` itself. Everything but the training steps uses `model`."""

    model: nn.Module
    student: nn.Module
    teacher: nn.Module

    @property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.student.parameters()))

    def _pair_tensors(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self.student is not self.model:
            yield from zip(get_state(self.model).values(), get_state(self.student).values(), strict=True)

    @torch.no_grad()
    def update_model(self) -> None:
        for target, source in self._pair_tensors():
            target.copy_(gather_tensor(source))

    @torch.no_grad()
    def update_student(self) -> None:
        for source, target in self._pair_tensors():
            target.copy_(shard_like(target, source.to(target.device, target.dtype, copy=True)))


@contextmanager
def open_replicas(model: nn.Module, teacher: nn.Module) -> Iterator[Replicas]:
    distributed = get_distributed_context()
    if not (get_streamer() and has_mapped_weights(model)):
        with make_trainable(model):
            yield Replicas(model, model, teacher)
        return
    distributed.all_gather_status()
    try:
        # One rank streams the teacher, which leaves its device to the student.
        yield Replicas(
            model, _load_replica(model, True), _load_replica(teacher, False) if distributed.size > 1 else teacher
        )
    except Exception as error:
        if distributed.size > 1 and not isinstance(error, SecateurError):
            # The others wait in FSDP's collectives, where they cannot receive a status. They fail when this rank exits.
            distributed.failure = f"Rank {distributed.rank} failed with {describe_error(error)}"
        raise
