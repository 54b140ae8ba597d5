"""Running the model at many widths without building a model for each."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from secateur.calibration.batch_source import BatchSource
from secateur.core.arithmetic import use_low_precision
from secateur.core.batch import Batch
from secateur.core.models import copy_model, get_state, preserve_model_state
from secateur.cost.counts import FloatArray
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.epilogue import find_epilogue
from secateur.graph.layers import find_single_layer_modules
from secateur.graph.surgery import get_kept_indices, slice_tensor, write_sizes
from secateur.graph.units import BoolArray, IntArray
from secateur.recovery.adam import DEFAULT_RATE, ScaledAdam
from secateur.recovery.batchnorm import adapt_batchnorm
from secateur.recovery.moments import OutputMatcher, Statistics
from secateur.recovery.repair import find_affected_layers
from secateur.recovery.settings import Training
from secateur.recovery.training import Trainer
from secateur.search.batchnorm_folding import FoldedBatchNorm, find_foldable_pairs

_BATCHNORM_LEARNING_RATE = 0.02


class SubnetworkRunner:
    """One scratch copy of the model, whose tensors are swapped for each candidate's slices."""

    def __init__(
        self, graph: DependencyGraph, scores: FloatArray, adaptation: Sequence[Batch], scoring: Sequence[Batch]
    ) -> None:
        self.graph, self.scores, self.adaptation_batches, self.scoring_batches = graph, scores, adaptation, scoring
        self.scratch_model = copy_model(graph.model)
        self.dense, self.tensors = get_state(graph.model), get_state(self.scratch_model)
        tape = graph.trace.tape
        self.has_batchnorm = any(op.family == "batch_norm" and op.arguments["running_mean"] for op in tape.ops)
        self.pairs = find_foldable_pairs(tape)
        self.matched_layers = {} if self.has_batchnorm else find_single_layer_modules(graph.model, tape, graph.layers)
        with preserve_model_state(self.scratch_model):
            matcher = self._create_matcher(self.matched_layers)
            self.targets = matcher.measure_statistics(adaptation if self.matched_layers else [], {})
            self.dense_outputs = self._run_scoring_batches()

    def _create_matcher(self, modules: Iterable[str]) -> OutputMatcher:
        layers = {name: self.graph.layers[self.matched_layers[name]] for name in modules}
        dims = {name: (layer.output_dim or 0) - len(layer.op.outputs[0].shape) for name, layer in layers.items()}
        linear = {name for name, layer in layers.items() if find_epilogue(self.graph.trace.tape, layer).stays_linear}
        return OutputMatcher(self.scratch_model, dims, linear)

    def _run_scoring_batches(self) -> list[Any]:
        return [batch.run_model(self.scratch_model) for batch in self.scoring_batches]

    def _load_widths(self, widths: IntArray, copies_weights: bool = False) -> BoolArray:
        keep_mask = self.graph.units.compute_keep_mask(widths, self.scores)
        for name, tensor in self.tensors.items():
            sliced = slice_tensor(self.dense[name].data, get_kept_indices(self.graph.propagator.state[name], keep_mask))
            is_shared = sliced.data_ptr() == self.dense[name].data_ptr()
            is_modified = copies_weights or not isinstance(tensor, nn.Parameter)
            tensor.data = sliced.clone() if is_shared and is_modified else sliced
        sizes = {attribute: int(keep_mask[axis].sum()) for attribute, axis in self.graph.bindings.items()}
        write_sizes(self.scratch_model, sizes)
        return keep_mask

    def _slice_targets(self, name: str, keep_mask: BoolArray) -> Statistics:
        layer = self.graph.layers[self.matched_layers[name]]
        axis = self.graph.propagator.get_value_axes(layer.op.outputs[0])[layer.output_dim or 0]
        kept = get_kept_indices([axis], keep_mask)
        mean, deviation = self.targets[name]
        return slice_tensor(mean, kept), slice_tensor(deviation, kept)

    def _train(self, batches: Sequence[Batch], steps: int, seed: int) -> None:
        """Fine-tune on the labels or, if there are none, on the dense outputs."""
        has_labels = all(batch.class_labels is not None for batch in batches)
        rate = _BATCHNORM_LEARNING_RATE if self.has_batchnorm else DEFAULT_RATE
        settings = Training(
            optimizer=lambda _: ScaledAdam(self.scratch_model, rate, orthogonal=False),
            outputs=float(not has_labels),
            task=1,
            augment=False,
            train_mode=True,
            mixed_precision=False,
        )
        trainer = Trainer(self.graph.model, BatchSource.from_batches(batches), settings, seed)
        trainer.train_model(self.scratch_model, steps)

    def compute_outputs(
        self, widths: IntArray, adapt: bool = True, batches: Sequence[Batch] = (), steps: int = 0, seed: int = 0
    ) -> list[Any]:
        """The scoring batches' outputs, after `steps` of training on `batches` and then, if `adapt`, adaptation."""
        model, keep_mask = self.scratch_model, self._load_widths(widths, copies_weights=steps > 0)
        if steps:
            self._train(batches, steps, seed)
        if self.has_batchnorm:
            with use_low_precision(model):
                adapt_batchnorm(model, self.adaptation_batches if adapt else [])
            with preserve_model_state(model), FoldedBatchNorm(self.pairs, self.tensors), use_low_precision(model):
                return self._run_scoring_batches()
        with preserve_model_state(model), use_low_precision(model):
            if not adapt or steps:
                return self._run_scoring_batches()
            affected = find_affected_layers(self.graph, self.graph.layers, keep_mask)
            names = [name for name, key in self.matched_layers.items() if key in affected and name in self.targets]
            targets = {name: self._slice_targets(name, keep_mask) for name in names}
            matcher = self._create_matcher(targets)
            with matcher.match_statistics(targets, matcher.measure_statistics(self.adaptation_batches, targets)):
                return self._run_scoring_batches()
