"""Labels on the indices of tensor axes, and the constraints on which must be pruned together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import prod

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

type Axis = NDArray[np.int32]
"""One label per index. An index is kept if and only if its label is."""

FIXED = 0
"""The label of indices that are never pruned: batch, spatial and time indices."""


@cache
def get_fixed_axis(size: int) -> Axis:
    return np.broadcast_to(np.int32(FIXED), size)


def is_fixed(axis: Axis) -> bool:
    return axis is get_fixed_axis(len(axis))


def broadcast_factor(factor: Axis, position: int, sizes: Sequence[int]) -> Axis:
    """Return the labels of flattened axes of `sizes`, of which only `factor`, at `position`, is labelled."""
    shape = [1] * len(sizes)
    shape[position] = len(factor)
    return np.broadcast_to(factor.reshape(shape), tuple(sizes)).ravel()


def merge_components(components: Axis, pairs: Sequence[tuple[Axis, Axis]]) -> Axis:
    """Vectorised union-find: return each label's component after merging `pairs` index by index."""
    if not pairs:
        return components
    left, right = (components[np.concatenate(side)] for side in zip(*pairs, strict=True))
    count = int(components.max()) + 1
    edges = coo_array((np.ones(len(left), dtype=bool), (left, right)), shape=(count, count))
    return connected_components(edges, directed=False)[1][components]


@dataclass(frozen=True, eq=False)
class Product:
    """An axis that is the flattening of `factors`. Only one factor may be pruned."""

    flattened: Axis
    factors: Sequence[Axis]


@dataclass(frozen=True, eq=False)
class Pin:
    """An axis that must not be pruned. A pin without a `reason` is not reported."""

    axis: Axis
    reason: str = ""


@dataclass
class Labels:
    count: int = 1
    identical: list[tuple[Axis, Axis]] = field(default_factory=list)
    balanced: list[tuple[Axis, Axis]] = field(default_factory=list)
    """Pairs that must keep the same number of indices, but not necessarily the same indices."""
    products: list[Product] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)
    preferred: list[Axis] = field(default_factory=list)
    """The factors to prune where a `Product` has several prunable ones: attention heads."""
    multiples: list[tuple[Axis, int]] = field(default_factory=list)
    """Axes whose length must stay a multiple of a number."""

    def create_axis(self, size: int) -> Axis:
        if size < 2:
            return get_fixed_axis(size)
        self.count += size
        return np.arange(self.count - size, self.count, dtype=np.int32)

    def pin_axes(self, axes: Iterable[Axis], reason: str = "") -> None:
        self.pins += [Pin(axis, reason) for axis in axes if not is_fixed(axis)]

    def unify_axes(self, *axes: Axis) -> Axis:
        """Constrain `axes` to keep the same indices. Axes of length one broadcast, and are ignored."""
        unified = [axis for axis in axes if len(axis) != 1] or [get_fixed_axis(1)]
        if any(is_fixed(axis) or len(axis) != len(unified[0]) for axis in unified):
            self.pin_axes(unified)
            return get_fixed_axis(len(unified[0]))
        self.identical += [(unified[0], axis) for axis in unified[1:] if axis is not unified[0]]
        return unified[0]

    def balance_axes(self, *axes: Axis) -> None:
        if any(is_fixed(axis) for axis in axes):
            self.pin_axes(axes)
        else:
            self.balanced += [(axes[0], axis) for axis in axes[1:]]

    def flatten_axes(self, factors: Sequence[Axis]) -> Axis:
        sizes = [len(factor) for factor in factors]
        labelled = [index for index, factor in enumerate(factors) if not is_fixed(factor)]
        if not labelled:
            return get_fixed_axis(prod(sizes))
        if len(labelled) == 1:
            return broadcast_factor(factors[labelled[0]], labelled[0], sizes) if len(sizes) > 1 else factors[0]
        self.products.append(Product(self.create_axis(prod(sizes)), factors))
        return self.products[-1].flattened

    def unflatten_axis(self, flattened: Axis, sizes: Sequence[int]) -> list[Axis]:
        if is_fixed(flattened) or sum(size > 1 for size in sizes) < 2:
            return [flattened if size == len(flattened) else get_fixed_axis(size) for size in sizes]
        factors = [self.create_axis(size) for size in sizes]
        self.products.append(Product(flattened, factors))
        return factors
