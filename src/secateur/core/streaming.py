"""Running a model whose weights stay in files: each operator gets its own on the device, just in time."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from secateur.core.mapped_tensors import get_mapping, is_mapped, release_pages, write_mapped

_PRODUCTS = frozenset(f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul"))


@dataclass(frozen=True)
class StreamingTuning:
    resident_bytes: int = 2**26
    """Of the weights used last, which the next batch needs again. The very last one stays at any size."""
    accelerator_factor: int = 16
    """An accelerator keeps a whole block, which would otherwise be transferred again for each batch."""
    widened_bytes: int = 2**23
    """Of each part of a weight that exceeds `resident_bytes`, such as an output layer, when it is cast to float32."""


_TUNING = StreamingTuning()


class WeightStreamer(TorchDispatchMode):
    """Autograd and the tracer run above this mode, so they see only the mapped tensors.

    Products in `slow_dtypes` are computed in float32, and rounded back.
    """

    def __init__(self, device: torch.device, directory: Path, slow_dtypes: frozenset[torch.dtype]) -> None:
        super().__init__()
        self.device, self.directory, self._slow_dtypes = device, directory, slow_dtypes
        self._resident: dict[mmap.mmap, dict[tuple[torch.dtype, torch.dtype], Tensor]] = {}
        """Least recently used first, each with its copies on the device by source and target dtype."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing the compiler takes seconds

    def _mark_used(self, mapping: mmap.mmap) -> None:
        copies = self._resident.pop(mapping, {})
        limit = _TUNING.resident_bytes * (1 if self.device.type == "cpu" else _TUNING.accelerator_factor)
        while self._resident and sum(map(len, [*self._resident, mapping])) > limit:
            release_pages(oldest := next(iter(self._resident)))
            del self._resident[oldest]
        self._resident[mapping] = copies

    def release_weights(self) -> None:
        while self._resident:
            release_pages(self._resident.popitem()[0])

    def _load_operand(self, tensor: Tensor, is_widened: bool) -> Tensor:
        dtype = torch.float32 if is_widened and tensor.dtype in self._slow_dtypes else tensor.dtype
        if (mapping := get_mapping(tensor)) is None:
            return tensor.to(self.device if tensor.ndim else None, dtype)
        self._mark_used(mapping)
        if self.device.type == "cpu" and dtype == tensor.dtype:
            return tensor
        copies = self._resident[mapping]
        if (tensor.dtype, dtype) not in copies:
            copies[tensor.dtype, dtype] = torch.frombuffer(mapping, dtype=tensor.dtype).to(self.device, dtype)
            release_pages(mapping)
        return copies[tensor.dtype, dtype].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _multiply_in_parts(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """`rows @ matrix`, in float32. Each part of `matrix` is contiguous in its file."""
        dim, wide_rows = int(matrix.stride(1) > matrix.stride(0)), rows.float()
        size = max(1, _TUNING.widened_bytes * matrix.shape[dim] // matrix.nbytes)
        result = wide_rows.new_zeros(*rows.shape[:-1], matrix.shape[1])
        for index, part in enumerate(matrix.split(size, dim)):
            indices = slice(index * size, (index + 1) * size)
            if dim:
                result[..., indices] = wide_rows @ part.float()
            else:
                result += wide_rows[..., indices] @ part.float()
            release_pages(get_mapping(matrix))
        return result.to(rows.dtype)

    def _run_in_file(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Views and writes must reach their first operand itself, and not a copy on the device."""
        if (mapping := get_mapping(args[0])) is not None:
            self._mark_used(mapping)
        if func._schema.is_mutable:
            if mapping is not None:
                self._resident[mapping].clear()
            args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        result = func(*args, **kwargs)
        # Under inference mode, `to` and `reshape` arrive as views although they may copy.
        is_copy = func.is_view and isinstance(result, Tensor) and result.is_cpu and not is_mapped(result)
        return result.to(self.device) if is_copy and mapping is not None else result

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_widened = func._schema.name in _PRODUCTS and args[0].dtype in self._slow_dtypes and "out" not in kwargs
        if not is_widened and not any(map(is_mapped, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        is_write = func._schema.is_mutable and isinstance(args[0], Tensor) and args[0].is_cpu
        if func.is_view or is_write or kwargs.get("device") or func._schema.name.startswith("aten::_has"):
            return self._run_in_file(func, args, kwargs)
        is_plain_product = is_widened and len(args) == 2 and not kwargs and args[1].ndim == 2
        if is_plain_product and is_mapped(args[1]) and args[1].nbytes > _TUNING.resident_bytes:
            return self._multiply_in_parts(args[0], args[1].T if func._schema.name == "aten::linear" else args[1])
        dtype = args[0].dtype if is_widened else None
        args, kwargs = tree_map_only(Tensor, lambda tensor: self._load_operand(tensor, is_widened), (args, kwargs))
        result = func(*args, **kwargs)
        return result.to(dtype) if is_widened else result


_streamer: ContextVar[WeightStreamer | None] = ContextVar("streamer", default=None)


def get_streamer() -> WeightStreamer | None:
    return _streamer.get()


@contextmanager
def stream_weights(streamer: WeightStreamer) -> Iterator[None]:
    try:
        with _streamer.set(streamer), streamer:
            yield
    finally:
        streamer.release_weights()


def store_tensor(tensor: Tensor) -> Tensor:
    """A copy of `tensor` that takes no memory. It needs a streamer."""
    streamer = get_streamer()
    assert streamer is not None
    return write_mapped(tensor, streamer.directory)


def store_like(template: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, which replaces `template`, in a file if that is streamed."""
    return store_tensor(tensor) if get_streamer() and is_mapped(template) and not is_mapped(tensor) else tensor


def copy_tensor(tensor: Tensor) -> Tensor:
    return store_tensor(tensor) if get_streamer() and is_mapped(tensor) else tensor.detach().clone()
