"""The packed format: a matrix as rows of blocks.

`values` is (kept blocks, block outputs, block inputs), one row of blocks after another. Row `r` owns blocks
`offsets[r]` to `offsets[r + 1]`, and `columns` holds the column index of each, in units of blocks.
"""

from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from secateur.core.errors import CheckpointError

type Block = tuple[int, int]
"""(outputs, inputs)"""
type Shape = tuple[int, int]
"""(outputs, inputs)"""

MAX_BLOCK_SIZE = 1024
INDEX_DTYPE = torch.int32
HALF_DTYPES = (torch.float16, torch.bfloat16)
CPU_DTYPES = (torch.float32, *HALF_DTYPES)
DTYPES = (torch.float64, *CPU_DTYPES)
CPU_BLOCKS = [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (4, 4), (8, 4)]
GPU_BLOCKS = [(32, 32), (64, 32), (128, 16), (64, 64), (128, 32), (128, 64), (256, 64)]


@cache
def has_gpu_kernel(device: torch.device, dtype: torch.dtype, block: Block) -> bool:
    return (
        device.type == "cuda"
        and dtype in HALF_DTYPES
        and block[0] in (16, 32, 64, 128, 256)
        and block[1] in (16, 32, 64, 128)
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
    )


def list_block_shapes(device: torch.device | str, dtype: torch.dtype) -> list[Block]:
    """The block sizes worth timing on a device, smallest first. Empty if no kernel supports `dtype` there."""
    device = torch.device(device)
    if device.type == "cpu" and dtype in CPU_DTYPES:
        return list(CPU_BLOCKS)
    return [block for block in GPU_BLOCKS if has_gpu_kernel(device, dtype, block)]


def get_grid_shape(shape: Shape, block: Block) -> tuple[int, int]:
    """The number of block rows and block columns that cover a matrix of `shape`."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def count_stored_bytes(shape: Shape, block: Block, kept_blocks: int, itemsize: int) -> int:
    """The size of a packed matrix: its values, columns and offsets.

    >>> count_stored_bytes((8, 8), (4, 1), kept_blocks=4, itemsize=4)
    92
    """
    index_count = kept_blocks + get_grid_shape(shape, block)[0] + 1
    return kept_blocks * block[0] * block[1] * itemsize + index_count * INDEX_DTYPE.itemsize


def split_into_blocks(matrix: Tensor, block: Block) -> Tensor:
    """The matrix as (rows, columns, block outputs, block inputs), with ragged edges padded by zeros."""
    padded = F.pad(matrix, (0, -matrix.shape[1] % block[1], 0, -matrix.shape[0] % block[0]))
    return padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).transpose(1, 2)


def get_block_rows(columns: Tensor, offsets: Tensor) -> Tensor:
    """The row of each kept block."""
    block_indices = torch.arange(columns.shape[0], dtype=INDEX_DTYPE, device=columns.device)
    return torch.bucketize(block_indices, offsets, right=True) - 1


def pack_blocks(matrix: Tensor, block: Block, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values, columns and offsets of the blocks that `mask` keeps."""
    rows, columns = mask.nonzero(as_tuple=True)
    offsets = F.pad(mask.sum(1).cumsum(0), (1, 0))
    values = split_into_blocks(matrix, block)[rows, columns].contiguous()
    return values, columns.to(INDEX_DTYPE), offsets.to(INDEX_DTYPE)


def unpack_blocks(values: Tensor, columns: Tensor, offsets: Tensor, shape: Shape) -> Tensor:
    """The dense matrix."""
    block = values.shape[1], values.shape[2]
    zeros = values.new_zeros(*get_grid_shape(shape, block), *block)
    blocks = zeros.index_put((get_block_rows(columns, offsets), columns.long()), values)
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def check_packed(shape: Shape, block: Block, values: Tensor, columns: Tensor, offsets: Tensor) -> None:
    """Raise `CheckpointError` unless these tensors are what `pack_blocks` returns for some matrix and mask."""

    def check_invariant(holds: bool | Tensor, description: str) -> None:
        if not holds:
            raise CheckpointError(f"A packed {shape[0]} x {shape[1]} matrix is damaged: {description}.")

    row_count, column_count = get_grid_shape(shape, block)
    check_invariant(values.dtype in DTYPES, f"its values cannot be {values.dtype}")
    check_invariant(values.shape[1:] == block, f"values of shape {tuple(values.shape)} are not blocks of {block}")
    check_invariant(columns.dtype == offsets.dtype == INDEX_DTYPE, "its columns and offsets must be int32")
    check_invariant(columns.shape == values.shape[:1], f"it needs one column for each of its {len(values)} blocks")
    check_invariant(offsets.shape == (row_count + 1,), f"it needs {row_count + 1} offsets")
    columns, offsets = columns.to(values.device), offsets.to(values.device).contiguous()
    is_monotonic = offsets[0] == 0 and offsets[-1] == len(values) and (offsets[1:] >= offsets[:-1]).all()
    check_invariant(is_monotonic, f"its offsets must increase from 0 to {len(values)}")
    in_range = (columns >= 0) & (columns < column_count)
    check_invariant(in_range.all(), f"its columns must be from 0 to {column_count - 1}")
    rows = get_block_rows(columns, offsets)
    check_invariant(((rows * column_count + columns).diff() > 0).all(), "the columns of each row must increase")
    row_padding = values[rows == row_count - 1, shape[0] - (row_count - 1) * block[0] :]
    column_padding = values[columns == column_count - 1, :, shape[1] - (column_count - 1) * block[1] :]
    check_invariant(not row_padding.any() and not column_padding.any(), "its blocks must be zero outside the matrix")
