"""The GPU kernel, in Triton. One program multiplies a tile of tokens by one row of blocks."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.testing import do_bench
from triton.tools.tensor_descriptor import TensorDescriptor

from secateur.sparse.blocks import Block


@triton.jit(do_not_specialize=["token_count", "row_count", "block_count"])  # type: ignore[untyped-decorator]
def _matmul_kernel(
    x: tl.tensor, values: tl.tensor, y: tl.tensor, columns: tl.tensor, offsets: tl.tensor, bias: tl.tensor,
    token_count: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, row_count: tl.tensor, block_count: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, USE_DESCRIPTORS: tl.constexpr,
) -> None:  # fmt: skip
    row, tile = tl.program_id(0) % row_count, tl.program_id(0) // row_count
    start = tl.maximum(tl.load(offsets + row), 0)
    stop = tl.minimum(tl.load(offsets + row + 1), block_count)
    token = (tile.to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    output = row * HEIGHT + tl.arange(0, HEIGHT)
    # Each step takes DEPTH inputs, from several blocks if they are narrow.
    block_offset, block_column = tl.arange(0, DEPTH) // WIDTH, tl.arange(0, DEPTH) % WIDTH
    lane_offset = 0 if DEPTH == WIDTH else block_offset
    value_offsets = tl.arange(0, HEIGHT)[:, None] * WIDTH + (block_offset * (HEIGHT * WIDTH) + block_column)[None, :]

    sums = tl.full((TILE, HEIGHT), 0, tl.float32)
    column = tl.load(columns + start + lane_offset, start + lane_offset < stop, 0)
    for index in range(start, stop, DEPTH // WIDTH):
        if USE_DESCRIPTORS:
            activations = x.load([tile * TILE, column * WIDTH])
            weights = values.load([index * HEIGHT, 0])
        else:
            feature, in_row = (column * WIDTH + block_column)[None, :], (index + block_offset < stop)[None, :]
            in_bounds = in_row & (feature >= 0) & (feature < inputs) & (token < token_count)
            activations = tl.load(x + token * inputs + feature, in_bounds, 0.0)
            weights = tl.load(values + tl.cast(index, tl.int64) * (HEIGHT * WIDTH) + value_offsets, in_row, 0.0)
        # Prefetch the next column index: loading it in the same iteration would take half of Triton's pipeline stages.
        next_index = index + DEPTH // WIDTH + lane_offset
        column = tl.load(columns + next_index, next_index < stop, 0)
        sums = tl.dot(activations, weights.T, sums)
    if bias is not None:
        sums += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)[None, :]
    if USE_DESCRIPTORS:
        y.store([tile * TILE, row * HEIGHT], sums.to(y.dtype))
    else:
        tl.store(y + token * outputs + output[None, :], sums, (token < token_count) & (output < outputs)[None, :])


class Tiling(NamedTuple):
    tile_size: int
    depth: int
    use_descriptors: bool
    """Whether tiles move by tensor descriptors, which Hopper and later chips have hardware for."""
    warp_count: int
    stage_count: int


def get_shared_memory_bytes(device: torch.device) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def list_tilings(block: Block, token_count: int, shared_memory_bytes: int, use_descriptors: bool) -> list[Tiling]:
    """The tilings worth timing. Two programs share a multiprocessor if they fit, to keep it busy."""
    height, width = block
    load_modes = [(max(width, 64), False)]
    if use_descriptors and width >= 32:
        load_modes.append((width, True))
    candidates, launch_shapes = [], [(64, 4), (128, 4), (128, 8), (256, 4), (256, 8)]
    for (tile_size, warp_count), (depth, uses_descriptors) in product(launch_shapes, load_modes):
        sums_per_thread = tile_size * height // (32 * warp_count)
        max_stages = (shared_memory_bytes - 2048) // (2 * depth * (tile_size + height))
        min_sums = 64 if warp_count == 8 else 0
        if max_stages and tile_size <= max(64, token_count) and min_sums <= sums_per_thread <= 128:
            stage_count = max_stages // 2 if tile_size * height <= 2**14 and max_stages >= 6 else max_stages
            stage_count = min(stage_count, 256 // depth + 1)
            candidates.append(Tiling(tile_size, depth, uses_descriptors, warp_count, stage_count))
    return candidates


def launch_kernel(
    x: Tensor, values: Tensor, y: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None, tiling: Tiling
) -> None:
    """Every tensor is contiguous, and `x` and `y` are matrices."""
    (block_count, height, width), row_count = values.shape, offsets.shape[0] - 1
    (token_count, inputs), outputs = x.shape, y.shape[1]
    if tiling.use_descriptors:
        x = TensorDescriptor.from_tensor(x, [tiling.tile_size, width])
        values = TensorDescriptor.from_tensor(values.view(-1, width), [height, width])
        y = TensorDescriptor.from_tensor(y, [tiling.tile_size, height])
    _matmul_kernel[(row_count * -(-token_count // tiling.tile_size),)](
        x, values, y, columns, offsets, bias, token_count, inputs, outputs, row_count, block_count,
        height, width, tiling.tile_size, tiling.depth, tiling.use_descriptors,
        num_warps=tiling.warp_count, num_stages=tiling.stage_count,
    )  # fmt: skip


_tiling_cache: dict[tuple[Any, ...], Tiling] = {}


def _autotune_tiling(run: Callable[[Tiling], None], key: tuple[Any, ...]) -> Tiling:
    device, block, token_count, is_aligned, *_ = key
    use_descriptors = is_aligned and torch.cuda.get_device_capability() >= (9, 0)
    candidates = list_tilings(block, token_count, get_shared_memory_bytes(device), use_descriptors)
    # Nothing can be timed while a CUDA graph is being captured, which rules out `triton.autotune`.
    if torch.cuda.is_current_stream_capturing():
        return candidates[-1]
    _tiling_cache[key] = min(candidates, key=lambda tiling: do_bench(partial(run, tiling), 1, 5, return_mode="median"))
    return _tiling_cache[key]


def run_linear(
    x: Tensor, values: Tensor, columns: Tensor, offsets: Tensor, bias: Tensor | None, outputs: int
) -> Tensor:
    y = x.new_empty(*x.shape[:-1], outputs)
    if not y.numel():
        return y
    x, values = x.reshape(-1, x.shape[-1]).contiguous(), values.contiguous()
    operands = columns.contiguous(), offsets.contiguous(), None if bias is None else bias.contiguous()
    run = partial(launch_kernel, x, values, y.view(-1, outputs), *operands)
    (token_count, inputs), (block_count, *block) = x.shape, values.shape
    is_aligned = block_count > 0 and not (x.data_ptr() | values.data_ptr() | 2 * inputs | 2 * outputs) % 16
    key = x.device, tuple(block), 1 << (token_count - 1).bit_length(), is_aligned, inputs, outputs
    with torch.cuda.device(x.device):
        run(_tiling_cache.get(key) or _autotune_tiling(run, key))
    return y
