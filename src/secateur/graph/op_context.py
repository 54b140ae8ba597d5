"""The view that a rule has of one operator, and the facts that it records about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from secateur.graph.labels import Axis, Labels, get_fixed_axis
from secateur.graph.signature import parse_signature
from secateur.graph.tape import Op, Value

type Axes = list[Axis]


@dataclass(frozen=True)
class Reduction:
    """An operand's axis that the operator reduces over, so that pruning it changes the kept outputs."""

    operand: Value
    dim: int
    kind: Literal["sum", "mean", "norm"]
    block_axis: Axis | None = None
    """If the reduction is within blocks of the axis, one block. Pruning entire blocks changes no kept output."""


@dataclass(eq=False)
class OpContext:
    op: Op
    labels: Labels
    get_value_axes: Callable[[Value], Axes]
    sizes: dict[str, Sequence[Axis]] = field(default_factory=dict)
    """Integer arguments that are the lengths of axes."""
    macs: list[Axes] = field(default_factory=list)
    """Each term's MAC count is the product of its axes' lengths."""
    size_attributes: list[tuple[str, Axis]] = field(default_factory=list)
    """Attributes that by convention hold an axis's length, whether or not forward reads them."""
    reductions: list[Reduction] = field(default_factory=list)
    is_size_dependent: bool = False
    """Whether zeroing an index differs from removing it, as it does for a mean."""
    has_cost_formula: bool = True
    """Whether `macs` is known to be complete."""
    heads: list[tuple[Axis, int]] = field(default_factory=list)
    """Axes that may index attention heads, each with the channel count of one head."""

    def __getitem__(self, name: str) -> Any:
        return self.op.arguments.get(name)

    def get_axes(self, operand: str | Value) -> Axes:
        return list(self.get_value_axes(self[operand] if isinstance(operand, str) else operand))

    @property
    def source(self) -> Axes:
        return self.get_axes(self.op.inputs[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.op.outputs[0].shape

    def get_dims(self, name: str = "dim") -> list[int]:
        """Return the dimensions of the first operand that argument `name` lists. None or empty means all."""
        rank, dims = len(self.op.inputs[0].shape), self[name]
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        return [dim % rank for dim in dims] if rank else []

    def pin_axes(self, *axes: Axis, reason: str = "") -> None:
        reason = reason or f"{self.op.family} works along it"
        self.labels.pin_axes(axes, f"{reason} in {self.op.location}")

    def name_axis(self, axis: Axis, *attributes: str) -> None:
        self.size_attributes += [(name, axis) for name in attributes]

    def add_reductions(self, operand: Value, dims: Sequence[int], kind: Literal["sum", "mean", "norm"] = "sum") -> None:
        self.reductions += [Reduction(operand, dim % len(operand.shape), kind) for dim in dims]
        self.is_size_dependent |= kind != "sum"

    def unify_terms(self, terms: Sequence[Sequence[str]], operands: Sequence[Value]) -> dict[str, Axis]:
        """Constrain axes with the same symbol to keep the same indices. Axes with the symbol `_` are pinned."""
        axes_by_symbol: dict[str, Axes] = {}
        for term, operand in zip(terms, operands, strict=True):
            for symbol, axis in zip(term, self.get_axes(operand), strict=True):
                axes_by_symbol.setdefault(symbol, []).append(axis)
        self.pin_axes(*axes_by_symbol.pop("_", []))
        return {symbol: self.labels.unify_axes(*axes) for symbol, axes in axes_by_symbol.items()}

    def apply_signature(self, signature: str) -> list[Axes]:
        """Return the outputs' axes under `signature`. A symbol that no output has is summed over."""
        operands, shapes = self.op.inputs, [value.shape for value in self.op.outputs]
        inputs, outputs = parse_signature(signature, [len(v.shape) for v in operands], [len(shape) for shape in shapes])
        symbol_axes = self.unify_terms(inputs, operands)
        output_symbols = {"_"}.union(*outputs)
        for term, operand in zip(inputs, operands, strict=True):
            self.add_reductions(operand, [dim for dim, symbol in enumerate(term) if symbol not in output_symbols])
        return [
            [symbol_axes.get(symbol, get_fixed_axis(size)) for symbol, size in zip(term, shape, strict=True)]
            for term, shape in zip(outputs, shapes, strict=True)
        ]
