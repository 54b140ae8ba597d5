"""A tape: the ATen operators that one call of a model ran, in order."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})

type OpKey = tuple[str, str, int]
"""Module name, operator family and occurrence, which identify the same operator on another batch's tape."""


@dataclass(eq=False, slots=True)
class Value:
    """A tensor on a tape. One without a `producer` is an input, a parameter or buffer, or a constant."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    producer: Op | None = None
    position: int | None = None
    name: str | None = None
    constant: Tensor | None = None
    from_input: bool = False

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@cache
def _get_schema_defaults(target: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in target._schema.arguments}


def name_arguments(target: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _get_schema_defaults(target)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@cache
def get_op_family(target: OpOverload) -> str:
    """Return the operator's name without its overload. In-place ATen operators get their out-of-place name."""
    namespace, _, name = target._schema.name.partition("::")
    if namespace != "aten":
        return f"{namespace}::{name}"
    return name.strip("_").removeprefix("i") if name.startswith("__i") else name.strip("_")


def get_storage_key(tensor: Tensor) -> int:
    """Return a key that is equal for tensors that share storage."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def map_argument(item: Any, item_type: type, transform: Callable[[Any], Any]) -> Any:
    """Apply `transform` to `item` if it is an `item_type`, or to each such element if it is a list."""
    if isinstance(item, item_type):
        return transform(item)
    if isinstance(item, list | tuple):
        return [transform(part) if isinstance(part, item_type) else part for part in item]
    return item


def flatten_items(items: Any, item_type: type) -> Iterator[Any]:
    for item in items if isinstance(items, list | tuple) else [items]:
        if isinstance(item, item_type):
            yield item
        elif isinstance(item, list | tuple):
            yield from flatten_items(item, item_type)


@dataclass(eq=False)
class Op:
    index: int
    target: OpOverload
    passed_arguments: dict[str, Any]
    """The arguments that were passed, by name, with a `Value` in place of each tensor."""
    scope: tuple[str, ...]
    """The modules that were running, outermost first."""
    site: Hashable
    """The call site, which is equal for operators that the same source code called."""
    line: str
    outputs: list[Value] = field(default_factory=list)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return name_arguments(self.target, (), self.passed_arguments)

    @cached_property
    def inputs(self) -> list[Value]:
        return list(flatten_items(list(self.passed_arguments.values()), Value))

    @cached_property
    def mutated_inputs(self) -> list[Value]:
        names = [argument.name for argument in self.target._schema.arguments if argument.is_write]
        return list(flatten_items([self.passed_arguments.get(name) for name in names], Value))

    def resolve_arguments(self, get_tensor: Callable[[Value], Tensor]) -> dict[str, Any]:
        return {name: map_argument(item, Value, get_tensor) for name, item in self.passed_arguments.items()}

    @property
    def family(self) -> str:
        return get_op_family(self.target)

    @cached_property
    def call(self) -> Callable[..., Any]:
        """Recurrent operators use the `torch` binding, without which cuDNN's warnings bypass the warning filters."""
        return getattr(torch, self.family) if self.family in RECURRENT else self.target

    @property
    def module(self) -> str:
        return self.scope[-1] if self.scope else ""

    @property
    def location(self) -> str:
        description = f"'{self.module}'" if self.module else "the model's forward"
        return f"{description} ({self.line})" if self.line else description


@dataclass(eq=False)
class Tape:
    ops: list[Op] = field(default_factory=list)
    outputs: list[tuple[str, Value]] = field(default_factory=list)
    dynamic_start: int | None = None
    """The index of the first operator whose output shape depends on activations. Replays end before it."""
    escapes: list[tuple[Op | None, Value]] = field(default_factory=list)
    """Values that left PyTorch, through `numpy()` or `tolist()`."""

    @property
    def end(self) -> int:
        return len(self.ops) if self.dynamic_start is None else self.dynamic_start

    @property
    def activation_bytes(self) -> int:
        activations = (value for op in self.ops if not op.target.is_view for value in op.outputs if value.from_input)
        return max(1, sum(value.nbytes for value in activations))

    @cached_property
    def results(self) -> list[tuple[str, Value]]:
        """The results of a replay: the outputs, and the activations that operators from `dynamic_start` on read."""
        dynamic_inputs = [("", value) for op in self.ops[self.end :] for value in op.inputs]
        return [
            (key, value)
            for value, key in {value: key for key, value in dynamic_inputs + self.outputs}.items()
            if value.producer and value.producer.index < self.end and value.dtype.is_floating_point
        ]

    @cached_property
    def readers(self) -> dict[Value, list[Op]]:
        readers: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                readers.setdefault(value, []).append(op)
        return readers

    @cached_property
    def module_starts(self) -> dict[str | None, int]:
        """The index of each module's first operator."""
        return {name: op.index for op in reversed(self.ops) for name in op.scope}

    def list_live_values(self, index: int) -> list[Value]:
        """The values that are computed before operator `index`, and read by it or a later one."""
        return [
            value
            for value, readers in self.readers.items()
            if value.producer and value.producer.index < index <= readers[-1].index
        ]

    @cached_property
    def last_uses(self) -> list[list[Value]]:
        """For each operator, the values that can be freed after it."""
        # An unread output is freed one operator later, since a recurrent layer's output is also its input.
        last_index = {value: op.index + 1 for op in self.ops[:-1] for value in op.outputs}
        last_index |= {value: op.index for op in self.ops for value in op.inputs}
        for op in self.ops:
            if op.family == "index" and op.inputs[0].name:
                # Reconstruction reads the indices that selected a layer's weights when it reaches that layer.
                for indices in op.inputs[1:]:
                    last_index[indices] = max(last_index[indices], last_index.get(op.outputs[0], 0))
        results = {value for _, value in self.results}
        last_uses: list[list[Value]] = [[] for _ in self.ops]
        for value, index in last_index.items():
            if value not in results:
                last_uses[index].append(value)
        return last_uses

    @cached_property
    def _bases(self) -> dict[Value, Value]:
        bases: dict[Value, Value] = {}
        for op in self.ops:
            if op.inputs and (op.target.is_view or op.target._schema.is_mutable):
                bases |= dict.fromkeys(op.outputs, bases.get(op.inputs[0], op.inputs[0]))
        return bases

    def get_base(self, value: Value) -> Value:
        """Return the value that owns the storage of `value`."""
        return self._bases.get(value, value)

    @cached_property
    def last_writes(self) -> dict[Value, int]:
        """For each base that is modified in place, the index of the last operator that modifies it."""
        return {self.get_base(value): op.index for op in self.ops for value in op.mutated_inputs}

    @cached_property
    def live_bytes(self) -> list[int]:
        """The bytes of activations that a replay holds before each operator, and after the last."""
        last_reads = {self.get_base(value): op.index for op in self.ops for value in op.inputs if value.from_input}
        deltas = [0] * (len(self.ops) + 1)
        for value, last_index in last_reads.items():
            deltas[value.producer.index + 1 if value.producer else 0] += value.nbytes
            deltas[last_index + 1] -= value.nbytes
        return list(accumulate(deltas))

    @cached_property
    def ops_by_key(self) -> dict[OpKey, Op]:
        counts: Counter[tuple[str, str]] = Counter()
        ops = {}
        for op in self.ops[: self.end]:
            ops[op.module, op.family, counts[op.module, op.family]] = op
            counts[op.module, op.family] += 1
        return ops
