"""Running the kernels on PyTorch's own threads.

Numba's pool would compete with PyTorch's for the cores between operators, and is unsafe after a fork.
"""

import ctypes
import struct
import sys
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import torch
from numba import types
from torch import Tensor

from secateur.core.errors import SecateurError
from secateur.sparse.blocks import Block
from secateur.sparse.cpu.host import LANES, compile_cfunc
from secateur.sparse.cpu.products import compile_product, get_max_vectors, get_small_batch_limit
from secateur.sparse.cpu.worker import BAD_INDICES, POINTER_FIELDS, SCALAR_FIELDS, run_worker

PANEL_FLOATS = 2**17
"""A tile is narrowed until its inputs take about this much, to stay in the L2 cache."""
MIN_STEPS_PER_THREAD = 4096
"""A thread is woken only for this many vector multiply-adds."""

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
# Part of PyTorch's stable C interface. ctypes releases the GIL during the call.
_parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
_WORKER = compile_cfunc(run_worker, types.void(types.int64, types.int64, types.voidptr))
_WORKER_ADDRESS = _WORKER.address
_Job = ctypes.c_int64 * len(POINTER_FIELDS + SCALAR_FIELDS)
_write_job_header = struct.Struct(f"{len(POINTER_FIELDS) + 1}q").pack_into
_ERROR_INDEX, _WORKER_COUNT_INDEX = map((POINTER_FIELDS + SCALAR_FIELDS).index, ("error_code", "worker_count"))
_product_cache: dict[Block, Any] = {}

type Sizes = tuple[int, ...]


def _build_job(
    blocks: Sizes, thread_count: int, x: Sizes, strides: Sizes, y: Sizes, channels_last: bool, window: Sizes
) -> bytes:
    """A job without its header of pointers. `x` and `y` are image shapes, and `channels_last` is the format of `y`."""
    block_count, height, width = blocks
    block, (images, outputs, out_height, out_width) = (height, width), y
    token_count = images * out_height * out_width
    if token_count <= get_small_batch_limit(block):
        max_vectors, steps = 0, block_count * token_count
    else:
        panel_vectors = PANEL_FLOATS // max(1, x[1] * window[0] * window[1] * LANES)
        max_vectors = min(get_max_vectors(block), max(2, panel_vectors))
        steps = block_count * height * width * -(-token_count // LANES)
    product = _product_cache.get(block) or _product_cache.setdefault(block, compile_product(block))
    schedule = 0, 0, min(thread_count, 1 + steps // MIN_STEPS_PER_THREAD), product.address, max_vectors
    layout = outputs * out_height * out_width, *((1, outputs) if channels_last else (out_height * out_width, 1))
    scalars = *schedule, *blocks, token_count, *x[1:], *strides, *y[1:], *layout, *window
    return bytes(_Job(*[0] * len(POINTER_FIELDS), *scalars))


# A cache look-up is faster than building a job, which matters in products of a few microseconds.
_get_conv_job = lru_cache(1024)(_build_job)


@lru_cache(1024)
def _get_linear_job(blocks: Sizes, thread_count: int, token_count: int, inputs: int, outputs: int) -> bytes:
    x, y = (1, inputs, 1, token_count), (1, outputs, 1, token_count)
    return _build_job(blocks, thread_count, x, (0, 1, 0, inputs), y, True, (1, 1, 1, 1, 0, 0, 1, 1))


def _run_job(
    template: bytes, x: Tensor, y: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None
) -> None:
    """`values` is float32 or bfloat16, and `x`, `y` and `bias` are float32."""
    values, columns, offsets = values.contiguous(), columns.contiguous(), offsets.contiguous()
    bias = None if bias is None else bias.contiguous()
    job = _Job.from_buffer_copy(template)
    _write_job_header(
        job, 0, x.data_ptr(), y.data_ptr(), values.data_ptr(), columns.data_ptr(), offsets.data_ptr(),
        0 if bias is None else bias.data_ptr(), values.dtype is torch.bfloat16,
    )  # fmt: skip
    if _parallel_for(0, job[_WORKER_COUNT_INDEX], 1, _WORKER_ADDRESS, job) or job[_ERROR_INDEX]:
        if job[_ERROR_INDEX] == BAD_INDICES:
            raise SecateurError("A block-sparse layer's columns or offsets point outside its matrix.")
        raise MemoryError("A block-sparse kernel could not allocate its working memory.")


def run_linear(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None, outputs: int
) -> Tensor:
    *leading, inputs = x.shape
    y = x.new_empty(*leading, outputs)
    if token_count := prod(leading):
        job = _get_linear_job(values.shape, torch.get_num_threads(), token_count, inputs, outputs)
        _run_job(job, x.contiguous(), y, values, columns, offsets, bias)
    return y


def run_conv2d(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None, y: Tensor, window: list[int]
) -> None:
    """Fill `y`, which is contiguous in either memory format."""
    if y.numel():
        layouts = x.shape, x.stride(), y.shape, not y.is_contiguous()
        job = _get_conv_job(values.shape, torch.get_num_threads(), *layouts, tuple(window))
        _run_job(job, x, y, values, columns, offsets, bias)
