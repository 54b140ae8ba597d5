"""Least-squares reconstruction: refit each layer, in execution order, from the pruned inputs to the dense outputs."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil

import torch
from torch import nn

from secateur.core.batch import Batch
from secateur.core.distributed import get_distributed_context
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.journal import Journal
from secateur.core.progress import track_progress
from secateur.core.streaming import get_streamer
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.epilogue import find_epilogue
from secateur.graph.layers import MAX_WIDTH, ExpertLayer, Layer, LayerKey, find_source_names, get_weight_identity
from secateur.graph.layerwise import LayerwiseRunner, PausedReplay
from secateur.graph.record import Rename
from secateur.graph.surgery import KeptIndices, get_kept_indices
from secateur.graph.tape import Value
from secateur.graph.tape_cache import TapeCache
from secateur.graph.units import BoolArray
from secateur.importance.position_weights import PositionWeights
from secateur.recovery.layer_fits import TUNING, ExpertFit, LayerFit
from secateur.recovery.regression import Sparsifier
from secateur.recovery.tied_outputs import find_input_gains, refit_input_gains


@dataclass(frozen=True)
class Removals:
    """What a pruned model lacks besides channels, by the names of the dense model."""

    modules: Sequence[str] = ()
    experts: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The kept experts, for each tensor that has lost some."""
    rename: Rename = str


def find_affected_layers(
    graph: DependencyGraph, layers: dict[LayerKey, Layer], keep_mask: BoolArray, modules: Collection[str] = ()
) -> dict[LayerKey, Layer]:
    """The layers whose kept outputs change under `keep_mask`, or because `modules` have changed."""
    changed: set[Value] = set()
    for link in graph.trace.op_contexts:
        mixed = (
            link.get_axes(fold.operand)[fold.dim] if fold.block_axis is None else fold.block_axis
            for fold in link.reductions
        )
        is_affected = changed.intersection(link.op.inputs) or any(name in modules for name in link.op.scope)
        if is_affected or not all(keep_mask[axis].all() for axis in mixed):
            changed.update(link.op.outputs)
    return {key: layer for key, layer in layers.items() if layer.op.outputs[0] in changed}


NO_REMOVALS = Removals()


class _Repair:
    """With a working directory, a streamed model's refitted tensors are stored, so that a rerun skips them."""

    def __init__(
        self,
        graph: DependencyGraph,
        models: Sequence[TapeCache],
        keep_mask: BoolArray,
        batches: Sequence[Batch],
        seed: int,
        removals: Removals,
        journal: Journal,
    ) -> None:
        self.graph, self.models, self.keep_mask, self.batches, self.seed = graph, models, keep_mask, batches, seed
        self.removals, self.journal = removals, journal if get_streamer() else Journal()
        shapes = [tuple(tensor.shape) for tensor in models[1].state.values()]
        self._tag = compute_fingerprint([keep_mask.tobytes(), shapes, removals.modules, removals.experts, len(batches)])

    def _get_kept_experts(self, layer: Layer) -> Sequence[int] | None:
        return next(filter(None, map(self.removals.experts.get, find_source_names(layer.weight))), None)

    def _count_samples(self, layers: Collection[Layer]) -> int:
        """All layers use the largest sample count that any needs, since those samples pass through all of them."""
        max_ratio = max(layer.width * layer.expert_count / layer.rows for layer in layers)
        max_ratio *= self.graph.trace.batch.element_count
        per_element = sum(map(len, self.batches)) / sum(batch.element_count for batch in self.batches)
        return max(TUNING.min_samples, ceil(TUNING.rows_per_feature * max_ratio * per_element))

    def _store_tensors(self, name: str, paused: PausedReplay) -> None:
        values = paused.layer.weight, find_epilogue(paused.replay.tape, paused.layer).offset
        names = {source for value in values if value for source in find_source_names(value)}
        self.journal.save_snapshot(name, self._tag, {source: paused.replay.state[source] for source in names})

    def _restore_tensors(self, name: str) -> bool:
        if self.journal.path is None or not (tensors := self.journal.load_snapshot(name, self._tag)):
            return False
        for source, tensor in tensors.items():
            self.models[1].state[source].copy_(tensor)
        return True

    def refit_layers(
        self,
        layers: dict[LayerKey, Layer],
        teacher_forced: bool,
        sparsifiers: Mapping[LayerKey, Sparsifier],
        position_weights: Callable[[], PositionWeights],
    ) -> None:
        runner, sample_count = (
            LayerwiseRunner(self.models, self.batches, self.seed),
            self._count_samples(layers.values()),
        )
        last_uses = {get_weight_identity(layer.weight): layer for layer in layers.values()}
        fits: dict[Hashable, LayerFit | ExpertFit] = {}
        for key, layer in track_progress(layers.items(), "Repairing layers"):
            last_use = last_uses[weight := get_weight_identity(layer.weight)]
            if self._restore_tensors(snapshot_name := f"repair-{last_use.op.index}-{key[1]}"):
                runner.layer_count += 1
                continue
            if isinstance(layer, ExpertLayer):
                experts = self._get_kept_experts(layer) or range(layer.expert_count)
                fit = fits.setdefault(weight, ExpertFit(self.graph, self.keep_mask, runner, experts))
            else:
                fit = fits.setdefault(weight, LayerFit(self.graph, self.keep_mask, runner, teacher_forced))
            if layer_batches := runner.advance_to_layer(key, sample_count):
                fit.add_batches(layer, layer_batches, position_weights().get(key))
            if layer is last_use and fits.pop(weight).reduce_across_ranks():
                fit.update_weight(sparsifiers.get(key))
                for _, (_, paused) in layer_batches:
                    paused.refresh_weight()
                if self.journal.path is not None:
                    self._store_tensors(snapshot_name, fit.paused)

    def get_kept_channels(self, layer: Layer) -> KeptIndices:
        axes = self.graph.propagator.get_value_axes(layer.input)
        return get_kept_indices([axes[dim] for dim in layer.dims], self.keep_mask)

    def is_refittable(self, layer: Layer) -> bool:
        """A router that has lost experts keeps its rows, and so its ranking of the others."""
        is_router = self._get_kept_experts(layer) is not None and not isinstance(layer, ExpertLayer)
        return not is_router and not set(self.removals.modules) & set(layer.op.scope)

    def refit_tied_output(self, key: LayerKey, layer: Layer) -> None:
        trace = self.graph.trace
        outputs = ((name, torch.empty(value.shape, device="meta")) for name, value in trace.tape.outputs)
        has_logits = any(trace.batch.task.is_logits(*output) for output in outputs)
        if has_logits and self.get_kept_channels(layer) and find_input_gains(trace.tape, layer):
            runner = LayerwiseRunner(self.models, self.batches, self.seed)
            samples_per_row = len(self.graph.trace.batch) / layer.rows
            if layer_batches := runner.advance_to_layer(key, ceil(TUNING.min_rows * samples_per_row / 2)):
                refit_input_gains(runner, layer_batches, self.models[1].state)


@torch.no_grad()
def repair_model(
    graph: DependencyGraph,
    dense: TapeCache,
    pruned: nn.Module,
    keep_mask: BoolArray,
    batches: Sequence[Batch],
    seed: int,
    removals: Removals = NO_REMOVALS,
    sparsifiers: Mapping[LayerKey, Sparsifier] | None = None,
    position_weights: Callable[[], PositionWeights] = dict,
    journal: Journal | None = None,
) -> None:
    """Refit, in place, every layer of `pruned` whose outputs pruning has changed.

    The layers in `sparsifiers` are made sparse as they are refitted.
    """
    sparsifiers, layers = sparsifiers or {}, graph.refittable_layers
    last_key = next(reversed(graph.layers), None)
    models = [dense, TapeCache(pruned, removals.rename)]
    repair = _Repair(graph, models, keep_mask, batches, seed, removals, journal or Journal())
    use_counts = Counter(get_weight_identity(layer.weight) for layer in layers.values())
    changed_modules = {*removals.modules, *(layers[key].op.module for key in sparsifiers)}
    changed_modules |= {name.rpartition(".")[0] for name in removals.experts}
    affected = {
        key: layer
        for key, layer in find_affected_layers(graph, layers, keep_mask, changed_modules).items()
        # Refitting a vocabulary's logits is slow, and gains nothing unless their own inputs are pruned.
        if repair.is_refittable(layer)
        and (key != last_key or layer.outputs <= MAX_WIDTH or key in sparsifiers or repair.get_kept_channels(layer))
    }
    # A weight that runs several times, or on its own output, cannot be refitted between its uses.
    # Experts are teacher-forced as well, since the order of their rows depends on the routing.
    forced = {
        key: layer
        for key, layer in affected.items()
        if use_counts[get_weight_identity(layer.weight)] > 1
        or layer.input.producer is layer.op
        or isinstance(layer, ExpertLayer)
    }
    sequential = {key: layer for key, layer in affected.items() if key not in forced}
    for subset in filter(None, [forced, sequential]):
        repair.refit_layers(subset, subset is forced, sparsifiers, position_weights)
    if last_key is not None and last_key not in layers:
        repair.refit_tied_output(last_key, graph.layers[last_key])
    get_distributed_context().broadcast_model_state(pruned)
