"""Solving the constraints on labels: which form one removable unit, and which units share one width."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd

import numpy as np
from numpy.typing import NDArray

from secateur.graph.labels import FIXED, Axis, Labels, Pin, Product, broadcast_factor, is_fixed, merge_components

type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Group:
    """Units of equal cost, so that one number, the width, determines the group's cost.

    Most groups have a single subgroup. Sets of units that must stay in proportion, such as the halves of a
    `chunk`, are separate subgroups. Each keeps `len(subgroup) / size` units per step of width.
    """

    size: int
    subgroups: tuple[IntArray, ...]

    @cached_property
    def units(self) -> IntArray:
        return np.concatenate(self.subgroups)


@dataclass(frozen=True, eq=False)
class Units:
    """The mapping from labels to removable units. Unit 0 represents every label that is not prunable."""

    of_label: IntArray
    groups: list[Group]
    group_of: IntArray
    """Each unit's group, or -1."""
    reasons: list[str]
    reason_of_label: IntArray

    def can_cut(self, axis: Axis) -> bool:
        return not is_fixed(axis) and bool(self.of_label[axis].any())

    def get_slopes(self, axis: Axis) -> dict[int, int]:
        """Return, for each group on `axis`, how many indices one step of its width adds."""
        if not self.can_cut(axis):
            return {}
        groups, counts = np.unique(self.group_of[self.of_label[axis]], return_counts=True)
        pairs = zip(groups.tolist(), counts.tolist(), strict=True)
        return {group: count // self.groups[group].size for group, count in pairs if group >= 0}

    def get_reason(self, axis: Axis) -> str:
        return self.reasons[int(self.reason_of_label[axis].max())]

    def add_reasons(self, pins: Iterable[Pin]) -> Units:
        """Return a copy that records why the axes of `pins`, which were considered prunable, are not."""
        reasons, reason_of_label = list(self.reasons), self.reason_of_label.copy()
        for pin in pins:
            reason_of_label[pin.axis[self.of_label[pin.axis] > 0]] = len(reasons)
            reasons.append(pin.reason)
        return replace(self, reasons=reasons, reason_of_label=reason_of_label)

    def compute_keep_mask(self, widths: Iterable[int], scores: NDArray[np.float64]) -> BoolArray:
        """Return the mask of kept labels when each subgroup keeps its highest-scoring units."""
        keep_mask = np.ones(len(self.group_of), dtype=bool)
        for group, width in zip(self.groups, widths, strict=True):
            for subgroup in group.subgroups:
                pruned_count = len(subgroup) // group.size * (group.size - width)
                keep_mask[subgroup[np.argsort(scores[subgroup], kind="stable")[:pruned_count]]] = False
        return keep_mask[self.of_label]


def merge_groups(units: Units, clusters: Sequence[Sequence[int]], sizes: Sequence[int], reason: str) -> Units:
    """Merge each cluster of groups into one, whose size divides theirs. Pin the other groups with `reason`."""
    renumbered = np.zeros(len(units.group_of), dtype=np.int64)
    groups: list[Group] = []
    group_of = [-1]
    for cluster, size in zip(clusters, sizes, strict=True):
        subgroups = [subgroup for index in cluster for subgroup in units.groups[index].subgroups]
        members = np.concatenate(subgroups)
        renumbered[members] = np.arange(len(group_of), len(group_of) + len(members))
        group_of += [len(groups)] * len(members)
        groups.append(Group(size, tuple(renumbered[subgroup] for subgroup in subgroups)))
    of_label = renumbered[units.of_label]
    reason_of = np.where((units.of_label > 0) & (of_label == 0), len(units.reasons), units.reason_of_label)
    return Units(of_label, groups, np.array(group_of), [*units.reasons, reason], reason_of)


def split_groups(units: Units, coupled: Iterable[IntArray]) -> tuple[Units, IntArray]:
    """Split each group into the sets of its subgroups that no array of `coupled` units connects.

    Also return the index of the group that each new one is part of.
    """
    subgroups = [(index, subgroup) for index, group in enumerate(units.groups) for subgroup in group.subgroups]
    owners, subgroup_of = np.array([index for index, _ in subgroups]), np.full(len(units.group_of), -1)
    for index, (_, subgroup) in enumerate(subgroups):
        subgroup_of[subgroup] = index
    members = (np.unique(subgroup_of[ids[ids > 0]]) for ids in coupled)
    sets = (indices[owners[indices] == owner] for indices in members for owner in np.unique(owners[indices]))
    pairs = [(indices.astype(np.int32), np.roll(indices, 1).astype(np.int32)) for indices in sets]
    components = merge_components(np.arange(len(subgroups), dtype=np.int32), pairs) if subgroups else owners
    parts, group_of = _partition_by_key(components.astype(np.uint64)), units.group_of.copy()
    groups = [Group(units.groups[owners[part[0]]].size, tuple(subgroups[i][1] for i in part)) for part in parts]
    for index, group in enumerate(groups):
        group_of[group.units] = index
    return replace(units, groups=groups, group_of=group_of), np.array([owners[part[0]] for part in parts])


def _mark_components(components: Axis, axes: Sequence[Axis]) -> BoolArray:
    marked = np.zeros(int(components.max()) + 1, dtype=bool)
    if axes:
        marked[components[np.concatenate(axes)]] = True
    return marked


def _find_prunable_factors(product: Product, components: Axis, pinned: BoolArray) -> list[int]:
    """Return the indices of the prunable factors: not pinned, and not one along which the labels only repeat."""
    flattened = components[product.flattened].reshape([len(factor) for factor in product.factors])
    return [
        index
        for index, factor in enumerate(product.factors)
        if not pinned[components[factor]].all() and (flattened != flattened.take([0], index)).any()
    ]


def _resolve_products(labels: Labels, components: Axis, pins: list[Pin]) -> Axis:
    """Choose the factor to prune in every product: first the forced ones, then heads, then the longest."""
    pending = labels.products
    while pending:
        pinned = _mark_components(components, [np.array([FIXED], dtype=np.int32), *(pin.axis for pin in pins)])
        preferred = _mark_components(components, labels.preferred)
        options = {product: _find_prunable_factors(product, components, pinned) for product in pending}
        heads = {p: [i for i in options[p] if preferred[components[p.factors[i]]].any()] for p in pending}
        selected = (
            {product: indices for product, indices in options.items() if len(indices) < 2}
            or {product: indices for product, indices in heads.items() if indices}
            or options
        )
        pairs = []
        for product, indices in selected.items():
            sizes = [len(factor) for factor in product.factors]
            # With no prunable factor, merging the longest propagates its pin's reason to the flattened axis.
            chosen = max(indices or range(len(sizes)), key=sizes.__getitem__)
            pins += [Pin(factor) for i, factor in enumerate(product.factors) if i != chosen or not indices]
            pairs.append((product.flattened, broadcast_factor(product.factors[chosen], chosen, sizes)))
        components = merge_components(components, pairs)
        pending = [product for product in pending if product not in selected]
    return components


def _compute_signatures(components: Axis, axes: Sequence[Axis]) -> NDArray[np.uint64]:
    """Return hashes that are equal for components that appear equally often on every axis, and so cost the same."""
    salts = np.random.default_rng(0).integers(2**63, size=len(axes), dtype=np.uint64)
    signatures = np.zeros(int(components.max()) + 1, dtype=np.uint64)
    np.add.at(signatures, components[np.concatenate(axes)], np.repeat(salts, [len(axis) for axis in axes]))
    return signatures


def _partition_by_key(keys: NDArray[np.uint64]) -> list[IntArray]:
    """Return the indices of each set of equal `keys`, in order of first appearance."""
    order = np.argsort(keys, kind="stable")
    parts = np.split(order, np.flatnonzero(keys[order][1:] != keys[order][:-1]) + 1)
    return sorted((part for part in parts if len(part)), key=lambda part: part[0])


def _enforce_multiples(units: Units, multiples: Sequence[tuple[Axis, int]]) -> None:
    """Enlarge each group's width step until it removes a multiple of the required number from the axis."""
    for axis, multiple in multiples:
        for index, slope in units.get_slopes(axis).items():
            group, factor = units.groups[index], multiple // gcd(multiple, slope)
            # Any other group fails its trial pruning and is pinned.
            if group.size % factor == 0 and group.size > factor:
                units.groups[index] = replace(group, size=group.size // factor)


def solve_constraints(
    labels: Labels,
    axes: Sequence[Axis],
    weights: Sequence[Axis],
    extra_pins: Sequence[Pin] = (),
    extra_balanced: Sequence[tuple[Axis, Axis]] = (),
) -> Units:
    """Find the groups. `axes` lists every axis. Only labels that appear on `weights` are prunable."""
    pins = [*labels.pins, *extra_pins]
    balanced = [*labels.balanced, *extra_balanced]
    fine = merge_components(np.arange(labels.count, dtype=np.int32), labels.identical)
    fine = _resolve_products(labels, fine, pins)
    # Pairing balanced axes index by index finds the counts that change together. It does not tie the indices.
    coarse = merge_components(fine, balanced)
    cluster_of = np.zeros(int(fine.max()) + 1, dtype=np.int64)
    cluster_of[fine] = coarse

    fixed_axis = np.array([FIXED], dtype=np.int32)
    is_pinned = _mark_components(coarse, [fixed_axis, *(pin.axis for pin in pins)]) | ~_mark_components(coarse, weights)
    distinct = {id(axis): axis for axis in [fixed_axis, *axes, *(axis for pair in balanced for axis in pair)]}
    signatures = _compute_signatures(fine, [axis for axis in distinct.values() if not is_fixed(axis)])
    cluster_signatures = np.zeros(len(is_pinned), dtype=np.uint64)
    np.add.at(cluster_signatures, cluster_of, signatures * (signatures >> np.uint64(29) | np.uint64(1)))

    unit_of = np.zeros(len(cluster_of), dtype=np.int64)
    groups: list[Group] = []
    group_of = [-1]
    prunable = np.flatnonzero(~is_pinned[cluster_of])
    for part in _partition_by_key(cluster_signatures[cluster_of[prunable]]):
        members = prunable[part]
        size = len(np.unique(cluster_of[members]))
        if size > 1:
            unit_of[members] = np.arange(len(group_of), len(group_of) + len(members))
            group_of += [len(groups)] * len(members)
            subgroups = _partition_by_key(signatures[members])
            groups.append(Group(size, tuple(unit_of[members[indices]] for indices in subgroups)))

    explained = [pin for pin in reversed(pins) if pin.reason]
    reason_of = np.zeros(len(is_pinned), dtype=np.int64)
    for index, pin in enumerate(explained, 1):
        reason_of[coarse[pin.axis]] = index
    reason_of[coarse[FIXED]] = 0
    reasons = ["", *(pin.reason for pin in explained)]
    units = Units(unit_of[fine], groups, np.array(group_of), reasons, reason_of[coarse])
    _enforce_multiples(units, labels.multiples)
    return units
