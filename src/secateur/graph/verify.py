"""Checking a pruned model against the dense tape, operator by operator."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from secateur.core.errors import describe_error
from secateur.core.models import get_state
from secateur.core.nested import list_tensors
from secateur.graph.dispatch_mode import OpInterceptor
from secateur.graph.label_propagation import Trace
from secateur.graph.labels import Axis
from secateur.graph.op_context import OpContext
from secateur.graph.precision import get_float64_device, to_float64
from secateur.graph.reference import MaskedInterpreter, compute_expected_arguments, may_alias_input
from secateur.graph.rules.elementwise import IDENTITIES
from secateur.graph.surgery import slice_tensor
from secateur.graph.tape import Op, Value, flatten_items, get_op_family, name_arguments
from secateur.graph.units import BoolArray

_COMPARED_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Mismatch:
    """The first operator at which a pruned model differs from the prediction from the dense tape."""

    op: Op
    problem: str
    axes: tuple[Axis, ...] = ()
    """The axes whose size was passed wrongly, if that is the problem."""
    distance: float = math.inf
    """How many arguments are wrong."""
    wrong_values: tuple[Any, ...] = ()
    """The values of those arguments."""

    @property
    def progress(self) -> tuple[int, float]:
        return self.op.index, -self.distance


class _ComparisonFinished(BaseException):
    """Not an `Exception`, so that handlers in the model's code do not catch it."""

    def __init__(self, mismatch: Mismatch | None) -> None:
        self.mismatch = mismatch


def _as_list(argument: Any) -> list[Any]:
    return list(argument) if isinstance(argument, list | tuple) else [argument]


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if not actual.is_floating_point() or not actual.numel():
        return True  # a wrong index or mask is detected in the values that it selects
    # Both tensors come from the same operands, so they differ only by rounding within one operator.
    tolerance = 1e-2 if actual.dtype.itemsize >= 4 else 6e-2
    squares = torch.zeros(2, dtype=torch.float64, device=get_float64_device(actual.device))
    for pair in zip(*(t.reshape(-1).split(_COMPARED_AT_ONCE) for t in (actual, expected)), strict=True):
        actual_chunk, expected_chunk = (torch.nan_to_num(to_float64(t), 0.0, 0.0, 0.0) for t in pair)
        squares += torch.stack([(actual_chunk - expected_chunk).norm(), expected_chunk.norm()]).square()
    error, norm = squares.sqrt()
    return bool(error <= tolerance * norm + 1e-6 * actual.numel() ** 0.5)


class _TraceComparator(OpInterceptor):
    def __init__(self, trace: Trace, keep_mask: BoolArray, reference: MaskedInterpreter | None, until: float) -> None:
        super().__init__()
        self.until = until
        self.trace, self.keep_mask, self.reference = trace, keep_mask, reference
        self.position = 0

    def find_next_op(self) -> OpContext | None:
        tape = self.trace.tape
        while self.position < tape.end and tape.ops[self.position].family in IDENTITIES:
            self.position += 1
        return self.trace.op_contexts[self.position] if self.position < tape.end else None

    def create_mismatch(self, problem: str) -> Mismatch:
        self.find_next_op()
        return Mismatch(self.trace.tape.ops[min(self.position, self.trace.tape.end - 1)], problem)

    def on_op(self, target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_op_family(target) in IDENTITIES:
            return target(*args, **kwargs)
        ctx = self.find_next_op()
        if self.position > self.until or (ctx is None and self.trace.tape.dynamic_start is not None):
            raise _ComparisonFinished(None)
        if ctx is None or ctx.op.target is not target:
            raise _ComparisonFinished(self.create_mismatch("forward takes another path"))
        self._check_arguments(ctx, name_arguments(target, args, kwargs))
        result = target(*args, **kwargs)
        if self.reference is not None:
            self._check_values(self.reference, ctx.op, list(flatten_items(result, Tensor)))
        self.position += 1
        return result

    def _check_arguments(self, ctx: OpContext, actual: dict[str, Any]) -> None:
        sizes = compute_expected_arguments(ctx, self.keep_mask)
        problem, axes, wrong_values = "", [], []
        for name, dense in ctx.op.arguments.items():
            actual_items, expected_items = _as_list(actual[name]), _as_list(sizes.get(name, dense))
            if len(actual_items) != len(expected_items):
                raise _ComparisonFinished(self.create_mismatch("forward takes another path"))
            for index, (item, expected) in enumerate(zip(actual_items, expected_items, strict=True)):
                if isinstance(expected, Value):
                    shape = tuple(int(self.keep_mask[axis].sum()) for axis in ctx.get_axes(expected))
                    if not isinstance(item, Tensor) or item.shape != shape:
                        raise _ComparisonFinished(self.create_mismatch("a tensor does not shrink with the rest"))
                elif item != expected and expected == expected and not self._are_past_end(ctx, name, item, expected):
                    wrong_values.append(item)
                    problem = "a size cannot be patched" if name in sizes else "its width feeds arithmetic"
                    if name in sizes:
                        axes.append(ctx.sizes[name][index])
        if wrong_values:
            raise _ComparisonFinished(Mismatch(ctx.op, problem, tuple(axes), len(wrong_values), tuple(wrong_values)))

    def _are_past_end(self, ctx: OpContext, name: str, actual: Any, expected: Any) -> bool:
        """Whether `actual` and `expected` are both slice ends at or past the axis's end, and so are equivalent."""
        if ctx.op.family != "slice" or name != "end":
            return False
        return min(actual, expected) >= self.keep_mask[ctx.source[ctx.get_dims()[0]]].sum()

    def _check_values(self, reference: MaskedInterpreter, op: Op, outputs: list[Tensor]) -> None:
        reference.run_to(op.index)
        # Random and uninitialised tensors cannot be compared, but values computed from them can.
        is_random = "empty" in op.family or "rand" in op.family or op.family in ("bernoulli", "normal", "uniform")
        for actual, dense, value in zip(outputs, reference.run_next_op(), op.outputs, strict=True):
            expected = slice_tensor(dense, reference.get_kept_indices(value))
            if actual.shape != expected.shape or not (is_random or _is_close(actual, expected)):
                problem = "its result differs from the masked dense model's"
                raise _ComparisonFinished(Mismatch(op, problem, distance=0))
            if not may_alias_input(op):
                actual.copy_(expected)  # so that rounding errors do not accumulate


def compare_with_trace(
    pruned: nn.Module, trace: Trace, keep_mask: BoolArray, dense: nn.Module | None = None, until: float = math.inf
) -> Mismatch | None:
    """Check that `pruned` runs the dense tape at the predicted sizes and, given `dense`, with its values."""
    reference = None
    if dense is not None and not trace.training:
        inputs = list_tensors(trace.batch.copy_to_model(dense).inputs)
        reference = MaskedInterpreter(trace, get_state(dense), inputs, keep_mask)
    comparator = _TraceComparator(trace, keep_mask, reference, until)
    try:
        comparator.run_model(pruned, trace.batch, trace.training)
    except _ComparisonFinished as finished:
        return finished.mismatch
    except Exception as error:
        return comparator.create_mismatch(f"forward fails ({describe_error(error)})")
    return comparator.create_mismatch("forward ends early") if comparator.find_next_op() else None
