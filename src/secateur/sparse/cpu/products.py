"""The inner loops, generated for one block shape: some rows of blocks times a panel of inputs."""

from typing import Any

from llvmlite import ir
from numba import types

from secateur.sparse.blocks import Block
from secateur.sparse.cpu.host import LANES, REGISTERS, compile_cfunc
from secateur.sparse.cpu.vectors import FLOAT, FLOAT_PTR, INT32, INT32_PTR, INT64, ZEROS, Emitter, define_intrinsic

PARAMETER_TYPES = (FLOAT_PTR, INT32_PTR, INT32_PTR, types.int64, FLOAT_PTR, FLOAT_PTR, types.int64, FLOAT_PTR)
"""values, columns, offsets, rows of blocks, bias, panel, vectors across the panel, sums"""
MAX_VECTORS = 4
ACCUMULATOR_COUNT = 8
"""Independent accumulators that keep two multiply-add units busy."""


def _find_largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def _get_unroll_height(block: Block) -> int:
    """How many of a block's outputs are summed at once."""
    return _find_largest_divisor(block[0], REGISTERS // 4)


def get_max_vectors(block: Block) -> int:
    """How many vectors of tokens fit in the registers, beside their sums and one weight."""
    return min(MAX_VECTORS, (REGISTERS - 1) // (_get_unroll_height(block) + 1))


def get_small_batch_limit(block: Block) -> int:
    """The largest token count at which a per-token loop is faster than vectorising across tokens."""
    area = block[0] * block[1]
    if area > 4 * LANES or area & (area - 1):
        return 0
    return max(1, min(area, LANES) // 2)


def _add_product(emit: Emitter, total: Any, first: Any, second: Any) -> None:
    name = f"fmuladd.v{first.type.count}f32"
    emit.store(emit.call_intrinsic(name, first.type, first, second, emit.load(total)), total)


def _broadcast_element(emit: Emitter, pointer: Any, index: Any) -> Any:
    return emit.shuffle_lanes(emit.insert_element(ZEROS, emit.load_at(pointer, index), INT32(0)), [0] * LANES)


def _emit_block_loop(emit: Emitter, offsets: Any, row: Any, chain_count: int, body: Any, group_size: int = 1) -> None:
    """Emit `body(index, block_count, chain)` along `row`, assigning groups of blocks to chains round-robin."""
    start, stop = (emit.sext(emit.load_at(emit.offset_ptr(offsets, row), end), INT64) for end in (0, 1))
    unrolled_stop = emit.sub(stop, emit.urem(emit.sub(stop, start), INT64(chain_count * group_size)))
    with emit.for_range(start, unrolled_stop, chain_count * group_size) as (index, _):
        for chain in range(chain_count):
            body(emit.add(index, INT64(chain * group_size)), group_size, chain)
    if chain_count * group_size > 1:
        with emit.for_range(unrolled_stop, stop) as (index, _):
            body(index, 1, 0)


def _sum_accumulators(emit: Emitter, chains: list[Any]) -> Any:
    total = emit.load(chains[0])
    for chain in chains[1:]:
        total = emit.fadd(total, emit.load(chain))
    return total


def _emit_tile_product(emit: Emitter, block: Block, vector_count: int, row: Any, operands: list[Any]) -> None:
    """Tokens lie along the lanes, and each weight is broadcast. The panel and sums are (features, tokens)."""
    values, columns, offsets, bias, panel, sums = operands
    height, width, pitch = _get_unroll_height(block), _find_largest_divisor(block[1], 4), vector_count * LANES
    cells = [(output, vector) for output in range(height) for vector in range(vector_count)]
    chain_count = min(4, -(-ACCUMULATOR_COUNT // len(cells)))

    with emit.for_range(0, block[0], height) as (block_row, _):
        first_output = emit.add(emit.mul(row, INT64(block[0])), block_row)
        accumulators = {}
        for output, vector in cells:
            initial = _broadcast_element(emit, emit.offset_ptr(bias, first_output), output)
            accumulators[output, vector] = list(map(emit.allocate_variable, [initial] + [ZEROS] * (chain_count - 1)))

        def add_block(index: Any, _: int, chain: int) -> None:
            weights = emit.offset_ptr(emit.offset_ptr(values, index, block[0] * block[1]), block_row, block[1])
            inputs = emit.offset_ptr(panel, emit.sext(emit.load_at(columns, index), INT64), block[1] * pitch)
            with emit.for_range(0, block[1], width) as (block_column, _count):
                for column in range(width):
                    line = emit.offset_ptr(emit.offset_ptr(inputs, block_column, pitch), column * pitch)
                    tokens = [emit.load_at(line, vector * LANES, LANES) for vector in range(vector_count)]
                    for output in range(height):
                        weight_ptr = emit.offset_ptr(weights, block_column)
                        weight = _broadcast_element(emit, weight_ptr, output * block[1] + column)
                        for vector in range(vector_count):
                            _add_product(emit, accumulators[output, vector][chain], weight, tokens[vector])

        _emit_block_loop(emit, offsets, row, chain_count, add_block)
        for (output, vector), parts in accumulators.items():
            total = _sum_accumulators(emit, parts)
            emit.store_at(total, emit.offset_ptr(sums, first_output, pitch), output * pitch + vector * LANES)


def _emit_token_product(emit: Emitter, block: Block, row: Any, operands: list[Any]) -> None:
    """Whole blocks lie along the lanes, and a block's inputs are repeated for each of its outputs."""
    values, columns, offsets, bias, token, sums = operands
    area = block[0] * block[1]
    group_size = min(4, max(1, LANES // area))
    chain_count = 2 if group_size > 1 or area > LANES else 4
    accumulators = {}
    for count in 1, group_size:
        zeros = ir.Constant(ir.VectorType(FLOAT, count * area), None)
        accumulators[count] = [emit.allocate_variable(zeros) for _ in range(chain_count)]

    def add_blocks(index: Any, count: int, chain: int) -> None:
        lanes = range(count * area)
        for offset in range(count):
            column = emit.sext(emit.load_at(emit.offset_ptr(columns, index), offset), INT64)
            block_inputs = emit.load_at(emit.offset_ptr(token, column, block[1]), 0, block[1])
            repeated = emit.shuffle_lanes(block_inputs, [lane % block[1] for lane in lanes])
            if offset == 0:
                inputs = repeated
            blend = [lane + len(lanes) if lane // area == offset else lane for lane in lanes]
            inputs = emit.shuffle_lanes(inputs, blend, repeated)
        weights = emit.load_at(emit.offset_ptr(values, index, area), 0, len(lanes))
        _add_product(emit, accumulators[count][chain], weights, inputs)

    _emit_block_loop(emit, offsets, row, chain_count, add_blocks, group_size)
    products = _sum_accumulators(emit, accumulators[1])
    if group_size > 1:
        grouped = _sum_accumulators(emit, accumulators[group_size])
        for start in range(0, group_size * area, area):
            products = emit.fadd(products, emit.shuffle_lanes(grouped, list(range(start, start + area))))
    total = emit.load_at(emit.offset_ptr(bias, row, block[0]), 0, block[0])
    for column in range(block[1]):
        total = emit.fadd(total, emit.shuffle_lanes(products, list(range(column, area, block[1]))))
    emit.store_at(total, emit.offset_ptr(sums, row, block[0]))


@define_intrinsic(types.void, types.int64, *PARAMETER_TYPES)
def call_product(emit: Emitter, address: Any, *arguments: Any) -> None:
    """Call a product by its address, so that the code around it is compiled once for all block shapes."""
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    emit.call(emit.inttoptr(address, function_type.as_pointer()), arguments)


@define_intrinsic(types.void, int, int, *PARAMETER_TYPES)
def _emit_product(emit: Emitter, height: int, width: int, *arguments: Any) -> None:
    values, columns, offsets, row_count, bias, panel, requested, sums = arguments
    block, operands = (height, width), [values, columns, offsets, bias, panel, sums]
    for vector_count in range(0 if get_small_batch_limit(block) else 1, get_max_vectors(block) + 1):
        is_requested = emit.icmp_signed("==", requested, INT64(vector_count))
        with emit.if_then(is_requested), emit.for_range(0, row_count) as (row, _):
            if vector_count:
                _emit_tile_product(emit, block, vector_count, row, operands)
            else:
                _emit_token_product(emit, block, row, operands)


def compile_product(block: Block) -> Any:
    """A native function of `PARAMETER_TYPES`, where `vector_count=0` means a single token."""
    height, width = block

    def run_product(
        values: Any, columns: Any, offsets: Any, row_count: int, bias: Any, panel: Any, vector_count: int, sums: Any
    ) -> None:
        _emit_product(height, width, values, columns, offsets, row_count, bias, panel, vector_count, sums)

    return compile_cfunc(run_product, types.void(*PARAMETER_TYPES), f"_{height}x{width}")
