"""The default importance: the output loss from pruning each unit, after its consumers are refitted."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from secateur.core.batch import Batch
from secateur.core.batching import take_leading_batches
from secateur.core.journal import Journal
from secateur.core.models import get_device
from secateur.core.nested import list_tensors
from secateur.core.progress import track_progress
from secateur.cost.counts import FloatArray
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.epilogue import find_epilogue
from secateur.graph.layers import LayerKey, find_source_names, split_features
from secateur.graph.layerwise import LayerwiseRunner
from secateur.graph.segments import Segment
from secateur.graph.tape_cache import TapeCache
from secateur.graph.units import IntArray, split_groups
from secateur.importance.consumers import LayerInputs
from secateur.importance.elimination import Consumer, eliminate_units
from secateur.importance.ranking import Ranking
from secateur.importance.sensitivity import BackwardPass, LayerSite, Site


@dataclass(frozen=True)
class SecondOrderTuning:
    sample_range: tuple[int, int] = 32, 256
    token_count: int = 2**14
    """Sets the sample count within that range: in a long text, each token is nearly an independent sample."""
    mac_budget: float = 2e10
    """A model with few MACs uses as many more samples as this allows."""
    depth_penalty: float = 8.0
    """The cost of an error in the last layer relative to the first, where every later refit can reduce it."""


_TUNING = SecondOrderTuning()


class _SiteEntry(NamedTuple):
    """A site that is created when its segment is measured, since it allocates its statistics."""

    op_index: int
    layer_key: LayerKey | None
    create_site: Callable[[], Site]
    units: IntArray


def _find_sites(graph: DependencyGraph, batches: Sequence[Batch]) -> Iterator[_SiteEntry]:
    refitted, batch_indices = set(), {batch: index for index, batch in enumerate(batches)}
    for key, layer in graph.refittable_layers.items():
        units = graph.get_units_along(layer.input, layer.dims)
        if layer.groups == 1 and units.any():
            refitted.add((layer.op, layer.input))
            if layer.weight_reader is not layer.op:
                refitted.add((layer.op, layer.weight_reader.outputs[0]))
            create_site = partial(LayerSite, key, layer, get_device(graph.model), batch_indices)
            yield _SiteEntry(layer.op.index, key, create_site, units)
    for op_key, op in graph.trace.tape.ops_by_key.items():
        for fold in graph.trace.op_contexts[op.index].reductions:
            units = graph.get_units_along(fold.operand, [fold.dim])
            is_prunable = units.any() and (fold.block_axis is None or graph.units.can_cut(fold.block_axis))
            is_activation = fold.operand.from_input and fold.operand.dtype.is_floating_point
            if is_prunable and is_activation and (op, fold.operand) not in refitted:
                operand = (op.inputs + op.outputs).index(fold.operand)
                yield _SiteEntry(
                    op.index, None, partial(Site, op_key, operand, [fold.dim], len(units), fold.kind), units
                )


def _compute_unit_costs(effects: Tensor, units: IntArray, unit_count: int) -> FloatArray:
    """The mean squared effect of each unit, summed over its channels before squaring."""
    unit_ids, indices = np.unique(units, return_inverse=True)
    totals = torch.zeros(len(effects), len(unit_ids)).index_add_(1, torch.as_tensor(indices), effects)
    return np.bincount(unit_ids, totals.double().square().mean(0).nan_to_num(0, 0, 0).numpy(), unit_count).astype(float)


def _choose_sample_count(graph: DependencyGraph, batch: Batch) -> int:
    token_count = max((t.numel() for t in list_tensors(batch.inputs) if not t.is_floating_point()), default=1)
    macs = sum(prod(map(len, term)) for link in graph.trace.op_contexts for term in link.macs)
    sample_count = np.clip(_TUNING.token_count * len(batch) / max(token_count, 1), *_TUNING.sample_range)
    return int(max(sample_count, _TUNING.mac_budget * len(graph.trace.batch) / max(macs, 1)))


def _has_attention(graph: DependencyGraph) -> bool:
    """Whether activations are contracted with one another."""
    return any(
        link.macs and not any(find_source_names(value) for value in link.op.inputs if not value.from_input)
        for link in graph.trace.op_contexts
    )


def _rescale_curves(graph: DependencyGraph, curves: list[FloatArray], sites: list[_SiteEntry]) -> list[FloatArray]:
    layers = [link.op.index for link in graph.trace.op_contexts if link.macs]
    depths: defaultdict[int, list[float]] = defaultdict(list)
    for site in sites:
        depth = np.searchsorted(layers, site.op_index, "right") / max(len(layers), 1)
        for group in np.unique(graph.units.group_of[site.units]):
            depths[group].append(float(depth))
    # Attention makes error propagation strongly nonlinear, so depth is ignored in a model that has any.
    penalty = 1.0 if _has_attention(graph) else _TUNING.depth_penalty
    # A group that no site reads, such as one in a training-only head, has an unknown loss rather than none.
    fallback = penalty * max((curve[0] for curve in curves), default=0.0)
    return [
        curve * penalty ** np.mean(depths[group]) if group in depths else fallback * np.linspace(1, 0, len(curve)) ** 2
        for group, curve in enumerate(curves)
    ]


class _Ranker:
    """Ranks a part of a group as soon as all of its sites are measured, which frees their matrices."""

    def __init__(self, graph: DependencyGraph, sites: list[_SiteEntry], order: FloatArray | None) -> None:
        self._graph, self._order = graph, order
        self.parts, self.owners = split_groups(graph.units, (site.units for site in sites if site.layer_key))
        self._pending_counts = Counter(part for site in sites for part in self.list_parts(site))
        self._fixed_costs = np.zeros(len(graph.units.group_of))
        self._consumers: defaultdict[int, list[Consumer]] = defaultdict(list)
        self.ranked: dict[int, tuple[IntArray, FloatArray]] = {}

    def list_parts(self, entry: _SiteEntry) -> list[int]:
        return np.unique(self.parts.group_of[entry.units[entry.units > 0]]).tolist()

    def rank_part(self, part: int) -> tuple[IntArray, FloatArray]:
        if part not in self.ranked:
            consumers = self._consumers.pop(part, [])
            self.ranked[part] = eliminate_units(self.parts.groups[part], consumers, self._fixed_costs, self._order)
        return self.ranked[part]

    def _add_consumers(self, key: LayerKey, site: LayerSite, units: IntArray, runner: LayerwiseRunner) -> None:
        if not (layer_batches := runner.advance_to_layer(key, sum(map(len, runner.batch_indices)))):
            return
        centred = find_epilogue(self._graph.trace.tape, self._graph.layers[key]).offset is not None
        matrix, weighting = layer_batches[0][1][0].get_matrix()[0], site.outputs.compute_weighting()
        for chunk in split_features(site.channels):
            inputs = LayerInputs(runner, layer_batches, site, chunk)
            for part, consumer in inputs.create_consumers(self.parts, units, matrix, weighting, centred):
                self._consumers[part].append(consumer)

    def rank_segment(
        self, backward_pass: BackwardPass, segment: Segment, entries: list[_SiteEntry], runner: LayerwiseRunner
    ) -> None:
        # The fixed costs come first, since a layer may complete a part.
        sites = [(entry, entry.create_site()) for entry in sorted(entries, key=lambda item: bool(item.layer_key))]
        backward_pass.measure_segment(segment, [site for _, site in sites])
        for entry, site in track_progress(sites, "Ranking channels"):
            site.reduce_across_ranks()
            if isinstance(site, LayerSite) and entry.layer_key:
                self._add_consumers(entry.layer_key, site, entry.units, runner)
            else:
                self._fixed_costs += _compute_unit_costs(site.compute_effects(), entry.units, len(self._fixed_costs))
            self._pending_counts.subtract(parts := self.list_parts(entry))
            for part in (part for part in parts if not self._pending_counts[part]):
                self.rank_part(part)


def rank_second_order(
    graph: DependencyGraph,
    tapes: TapeCache,
    batches: Sequence[Batch],
    seed: int,
    order: FloatArray | None = None,
    journal: Journal | None = None,
) -> Ranking:
    """Rank the units. Given another method's scores as `order`, only predict the loss of pruning in that order.

    `journal` records the progress after each block of a streamed model.
    """
    subset, journal = take_leading_batches(batches, _choose_sample_count(graph, batches[0])), journal or Journal()
    entries, backward_pass = list(_find_sites(graph, subset)), BackwardPass(tapes, subset, seed)
    ranker = _Ranker(graph, entries, order)
    ranker.ranked = journal.load_snapshot("partial-ranking", "") or {}
    entries_left = [entry for entry in entries if not ranker.ranked.keys() >= set(ranker.list_parts(entry))]
    for index, segment in enumerate(backward_pass.segments):
        op_range, runner = (
            segment.get_op_range(graph.trace.tape),
            LayerwiseRunner([segment.tapes], subset, seed + index),
        )
        ranker.rank_segment(backward_pass, segment, [e for e in entries_left if e.op_index in op_range], runner)
        if segment.start is not None:
            journal.save_snapshot("partial-ranking", "", ranker.ranked)
    scores, curves = np.zeros(len(graph.units.group_of)), [np.zeros(group.size + 1) for group in graph.units.groups]
    for part, owner in enumerate(ranker.owners):
        units, curve = ranker.rank_part(part)
        scores[units] = np.arange(len(units))
        curves[owner] += curve
    return Ranking(scores, _rescale_curves(graph, curves, entries))
