"""Copying a tile of tokens into the layout that the products read, and their sums back out.

Every layer is treated as a convolution, of which a token is one output position. A linear layer is a 1 x 1
convolution over an image one pixel high. Windows are gathered here, so no unfolded input is ever stored.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from secateur.sparse.cpu.host import LANES
from secateur.sparse.cpu.vectors import (
    as_float_ptr,
    as_int64_ptr,
    gather_transposed,
    load_masked,
    offset_ptr,
    prefetch_line,
    scatter_transposed,
    store_masked,
)

ITEM_SIZE = 4
NULL = 0
"""The address of padding, and of a lane beyond the last token."""
PREFETCH_LINES = 32
"""About how many cache lines are prefetched. The processor does not prefetch from one plane to the next."""

jit_without_allocation = register_jitable(error_model="numpy", _nrt=False)


@jit_without_allocation
def copy_strided(source: Any, source_step: int, target: Any, target_step: int, count: int) -> None:
    if source_step == 1 and target_step == 1:  # A separate loop, so that LLVM vectorises it.
        for index in range(count):
            target[index] = source[index]
    else:
        for index in range(count):
            target[index * target_step] = source[index * source_step]


@jit_without_allocation
def compute_addresses(job: Any, first_token: int, lane_count: int, sources: Any, targets: Any) -> None:
    """The addresses of channel 0: what each tap of each token reads, and where each token is written."""
    area = job.out_height * job.out_width
    image, position = first_token // area, first_token % area
    row, column = position // job.out_width, position % job.out_width
    for lane in range(lane_count):
        has_token = first_token + lane < job.token_count
        target = image * job.y_image + (row * job.out_width + column) * job.y_position
        targets[lane] = job.y + ITEM_SIZE * target if has_token else NULL
        for kernel_row in range(job.kernel_height):
            top = row * job.stride_height + kernel_row * job.dilation_height - job.padding_top
            for kernel_column in range(job.kernel_width):
                left = column * job.stride_width + kernel_column * job.dilation_width - job.padding_left
                in_bounds = has_token and 0 <= top < job.height and 0 <= left < job.width
                source = job.x + ITEM_SIZE * (image * job.x_image + top * job.x_row + left * job.x_column)
                tap = kernel_row * job.kernel_width + kernel_column
                sources[tap * lane_count + lane] = source if in_bounds else NULL
        column += 1
        if column == job.out_width:
            row, column = row + 1, 0
            if row == job.out_height:
                image, row = image + 1, 0


@jit_without_allocation
def _find_runs(addresses: Any, count: int, stride: int, default_address: int, runs: Any) -> int:
    """Cover each vector of addresses with masked moves: (lane 0's address, mask, the vector's start)."""
    run_count = 0
    for start in range(0, count, LANES):
        # An empty move still points to mapped memory: suppressing a fault is slow.
        runs[run_count, 0], runs[run_count, 1], runs[run_count, 2] = default_address, 0, start
        for lane in range(LANES):
            if addresses[start + lane] != NULL:
                origin = addresses[start + lane] - ITEM_SIZE * stride * lane
                if runs[run_count, 1] and runs[run_count, 0] != origin:
                    run_count += 1
                    runs[run_count, 1], runs[run_count, 2] = 0, start
                runs[run_count, 0] = origin
                runs[run_count, 1] |= 1 << stride * lane
        run_count += 1
    return run_count


@jit_without_allocation
def _get_address_vector(addresses: Any, start: int, default_address: int) -> Any:
    for lane in range(start, start + LANES):
        if addresses[lane] == NULL:
            addresses[lane] = default_address
    return as_int64_ptr(np.int64(addresses.ctypes.data) + 8 * start)


@jit_without_allocation
def gather_tile(job: Any, sources: Any, count: int, panel: Any, zeros: int, runs: Any) -> None:
    """Fill the panel as (channels, count): the values at `count` addresses, for each channel."""
    channels, step = job.channels, job.x_channel
    if count % LANES == 0 and step == 1 and channels >= LANES:
        for start in range(0, count, LANES):
            addresses = _get_address_vector(sources, start, zeros)
            for channel in range(0, channels, LANES):
                channel = min(channel, channels - LANES)
                gather_transposed(addresses, channel, offset_ptr(panel, channel * count + start), count)
    elif count % LANES == 0:
        lane_stride = 2 if job.stride_width * job.x_column == 2 else 1
        run_count = _find_runs(sources, count, lane_stride, job.x, runs)
        prefetch_offset = (2 + PREFETCH_LINES // run_count) * step
        for channel in range(channels):
            previous = -1
            for run in range(run_count):
                origin, bits, start = runs[run, 0], runs[run, 1], runs[run, 2]
                source = offset_ptr(as_float_ptr(origin), channel * step)
                target = offset_ptr(panel, channel * count + start)
                prefetch_line(offset_ptr(source, prefetch_offset + LANES - 1))
                if lane_stride == 2:
                    load_masked(2, source, bits, target, start == previous)
                else:
                    load_masked(1, source, bits, target, start == previous)
                previous = start
    else:
        for start in range(count):
            source, stride = as_float_ptr(sources[start] or zeros), step if sources[start] else 1
            copy_strided(source, stride, offset_ptr(panel, start), count, channels)


@jit_without_allocation
def plan_scatter(job: Any, targets: Any, lane_count: int, runs: Any) -> int:
    """How many masked moves write a channel of a tile, if channels are planes. Otherwise 0."""
    return _find_runs(targets, lane_count, 1, job.y, runs) if job.y_channel != 1 and lane_count > 1 else 0


@jit_without_allocation
def scatter_tile(
    job: Any, sums: Any, first_output: int, outputs: int, targets: Any, lane_count: int, scratch: int, runs: Any
) -> None:
    """Write sums of shape (outputs, lane_count) to the output's channels from `first_output` on."""
    step = job.y_channel
    if len(runs):
        prefetch_offset = (2 + PREFETCH_LINES // len(runs)) * step
        for output in range(outputs):
            for run in range(len(runs)):
                target = offset_ptr(as_float_ptr(runs[run, 0]), (first_output + output) * step)
                prefetch_line(offset_ptr(target, prefetch_offset + LANES - 1))
                store_masked(offset_ptr(sums, output * lane_count + runs[run, 2]), runs[run, 1], target)
    elif lane_count > 1 and outputs >= LANES:
        for start in range(0, lane_count, LANES):
            addresses = _get_address_vector(targets, start, scratch)
            for output in range(0, outputs, LANES):
                output = min(output, outputs - LANES)
                source = offset_ptr(sums, output * lane_count + start)
                scatter_transposed(source, lane_count, addresses, first_output + output)
    else:
        for lane in range(lane_count):
            if targets[lane] != NULL:
                target = offset_ptr(as_float_ptr(targets[lane]), first_output * step)
                copy_strided(offset_ptr(sums, lane), lane_count, target, step, outputs)
