"""One run over several processes, on torch.distributed.

Every collective follows an all-gather of statuses, in which a rank that has failed sends its error. So no rank
blocks in a collective that will never complete.
"""

import atexit
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch import distributed as dist

from secateur.core.errors import SecateurError, describe_error
from secateur.core.models import get_device, get_state
from secateur.core.serialization import deserialize_tree, serialize_tree

_STATUS_BYTES = 2048


@dataclass
class DistributedContext:
    """The processes of a run. With `size` 1, collectives are no-ops."""

    rank: int = 0
    size: int = 1
    control_group: Any = None
    """A gloo group, for statuses, objects and CPU tensors."""
    failure: str = ""
    ddp_modules: WeakSet[nn.Module] = field(default_factory=WeakSet)

    @property
    def is_main_rank(self) -> bool:
        return self.rank == 0

    def is_assigned(self, index: int) -> bool:
        return index % self.size == self.rank

    def all_gather_status(self, value: float = 0, error: str = "") -> list[Any]:
        """Every rank's `value`. Raises SecateurError if any rank has died or sends an `error`."""
        if self.size == 1:
            return [value]
        status = json.dumps([value, error[: _STATUS_BYTES // 16]]).encode().ljust(_STATUS_BYTES)
        statuses = [torch.empty(_STATUS_BYTES, dtype=torch.uint8) for _ in range(self.size)]
        try:
            dist.all_gather(statuses, torch.frombuffer(bytearray(status), dtype=torch.uint8), self.control_group)
        except RuntimeError as cause:
            self.failure = f"Another rank has died or stopped responding ({describe_error(cause)})."
            raise SecateurError(self.failure) from cause
        values, errors = zip(*(json.loads(buffer.numpy().tobytes()) for buffer in statuses), strict=True)
        for rank, message in enumerate(errors):
            if message:
                self.failure = f"Rank {rank} failed with {message}"
                raise SecateurError(self.failure)
        return list(values)

    def all_gather_object[Item](self, item: Item) -> list[Item]:
        """Every rank's item. Tensors arrive on the CPU."""
        if self.size == 1:
            return [item]
        payload = serialize_tree(item)
        buffers = [torch.empty(length, dtype=torch.uint8) for length in self.all_gather_status(len(payload))]
        buffers[self.rank] = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
        for source, buffer in enumerate(buffers):
            dist.broadcast(buffer, source, self.control_group)
        return [deserialize_tree(buffer.numpy().tobytes()) for buffer in buffers]

    def run_on_main_rank[Item](self, compute: Callable[[], Item]) -> Item:
        """Rank 0's result of `compute`, on every rank, for values such as timings that would differ by rank."""
        with disable_collectives():
            item: Any = compute() if self.is_main_rank else None
        return self.all_gather_object(item)[0]

    def map_across_ranks[Item](
        self, compute: Callable[[Sequence[Any]], list[Item]], tasks: Sequence[Any]
    ) -> list[Item]:
        """`compute(tasks)`, with `tasks` sharded over the ranks."""
        shard = tasks[self.rank :: self.size]
        with disable_collectives():
            results = compute(shard) if len(shard) else []
        parts = self.all_gather_object(results)
        return [parts[i % self.size][i // self.size] for i in range(len(tasks))]

    def _get_group(self, device: torch.device) -> Any:
        return self.control_group if device.type == "cpu" else dist.group.WORLD

    def all_reduce_sum(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.size > 1:
            self.all_gather_status()
            for tensor in tensors:
                dist.all_reduce(tensor, group=self._get_group(tensor.device))

    def broadcast_model_state(self, model: nn.Module) -> None:
        """Overwrite the parameters and buffers of `model` with rank 0's, to remove floating-point drift."""
        if self.size == 1:
            return
        self.all_gather_status()
        for tensor in get_state(model).values():
            buffer = tensor.detach().contiguous()
            dist.broadcast(buffer.view(-1).view(torch.uint8), 0, self._get_group(tensor.device))
            tensor.data.copy_(buffer)

    def wrap_in_ddp(self, module: nn.Module) -> nn.Module:
        """`module` under DistributedDataParallel, which sums its gradients over the ranks."""
        if self.size == 1:
            return module
        device = get_device(module)

        def reduce_bucket(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
            self.all_gather_status()
            work = dist.all_reduce(bucket.buffer(), group=self._get_group(device), async_op=True)
            return work.get_future().then(lambda future: future.value()[0])

        self.all_gather_status()
        parallel = nn.parallel.DistributedDataParallel(
            module, process_group=self._get_group(device), forward_sync_buffers=False, find_unused_parameters=True
        )
        self.ddp_modules.add(parallel)
        parallel.register_comm_hook(None, reduce_bucket)
        return parallel

    def destroy_control_group(self) -> None:
        """Drop every reference to `control_group`, so that its destructor joins gloo's threads from this thread.

        A collective that starts in a backward pass holds a copy of the context variables, and so this object,
        until a gloo thread frees it. If that freed the group too, the thread would join itself and abort.
        """
        for parallel in list(self.ddp_modules):
            vars(parallel).clear()  # a traceback may keep `parallel` alive, and its reducer owns the group
        dist.destroy_process_group(self.control_group)
        self.control_group = None


_current_context: ContextVar[DistributedContext | None] = ContextVar("distributed_context", default=None)


def get_distributed_context() -> DistributedContext:
    return _current_context.get() or DistributedContext()


def disable_collectives() -> AbstractContextManager[Any]:
    """A context in which each rank acts as a single process."""
    return _current_context.set(None)


def resolve_local_device(device: str | torch.device | None) -> str | torch.device | None:
    """Map "cuda" without an index to this rank's GPU."""
    if str(device) == "cuda" and get_distributed_context().size > 1 and torch.cuda.is_available():
        return f"cuda:{int(os.environ.get('LOCAL_RANK', get_distributed_context().rank)) % torch.cuda.device_count()}"
    return device


@contextmanager
def join_process_group(enabled: bool) -> Iterator[None]:
    """Join the process group that exists, or the one that a launcher such as torchrun has described."""
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    if enabled and is_launched and not dist.is_initialized():
        # NCCL refuses two ranks on one GPU.
        has_own_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    if not enabled or not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        with disable_collectives():
            yield
        return
    context = DistributedContext(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    try:
        with _current_context.set(context):
            yield
        context.all_gather_status()
    except Exception as error:
        if context.failure and not isinstance(error, SecateurError):
            raise SecateurError(context.failure) from error  # autograd has wrapped it
        if not context.failure:
            with suppress(SecateurError):
                context.all_gather_status(error=describe_error(error))
        raise
    finally:
        context.destroy_control_group()
