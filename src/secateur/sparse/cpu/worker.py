"""One thread's partition of a matrix product."""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from numba.np.numpy_support import carray

from secateur.sparse.cpu.host import LANES
from secateur.sparse.cpu.products import call_product
from secateur.sparse.cpu.tiles import (
    ITEM_SIZE,
    compute_addresses,
    copy_strided,
    gather_tile,
    jit_without_allocation,
    plan_scatter,
    scatter_tile,
)
from secateur.sparse.cpu.vectors import as_float_ptr, as_int32_ptr, offset_ptr, upcast_bfloat16

POINTER_FIELDS = ("x", "y", "values", "columns", "offsets", "bias")
SCALAR_FIELDS = (
    "is_bfloat16", "error_code", "worker_count", "product_address", "max_vectors",
    "block_count", "block_height", "block_width", "token_count",
    "channels", "height", "width", "x_image", "x_channel", "x_row", "x_column",
    "outputs", "out_height", "out_width", "y_image", "y_channel", "y_position",
    "kernel_height", "kernel_width", "stride_height", "stride_width",
    "padding_top", "padding_left", "dilation_height", "dilation_width",
)  # fmt: skip
"""Strides count elements. `max_vectors` is the width of the widest tile, or 0 to process one token at a time."""
JOB_DTYPE = np.dtype([(field, np.int64) for field in POINTER_FIELDS + SCALAR_FIELDS])
BAD_INDICES, NO_MEMORY = 1, 2

BAND_OUTPUTS = 64
"""Outputs summed before they are written: whole cache lines of each token, and few enough to stay in L1."""
CACHE_LINE = 64


@jit_without_allocation
def _are_offsets_valid(offsets: Any, row_count: int, block_count: int) -> bool:
    is_valid = offsets[0] == 0 and offsets[row_count] == block_count
    for row in range(row_count):
        is_valid &= offsets[row] <= offsets[row + 1]
    return is_valid


@jit_without_allocation
def _are_columns_valid(columns: Any, start: int, stop: int, column_count: int) -> bool:
    largest = np.uint32(0)
    for index in range(start, stop):
        largest = max(largest, np.uint32(columns[index]))
    return bool(largest < column_count)


@jit_without_allocation
def _count_max_band_blocks(offsets: Any, row_count: int, band_rows: int) -> int:
    max_count = 0
    for row in range(0, row_count, band_rows):
        max_count = max(max_count, offsets[min(row + band_rows, row_count)] - offsets[row])
    return max_count


@jit_without_allocation
def _find_band_start(fraction: float, offsets: Any, row_count: int, band_rows: int) -> int:
    """The first row of the band nearest to where `fraction` of a tile's work is done."""
    # Writing a row costs about as much as a few of its blocks.
    target_cost, start_cost = fraction * (offsets[row_count] + 4 * row_count), 0
    for row in range(0, row_count, band_rows):
        end = min(row + band_rows, row_count)
        end_cost = offsets[end] + 4 * end
        if start_cost + end_cost >= 2 * target_cost:
            return row
        start_cost = end_cost
    return row_count


@register_jitable(error_model="numpy")
def _run_partitions(job: Any, begin: int, end: int) -> bool:
    offsets, columns, height = as_int32_ptr(job.offsets), as_int32_ptr(job.columns), job.block_height
    tap_count = job.kernel_height * job.kernel_width
    row_count, column_count = -(-job.outputs // height), -(-job.channels * tap_count // job.block_width)
    if not _are_offsets_valid(offsets, row_count, job.block_count):
        return False

    # Tokens are split into tiles of nearly equal width. A partition is a contiguous range of the tiles' bands.
    unit = LANES if job.max_vectors else 1
    unit_count, tile_units = -(-job.token_count // unit), max(job.max_vectors, 1)
    tile_count, band_rows = -(-unit_count // tile_units), -(-BAND_OUTPUTS // height)
    start, stop = unit_count * begin / job.worker_count, unit_count * end / job.worker_count

    band, max_lanes, inputs = band_rows * height, tile_units * unit, column_count * job.block_width
    memory = np.empty((inputs + band) * max_lanes + band + job.channels + job.outputs + CACHE_LINE, np.float32)
    area = height * job.block_width
    upcast_size = area * _count_max_band_blocks(offsets, row_count, band_rows) if job.is_bfloat16 else 0
    upcast_buffer = np.empty(upcast_size, np.float32)
    address = -(-np.int64(memory.ctypes.data) // CACHE_LINE) * CACHE_LINE
    panel = as_float_ptr(address)
    sums = offset_ptr(panel, inputs * max_lanes)
    bias = offset_ptr(sums, band * max_lanes)
    zeros = address + ITEM_SIZE * ((inputs + band) * max_lanes + band)
    scratch = zeros + ITEM_SIZE * job.channels
    for index in range(band + job.channels):
        bias[index] = 0
    sources, targets = np.empty(tap_count * max_lanes, np.int64), np.empty(max_lanes, np.int64)
    runs = np.empty((tap_count * max_lanes, 3), np.int64)

    first_checked_row = row_count
    for tile in range(tile_count):
        low, high = unit_count * tile // tile_count, unit_count * (tile + 1) // tile_count
        if high <= start or low >= stop:
            continue
        start_row = _find_band_start((start - low) / (high - low), offsets, row_count, band_rows)
        stop_row = _find_band_start((stop - low) / (high - low), offsets, row_count, band_rows)
        if start_row == stop_row:
            continue
        lane_count = (high - low) * unit
        compute_addresses(job, low * unit, lane_count, sources, targets)
        gather_tile(job, sources, tap_count * lane_count, panel, zeros, runs)
        for index in range(job.channels * tap_count * lane_count, inputs * lane_count):
            panel[index] = 0
        moves = runs[: plan_scatter(job, targets, lane_count, runs)]
        for row in range(start_row, stop_row, band_rows):
            count = min(band_rows, row_count - row)
            first_block, stop_block = offsets[row], offsets[row + count]
            if row < first_checked_row and not _are_columns_valid(columns, first_block, stop_block, column_count):
                return False
            first_output = row * height
            outputs = min(count * height, job.outputs - first_output)
            if job.bias:
                copy_strided(offset_ptr(as_float_ptr(job.bias), first_output), 1, bias, 1, outputs)
            values = as_float_ptr(job.values)
            if job.is_bfloat16:
                skipped, target = area * offsets[row], as_float_ptr(upcast_buffer.ctypes.data)
                upcast_bfloat16(job.values + 2 * skipped, target, area * offsets[row + count] - skipped)
                values = offset_ptr(target, -skipped)
            band_offsets = as_int32_ptr(job.offsets + ITEM_SIZE * row)
            vector_count = high - low if job.max_vectors else 0
            call_product(job.product_address, values, columns, band_offsets, count, bias, panel, vector_count, sums)
            scatter_tile(job, sums, first_output, outputs, targets, lane_count, scratch, moves)
        first_checked_row = start_row
    # Numba frees an array after its last use, and does not track raw pointers into it.
    return len(memory) + len(upcast_buffer) > 0


def run_worker(begin: int, end: int, address: Any) -> None:
    """Run partitions `begin` to `end` of the job at `address`. Each index is validated before it is dereferenced."""
    job = carray(address, 1, JOB_DTYPE)[0]
    try:
        if not _run_partitions(job, begin, end):
            job.error_code = BAD_INDICES
    except Exception:
        job.error_code = NO_MEMORY
