"""Restricting a dependency graph to the widths that an unmodified transformers config can express."""

from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from itertools import combinations, islice
from math import gcd
from typing import Any

import numpy as np
from torch import nn

from secateur.core.errors import ModelError
from secateur.core.mapped_tensors import is_mapped
from secateur.core.models import get_state, seed_generators
from secateur.graph.configs import (
    Shapes,
    StockCut,
    compute_stock_shapes,
    get_state_shapes,
    is_config,
    read_settings,
    rebuild_config,
)
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.label_propagation import Trace
from secateur.graph.labels import Pin, merge_components
from secateur.graph.output_comparison import suppress_warnings
from secateur.graph.units import BoolArray, IntArray, merge_groups
from secateur.graph.verify import Mismatch

_REASON = "the stock config cannot express another width"
_PROBE_SIZE = 7919
"""A size that no model has."""
_MAX_SUBSETS, _MAX_WIDTHS = 64, 16
"""Limits on the subsets of config entries tried per group, and on the widths tried per subset."""
type _Dim = tuple[str, int]
type _Cluster = tuple[list[int], dict[str, int]]
"""The indices of groups that must be pruned in proportion, and the config entries that size them."""


def reload_from_config(pruned: Any) -> nn.Module:
    """An unmodified model that is built from the config and the weights of `pruned`."""
    with suppress_warnings(), redirect_stderr(StringIO()), seed_generators(0):  # hides the progress bar
        config, weights = rebuild_config(pruned.config, {}), pruned.state_dict()
        reloaded = type(pruned).from_pretrained(None, config=config, state_dict=weights, dtype=pruned.dtype)
    for tensor in get_state(reloaded).values():
        if not is_mapped(tensor) or tensor is next(reloaded.parameters()):
            tensor.data = tensor.data.to(pruned.device)
    return reloaded


@dataclass(eq=False)
class StockGraph(DependencyGraph):
    """Each group is everything that some config entries size. The entries are proportional to the group's width."""

    entries: list[dict[str, int]]
    """For each group, the entries and their dense values."""
    implicit_entries: dict[str, int]
    """Entries that were None, and are set explicitly so that they are no longer derived from the others."""

    def compute_config_entries(self, widths: Sequence[int]) -> dict[str, int]:
        return self.implicit_entries | {
            path: dense // group.size * int(width)
            for group, entries, width in zip(self.units.groups, self.entries, widths, strict=True)
            for path, dense in entries.items()
        }

    def get_widths(self, keep_mask: BoolArray) -> list[int]:
        kept = np.zeros(len(self.units.group_of), dtype=bool)
        kept[self.units.of_label[keep_mask]] = True
        return [int(kept[g.units].sum()) * g.size // len(g.units) for g in self.units.groups]

    def create_cut(self, keep_mask: BoolArray) -> StockCut:
        cut = super().create_cut(keep_mask)
        return StockCut(cut.kept, cut.sizes, self.compute_config_entries(self.get_widths(keep_mask)))

    def can_express(self, widths: Sequence[int]) -> bool:
        """Whether the unmodified model class builds the shapes that pruning to `widths` gives."""
        keep_mask = self.units.compute_keep_mask(widths, np.zeros(len(self.units.group_of)))
        shapes = {name: tuple(int(keep_mask[a].sum()) for a in axes) for name, axes in self.propagator.state.items()}
        return compute_stock_shapes(self.model, self.compute_config_entries(widths)) == shapes

    def verify_model(self, pruned: nn.Module, keep_mask: BoolArray) -> tuple[Trace, Mismatch] | None:
        """Verify `pruned`, and also an unmodified model that is built from its config and weights."""
        if not self.can_express(self.get_widths(keep_mask)):
            return self.trace, Mismatch(self.trace.tape.ops[0], _REASON)
        return super().verify_model(pruned, keep_mask) or super().verify_model(reload_from_config(pruned), keep_mask)

    def find_mismatch_axes(self, trace: Trace, mismatch: Mismatch, keep_mask: BoolArray) -> list[Pin]:
        """Some widths change the structure, as when two stages become equal and lose their projection."""
        if mismatch.problem != _REASON:
            return super().find_mismatch_axes(trace, mismatch, keep_mask)
        widths, groups = self.get_widths(keep_mask), self.units.groups
        pruned_groups = [index for index, group in enumerate(groups) if widths[index] < group.size]
        culprits = (i for i in pruned_groups if self.can_express([*widths[:i], groups[i].size, *widths[i + 1 :]]))
        labels = np.flatnonzero(self.units.group_of[self.units.of_label] == next(culprits, pruned_groups[0]))
        return [Pin(labels.astype(np.int32), _REASON)]

    def is_valid_config(self, changes: dict[int, int]) -> bool:
        """Whether the config passes validation with the widths in `changes`, by group index."""
        widths = [changes.get(index, group.size) for index, group in enumerate(self.units.groups)]
        try:
            rebuild_config(self.model.config, self.compute_config_entries(widths))
        except Exception:  # config classes raise arbitrary exception types
            return False
        return True

    def filter_valid_widths(self, width_grids: list[IntArray]) -> list[IntArray]:
        """Keep the widths that are pairwise valid, as where the hidden size must be a multiple of the head count."""
        valid_grids: dict[int, IntArray] = {}
        for group in sorted(range(len(width_grids)), key=lambda group: len(width_grids[group])):
            others = [{}, *({other: w} for other, grid in valid_grids.items() for w in grid[:-1].tolist())]
            # Few pairs constrain each other, and those that do reject one of these two widths.
            size = self.units.groups[group].size
            coupled = [o for o in others if not all(self.is_valid_config(o | {group: w}) for w in (size - 1, 1))]
            widths = width_grids[group].tolist()
            is_valid = [all(self.is_valid_config(o | {group: w}) for o in coupled) for w in widths]
            valid_grids[group] = width_grids[group][is_valid]
        return [valid_grids[group] for group in range(len(width_grids))]


def _find_changed_dims(dense: Shapes, other: Shapes) -> set[_Dim]:
    pairs = {name: zip(dense[name], other[name], strict=False) for name in dense.keys() & other.keys()}
    return {(name, dim) for name, sizes in pairs.items() for dim, (old, new) in enumerate(sizes) if old != new}


def _find_implicit_entries(model: Any, dense: Shapes) -> dict[str, int]:
    """Return the effective values of entries that are None, and so derived from others, such as GPT-2's `n_inner`."""
    entries = {}
    for path in (path for path, value in read_settings(model.config).items() if value is None):
        probed = compute_stock_shapes(model, {path: _PROBE_SIZE}) or dense
        for name, dim in sorted(_find_changed_dims(dense, probed))[:1]:
            value = dense[name][dim] * _PROBE_SIZE // probed[name][dim]
            if compute_stock_shapes(model, {path: value}) == dense:
                entries[path] = value
    return entries


def _find_sized_dims(model: Any, dense: Shapes, implicit: dict[str, int], path: str, value: int) -> set[_Dim] | None:
    """Return the dimensions that entry `path` sizes, or None if it counts something else, such as layers."""
    # Multiples and divisors are the values that pass config validation.
    for other in [2 * value, *(value // factor for factor in (2, 3, 5, 7) if value % factor == 0)]:
        if (shapes := compute_stock_shapes(model, implicit | {path: other})) is not None:
            return _find_changed_dims(dense, shapes) or (set() if shapes == dense else None)
    return set()


def _find_clusters(graph: DependencyGraph, implicit: dict[str, int]) -> Iterator[_Cluster]:
    """Yield each cluster of groups, with the entries whose value is the length of one of its axes."""
    model: Any = graph.model
    units, dense = graph.units, get_state_shapes(model)
    by_length: dict[int, set[int]] = {}
    for axis in {id(axis): axis for axis in graph.propagator.list_axes()}.values():
        by_length.setdefault(len(axis), set()).update(units.get_slopes(axis))
    values = {path: value for path, value in (read_settings(model.config) | implicit).items() if value}
    sized_groups: dict[str, set[int]] = {}
    for path, value in values.items():
        if by_length.get(value) and (dims := _find_sized_dims(model, dense, implicit, path, value)) is not None:
            axes = [graph.propagator.state[name][dim] for name, dim in dims]
            sized_groups[path] = {group for axis in axes for group in units.get_slopes(axis)}
    pairs = [(np.array([*sized]), np.roll([*sized], 1)) for sized in sized_groups.values() if sized]
    component = merge_components(np.arange(len(units.groups), dtype=np.int32), pairs)
    for index in np.unique(component):
        groups = set(np.flatnonzero(component == index).tolist())
        entries = {p: values[p] for p in sized_groups if sized_groups[p] <= groups and by_length[values[p]] & groups}
        # Entries that size a tensor come first, since every valid subset contains them.
        yield sorted(groups), dict(sorted(entries.items(), key=lambda item: not sized_groups[item[0]]))


def _verify_widths(graph: StockGraph, widths: Sequence[int]) -> bool:
    if not graph.can_express(widths):
        return False
    keep_mask = graph.units.compute_keep_mask(widths, np.random.default_rng(0).random(len(graph.units.group_of)))
    return graph.verify_model(graph.create_cut(keep_mask).apply_to(graph.model), keep_mask) is None


def _restrict_graph(graph: DependencyGraph, clusters: Sequence[_Cluster], implicit: dict[str, int]) -> StockGraph:
    sizes = [gcd(*(graph.units.groups[g].size for g in groups), *entries.values()) for groups, entries in clusters]
    units = merge_groups(graph.units, [groups for groups, _ in clusters], sizes, _REASON)
    group_entries = [entries for _, entries in clusters]
    return StockGraph(graph.model, graph.propagator, units, graph.bindings, group_entries, implicit)


def _find_sizing_entries(graph: DependencyGraph, cluster: _Cluster, implicit: dict[str, int]) -> dict[str, int]:
    """Return the smallest subset of the cluster's entries that passes a trial pruning, or {} if none does."""
    groups, entries = cluster
    subsets = (subset for count in range(len(entries)) for subset in combinations(entries.items(), count + 1))
    for subset in map(dict, islice(subsets, _MAX_SUBSETS)):
        trial = _restrict_graph(graph, [(groups, subset)], implicit)
        size = trial.units.groups[0].size
        widths = [*range(size - 1, max(0, size - _MAX_WIDTHS), -1), size // 2] if size > 1 else []
        width = next((width for width in widths if trial.is_valid_config({0: width})), None)
        if width is not None and _verify_widths(trial, [width]):
            return subset
    return {}


def check_stock_model(model: Any) -> None:
    if not is_config(getattr(model, "config", None)) or not hasattr(model, "from_pretrained"):
        raise ModelError(f"stock_config=True needs a transformers model, not a {type(model).__name__}.")
    if compute_stock_shapes(model, {}) != get_state_shapes(model):
        raise ModelError("stock_config=True needs a model that matches its config, but this one was altered or pruned.")


def build_stock_graph(graph: DependencyGraph) -> StockGraph:
    implicit = _find_implicit_entries(graph.model, get_state_shapes(graph.model))
    clusters = _find_clusters(graph, implicit)
    sized = [(cluster[0], _find_sizing_entries(graph, cluster, implicit)) for cluster in clusters]
    return _restrict_graph(graph, [(groups, entries) for groups, entries in sized if entries], implicit)
