"""Tensors that live in files, and take memory only between their use and `release_pages`."""

import ctypes
import mmap
import sys
import tempfile
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from secateur.core.errors import CheckpointError

_MADV_PAGEOUT = 21
_mappings: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()
"""By address. A tensor's storage keeps its mapping alive, and the mapping keeps its unlinked file."""


def get_mapping(tensor: object) -> mmap.mmap | None:
    """The mapping that `tensor` is a view of, if `write_mapped` created it."""
    if not _mappings or not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
        return None
    is_plain = tensor.is_cpu and tensor.layout == torch.strided
    return _mappings.get(tensor.untyped_storage().data_ptr()) if is_plain else None


def is_mapped(tensor: object) -> bool:
    return get_mapping(tensor) is not None


def has_mapped_weights(model: nn.Module) -> bool:
    return any(map(is_mapped, model.parameters()))


def release_pages(mapping: mmap.mmap | None) -> None:
    """The mapping is shared, so its file keeps the contents."""
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def page_out(tensor: Tensor) -> None:
    """Let Linux reclaim the memory of a tensor that another library has mapped. Its contents do not change."""
    if sys.platform == "linux" and tensor.is_cpu:
        storage = tensor.untyped_storage()
        offset = storage.data_ptr() % mmap.PAGESIZE
        address, length = ctypes.c_void_p(storage.data_ptr() - offset), ctypes.c_size_t(storage.nbytes() + offset)
        ctypes.CDLL(None).madvise(address, length, _MADV_PAGEOUT)


def write_mapped(tensor: Tensor, directory: Path) -> Tensor:
    """A copy of `tensor`, with the same order of strides, in an unlinked file in `directory`."""
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
    dense = tensor.detach().permute(order).cpu().contiguous()
    if not dense.numel():
        return tensor.detach().cpu()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            # Written before it is mapped, since a full disk would otherwise kill the process with SIGBUS.
            file.write(dense.flatten().view(torch.uint8).numpy())
            file.flush()
            mapping = mmap.mmap(file.fileno(), dense.nbytes, trackfd=False)
    except OSError as error:
        raise CheckpointError(
            f"Cannot keep the model's weights in '{directory}': {error.strerror}. Give a `workdir` with more space."
        ) from error
    release_pages(get_mapping(tensor))
    flat = torch.frombuffer(mapping, dtype=dense.dtype)
    _mappings[flat.data_ptr()] = mapping
    return flat.view(dense.shape).permute([order.index(dim) for dim in range(tensor.ndim)])
