"""Vector loads, stores and shuffles, as Numba intrinsics. The LLVM IR is independent of the instruction set."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from secateur.sparse.cpu.host import LANES

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)
ZEROS = ir.Constant(VECTOR, None)


class Emitter:
    """An IR builder that also takes Python integers, and treats pointers as addresses of elements."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def offset_ptr(self, pointer: Any, index: Any, scale: int = 1) -> Any:
        offset = INT64(index * scale) if isinstance(index, int) else self.builder.mul(index, INT64(scale))
        return self.builder.gep(pointer, [offset])

    def load_at(self, pointer: Any, index: Any = 0, lanes: int | None = None) -> Any:
        """One element, or a vector of them."""
        pointer = self.offset_ptr(pointer, index)
        if lanes is None:
            return self.builder.load(pointer)
        return self.builder.load(self.bitcast(pointer, ir.VectorType(FLOAT, lanes).as_pointer()), align=4)

    def store_at(self, value: Any, pointer: Any, index: Any = 0) -> None:
        self.builder.store(value, self.bitcast(self.offset_ptr(pointer, index), value.type.as_pointer()), align=4)

    def shuffle_lanes(self, first: Any, lanes: list[int], second: Any = None) -> Any:
        permutation = ir.Constant(ir.VectorType(INT32, len(lanes)), lanes)
        return self.shuffle_vector(first, first if second is None else second, permutation)

    def call_intrinsic(self, name: str, return_type: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, function_type, f"llvm.{name}"), arguments)

    def for_range(self, start: Any, stop: Any, step: int = 1) -> Any:
        start, stop = (INT64(end) if isinstance(end, int) else end for end in (start, stop))
        return cgutils.for_range_slice(self.builder, start, stop, INT64(step))

    def allocate_variable(self, initial: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, initial)

    def build_mask(self, bits: Any, lanes: int = LANES) -> Any:
        return self.bitcast(self.trunc(bits, ir.IntType(lanes)), ir.VectorType(ir.IntType(1), lanes))


FLOAT_PTR, INT64_PTR, INT32_PTR = map(types.CPointer, (types.float32, types.int64, types.int32))


def define_intrinsic(return_type: Any, *parameter_types: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `function(emitter, *arguments)`, which emits IR, into a function that Numba code can call.

    A parameter of type `int` is a constant, and arrives as a Python integer.
    """

    def decorator(function: Callable[..., Any]) -> Any:
        def generate_ir(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            operands = zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], parameter_types, strict=True)
            arguments = [
                actual.literal_value if expected is int else context.cast(builder, value, actual, expected)
                for value, actual, expected in operands
            ]
            value = function(Emitter(builder), *arguments)
            return context.get_dummy_value() if value is None else value

        @intrinsic(prefer_literal=True)
        def resolve_types(context: Any, *operands: Any) -> Any:
            return return_type(types.StarArgTuple(operands)), generate_ir

        return resolve_types

    return decorator


@define_intrinsic(FLOAT_PTR, types.int64)
def as_float_ptr(emit: Emitter, address: Any) -> Any:
    return emit.inttoptr(address, FLOAT.as_pointer())


@define_intrinsic(INT32_PTR, types.int64)
def as_int32_ptr(emit: Emitter, address: Any) -> Any:
    return emit.inttoptr(address, INT32.as_pointer())


@define_intrinsic(INT64_PTR, types.int64)
def as_int64_ptr(emit: Emitter, address: Any) -> Any:
    return emit.inttoptr(address, INT64.as_pointer())


@define_intrinsic(FLOAT_PTR, FLOAT_PTR, types.int64)
def offset_ptr(emit: Emitter, pointer: Any, count: Any) -> Any:
    return emit.offset_ptr(pointer, count)


@define_intrinsic(types.void, types.int64, FLOAT_PTR, types.int64)
def upcast_bfloat16(emit: Emitter, address: Any, target: Any, count: Any) -> None:
    """Copy bfloat16 numbers, which are the upper halves of floats."""
    source = emit.inttoptr(address, ir.IntType(16).as_pointer())
    with emit.for_range(0, count) as (index, _):
        bits = emit.shl(emit.zext(emit.load_at(source, index), INT32), INT32(16))
        emit.store_at(emit.bitcast(bits, FLOAT), target, index)


def _transpose_vectors(emit: Emitter, rows: list[Any]) -> list[Any]:
    """Swap submatrices of doubling size across the diagonal: each step is one shuffle of two rows."""
    size = 1
    while size < LANES:
        upper = [lane + LANES - size if lane & size else lane for lane in range(LANES)]
        lower = [lane + LANES if lane & size else lane + size for lane in range(LANES)]
        rows = [emit.shuffle_lanes(rows[i & ~size], lower if i & size else upper, rows[i | size]) for i in range(LANES)]
        size *= 2
    return rows


def _load_token_ptr(emit: Emitter, addresses: Any, lane: int) -> Any:
    return emit.inttoptr(emit.load_at(addresses, lane), FLOAT.as_pointer())


@define_intrinsic(types.void, INT64_PTR, types.int64, FLOAT_PTR, types.int64)
def gather_transposed(emit: Emitter, addresses: Any, channel: Any, target: Any, pitch: Any) -> None:
    """Read `LANES` adjacent channels of each token, and write one vector of tokens per channel."""
    rows = [emit.load_at(_load_token_ptr(emit, addresses, lane), channel, LANES) for lane in range(LANES)]
    for index, row in enumerate(_transpose_vectors(emit, rows)):
        emit.store_at(row, emit.offset_ptr(target, pitch, index))


@define_intrinsic(types.void, FLOAT_PTR, types.int64, INT64_PTR, types.int64)
def scatter_transposed(emit: Emitter, source: Any, pitch: Any, addresses: Any, channel: Any) -> None:
    """The inverse of `gather_transposed`."""
    rows = [emit.load_at(emit.offset_ptr(source, pitch, index), 0, LANES) for index in range(LANES)]
    for lane, row in enumerate(_transpose_vectors(emit, rows)):
        emit.store_at(row, _load_token_ptr(emit, addresses, lane), channel)


@define_intrinsic(types.void, FLOAT_PTR)
def prefetch_line(emit: Emitter, pointer: Any) -> None:
    emit.call_intrinsic("prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


@define_intrinsic(types.void, int, FLOAT_PTR, types.int64, FLOAT_PTR, types.boolean)
def load_masked(emit: Emitter, stride: int, source: Any, bits: Any, target: Any, merge: Any) -> None:
    """Copy floats that are `stride` apart, reading only those set in `bits`. The rest are 0, unless `merge`."""
    vector_type = ir.VectorType(FLOAT, stride * LANES)
    pointer, mask = emit.bitcast(source, vector_type.as_pointer()), emit.build_mask(bits, vector_type.count)
    name = f"masked.load.v{vector_type.count}f32.p0"
    loaded = emit.call_intrinsic(name, vector_type, pointer, INT32(4), mask, vector_type(None))
    vector = emit.allocate_variable(emit.shuffle_lanes(loaded, list(range(0, vector_type.count, stride))))
    with emit.if_then(merge):
        emit.store(emit.fadd(emit.load(vector), emit.load_at(target, 0, LANES)), vector)
    emit.store_at(emit.load(vector), target)


@define_intrinsic(types.void, FLOAT_PTR, types.int64, FLOAT_PTR)
def store_masked(emit: Emitter, source: Any, bits: Any, target: Any) -> None:
    """Copy the lanes set in `bits`, and write no others."""
    vector = emit.load_at(source, 0, LANES)
    # Masked stores are slow before AVX-512.
    with emit.if_else(emit.icmp_signed("==", bits, INT64(2**LANES - 1))) as (full_mask, partial_mask):
        with full_mask:
            emit.store_at(vector, target)
        with partial_mask:
            arguments = vector, emit.bitcast(target, VECTOR.as_pointer()), INT32(4), emit.build_mask(bits)
            emit.call_intrinsic(f"masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)
