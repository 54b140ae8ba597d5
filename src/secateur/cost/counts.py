"""MACs, parameters and bytes as exact polynomials in the groups' widths."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from secateur.core.models import get_state
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.labels import Axis
from secateur.graph.layers import find_source_names
from secateur.graph.rules.experts import GROUPED_PRODUCTS
from secateur.graph.stacks import has_prefix
from secateur.graph.tape import Op
from secateur.graph.units import IntArray, Units

type FloatArray = NDArray[np.float64]


class Cost(Protocol):
    def __call__(self, widths: ArrayLike) -> FloatArray:
        """The cost of a width vector, or of each row of a matrix of them."""

    def compute_marginal_costs(self, widths: IntArray, levels: IntArray) -> FloatArray:
        """The cost increase from changing only one group's width to each entry in its row of `levels`."""


class AxisLengths:
    """The lengths of some axes, each of which is linear in the widths. Row 0 is the constant 1."""

    def __init__(self, units: Units) -> None:
        self._units, self._constants = units, [1]
        self._rows: dict[int, int] = {}
        self._entries: list[tuple[int, int, int]] = []

    def get_row_index(self, axis: Axis) -> int:
        if id(axis) not in self._rows:
            self._rows[id(axis)] = len(self._constants)
            self._constants.append(int((self._units.of_label[axis] == 0).sum()))
            self._entries += [(self._rows[id(axis)], *slope) for slope in self._units.get_slopes(axis).items()]
        return self._rows[id(axis)]

    @cached_property
    def slopes(self) -> Any:
        row, column, slope = np.array(self._entries, dtype=np.int64).reshape(-1, 3).T
        return csr_array((slope.astype(float), (row, column)), shape=(len(self._constants), len(self._units.groups)))

    def __call__(self, widths: ArrayLike) -> FloatArray:
        return (self.slopes @ np.asarray(widths, dtype=float).T).T + np.array(self._constants)


class Polynomial:
    """A sum of products of axis lengths."""

    def __init__(self, units: Units, terms: Iterable[tuple[float, Sequence[Axis]]]) -> None:
        self._lengths = AxisLengths(units)
        products: dict[tuple[int, ...], float] = {}
        for weight, axes in (term for term in terms if term[0]):
            factors = tuple(self._lengths.get_row_index(axis) for axis in axes if units.can_cut(axis))
            weight *= prod(len(axis) for axis in axes if not units.can_cut(axis))
            products[factors] = products.get(factors, 0) + weight
        degree = max(map(len, products), default=0)
        padded = [factors + (0,) * (degree - len(factors)) for factors in products]
        self._factors = np.array(padded, dtype=np.int64).reshape(len(products), degree)
        self._weights = np.array(list(products.values()), dtype=float)

    def __call__(self, widths: ArrayLike) -> FloatArray:
        return self._lengths(widths)[..., self._factors].prod(-1) @ self._weights

    def compute_marginal_costs(self, widths: IntArray, levels: IntArray) -> FloatArray:
        """A first-order approximation."""
        lengths = self._lengths(widths)
        values = lengths[self._factors].prod(-1) * self._weights
        totals = np.bincount(self._factors.ravel(), np.repeat(values, self._factors.shape[1]), len(lengths))
        return (self._lengths.slopes.T @ (totals / lengths))[:, None] * (levels - widths[:, None])


@dataclass(frozen=True)
class Costs:
    macs: Polynomial
    """Per sample, at the first batch's shape."""
    params: Polynomial
    bytes: Polynomial
    """Of parameters and buffers."""


@dataclass(frozen=True)
class Shrinkage:
    """The changes to a model's costs that are not widths."""

    modules: Sequence[str] = ()
    """Those that are removed."""
    constants: Sequence[Axis] = ()
    """The axes of the constants that replace them."""
    tensors: Mapping[str, float] = field(default_factory=dict)
    """The fraction that remains of each tensor that loses experts or tokens."""

    def __add__(self, other: Shrinkage) -> Shrinkage:
        modules, constants = [*self.modules, *other.modules], [*self.constants, *other.constants]
        return Shrinkage(modules, constants, {**self.tensors, **other.tensors})

    def get_work_fraction(self, op: Op) -> float:
        """A token that loses an expert is routed to another, so the work of experts does not shrink."""
        if any(module in self.modules for module in op.scope):
            return 0.0
        if not self.tensors or op.family in GROUPED_PRODUCTS or op.family in ("embedding", "index"):
            return 1.0
        names = (name for value in op.inputs if not value.from_input for name in find_source_names(value))
        return min((self.tensors.get(name) or 1.0 for name in names), default=1.0)


NO_SHRINKAGE = Shrinkage()


def count_costs(graph: DependencyGraph, shrinkage: Shrinkage = NO_SHRINKAGE) -> Costs:
    axes, units, state = graph.propagator.state, graph.units, get_state(graph.model)
    kept = {name: 0 if has_prefix([name], shrinkage.modules) else shrinkage.tensors.get(name, 1) for name in state}
    links = [(shrinkage.get_work_fraction(link.op), link) for link in graph.trace.op_contexts if link.macs]
    per_sample, itemsize = 1 / len(graph.trace.batch), next(graph.model.parameters()).element_size()
    byte_terms = [(kept[name] * tensor.element_size(), axes[name]) for name, tensor in state.items()]
    return Costs(
        Polynomial(units, ((fraction * per_sample, term) for fraction, link in links for term in link.macs)),
        Polynomial(units, ((kept[name], axes[name]) for name, _ in graph.model.named_parameters())),
        Polynomial(units, byte_terms + [(itemsize, [axis]) for axis in shrinkage.constants]),
    )
