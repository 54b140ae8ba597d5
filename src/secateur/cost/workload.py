"""The conditions of a latency measurement: a model, a batch, a target and a phase."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.optimize import nnls
from torch import nn

from secateur.core.batch import Batch
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.models import get_device
from secateur.core.nested import list_tensors
from secateur.cost.counts import FloatArray
from secateur.cost.shapes import LayerShape, get_layer_shape
from secateur.export.timing import measure_interleaved
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.layers import Layer
from secateur.targets.latency_table import LatencyTable
from secateur.targets.protocol import Artifact, Builder, Target


@dataclass(frozen=True)
class WorkloadTuning:
    layer_seconds: float = 0.05
    model_seconds: float = 1.0
    round_count: int = 3
    """A layer is timed briefly, since there are many and the whole-model timings rescale their sum."""
    layer_quantile: float = 0.25
    """Background load only adds time, and there are too few rounds to average it out."""
    prior_weight: float = 0.05
    """Of the prior that a layer is as fast in the model as in isolation, relative to a whole-model timing."""


_TUNING = WorkloadTuning()


@dataclass(frozen=True, eq=False)
class Workload:
    graph: DependencyGraph
    batch: Batch
    builder: Builder
    table: LatencyTable
    decoding: bool = False

    @property
    def device(self) -> torch.device:
        return get_device(self.graph.model)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.table.machine.dtype)

    @cached_property
    def _channels_last(self) -> bool:
        tensors = [*list_tensors(self.batch.inputs), *self.graph.model.parameters()]
        return any(t.ndim == 4 and not t.is_contiguous() and t.stride(1) == 1 for t in tensors)

    def get_layer_shape(self, layer: Layer) -> LayerShape | None:
        if not self.builder.times_layers:
            return None
        repeats = len(self.batch) / len(self.graph.trace.batch)
        return get_layer_shape(layer, repeats, len(self.batch) if self.decoding else None, self._channels_last)

    def _time_runs(
        self, runs: Iterable[tuple[Artifact, Batch]], decoding: bool, seconds: float, rounds: int
    ) -> FloatArray:
        with ExitStack() as stack:
            calls = [stack.enter_context(artifact.prepare_call(batch, decoding)) for artifact, batch in runs]
            times = measure_interleaved(calls, self.device, seconds, rounds)
        return times / self.builder.decoding_step_count if decoding else times

    def time_layers(self, runs: Iterable[tuple[nn.Module, Batch]]) -> list[float]:
        drafts = ((self.builder.build_draft(layer, batch), batch) for layer, batch in runs)
        times = self._time_runs(drafts, False, _TUNING.layer_seconds, _TUNING.round_count)
        return np.quantile(times, _TUNING.layer_quantile, axis=0).tolist()

    def build_draft(self, model: nn.Module) -> Artifact:
        return self.builder.unpruned if model is self.graph.model else self.builder.build_draft(model, self.batch)

    def time_artifacts(self, artifacts: Iterable[Artifact], rounds: int = _TUNING.round_count) -> FloatArray:
        """Milliseconds as (rounds, artifacts)."""
        runs = ((artifact, self.batch) for artifact in artifacts)
        return self._time_runs(runs, self.decoding, _TUNING.model_seconds, rounds)

    def _get_model_key(self, kind: str) -> list[str]:
        return ["model", kind, "decoding" if self.decoding else "forward", compute_fingerprint(self._signature)[:16]]

    @cached_property
    def quantization_speedup(self) -> float:
        """Of the dense model. The table prices quantised layers, while budgets refer to the original model."""
        if self.table.machine.quantize is None:
            return 1.0

        def measure_pair() -> list[float]:
            return np.median(self.time_artifacts([self.builder.original, self.builder.unpruned]), 0).tolist()

        original_ms, quantized_ms = self.table.get_or_measure_latencies(
            self._get_model_key("original"), 2, measure_pair
        )
        return original_ms / quantized_ms

    def fit_coefficients(
        self, kind: str, count: int, build_anchors: Callable[[], Sequence[tuple[nn.Module, float, float]]]
    ) -> FloatArray:
        """Fit a, b and c in latency = a·layers + b·untimed + c, from timings of `count` whole models.

        `build_anchors` returns each model with the sum of its layer latencies and its fraction of the untimed work.
        """

        def measure_anchors() -> list[float]:
            models, layers, untimed = zip(*build_anchors(), strict=True)
            return [*layers, *untimed, *np.median(self.time_artifacts(map(self.build_draft, models)), 0)]

        key = self._get_model_key(kind)
        layers, untimed, times = np.reshape(
            self.table.get_or_measure_latencies(key, 3 * count, measure_anchors), (3, count)
        )
        terms = np.stack([layers, untimed, np.ones(count)], 1) / times[:, None]
        prior = _TUNING.prior_weight
        return nnls(np.vstack([terms, [prior, 0, 0]]), np.append(np.ones(count), prior))[0]

    @property
    def _signature(self) -> object:
        """Equal on two machines for the same model and input shape, whatever their versions of PyTorch."""
        shapes = [tuple(t.shape) for t in (*self.graph.model.parameters(), *list_tensors(self.batch.inputs))]
        return type(self.graph.model).__name__, shapes, self._channels_last


def create_workloads(
    graph: DependencyGraph, batch: Batch, target: Target, builder: Builder, decoding: bool
) -> dict[str, Workload]:
    """Return the workloads by cost name."""
    dtype = next(parameter.dtype for parameter in graph.model.parameters() if parameter.is_floating_point())
    forward = Workload(graph, batch, builder, target.open_latency_table(get_device(graph.model), dtype))
    return {"latency": forward, "decode": replace(forward, decoding=True)} if decoding else {"latency": forward}
