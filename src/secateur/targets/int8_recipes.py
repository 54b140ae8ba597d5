"""Choosing the recipe of an int8 file, by measuring the files that the candidates give."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import take_leading_batches
from secateur.core.errors import ModelError
from secateur.core.nested import list_named_tensors, list_tensors
from secateur.core.settings import CPU
from secateur.export.fusion import optimize_graph
from secateur.export.onnx import wrap_export_errors
from secateur.export.session import save_graph
from secateur.export.timing import measure_interleaved
from secateur.graph.output_comparison import compute_output_error
from secateur.quantization.activations import Feeds
from secateur.quantization.conversion import insert_integer_operators
from secateur.quantization.int8 import CalibratedGraph, RoundedGraph
from secateur.quantization.noise import Sensitivities
from secateur.quantization.recipe import Recipe
from secateur.targets.onnx_artifacts import OnnxArtifact
from secateur.targets.protocol import Artifact, BuildInputs
from secateur.tasks.metrics import MAX_DIVERGENCE, compute_divergence


@dataclass(frozen=True)
class Int8Tuning:
    calibration_macs: float = 2.5e11
    sample_range: tuple[int, int] = 16, 256
    """A larger model has more rows in each sample, so it is calibrated on fewer."""
    gradient_fraction: float = 0.125
    scored_fraction: float = 0.5
    """Of the calibration samples, how many give the sensitivities, and how many others give the divergence."""
    accepted_divergence: float = 0.02
    """About a quarter of a point of accuracy. Below it, no speed is traded for accuracy."""
    error_weight: float = 10.0
    """Of a relative squared error against a KL divergence, so that the above is an error of 4.5%."""
    min_improvement: float = 0.7
    """A slower recipe must leave at most this fraction of the divergence."""
    min_product_fraction: float = 0.25
    """With fewer of the MACs in matrix products, their mode does not affect the speed."""
    min_static_speedup: float = 1.03
    """Static ranges can clip unseen data, so they must be faster by more than the timing noise."""


_TUNING = Int8Tuning()


def _quantize_other_graph(
    batches: Sequence[Batch],
    sensitivities: Sensitivities,
    recipe: Recipe,
    path: Path,
    list_feeds: Callable[[Batch], Iterable[Feeds]],
) -> None:
    """For graphs with a key-value cache. Their steps differ in range, so the products are always dynamic."""
    recipe, calibration = (
        recipe.model_copy(update={"mode": "dynamic"}),
        [feeds for batch in batches for feeds in list_feeds(batch)],
    )
    rounded = CalibratedGraph(optimize_graph(path, fuses_attention=False), calibration, sensitivities).round_graph(
        recipe
    )
    save_graph(insert_integer_operators(rounded.model, recipe, rounded.ranges), path)


def _compute_output_divergence(key: str, actual: Tensor, expected: Tensor, batch: Batch) -> float:
    is_logits, is_finite = batch.task.is_logits(key, expected), expected.isfinite()
    actual, expected = (tensor.where(is_finite, -1e4 * is_logits) for tensor in (actual, expected))
    divergence = float(compute_divergence({key: actual}, {key: expected}, batch).nan_to_num(torch.inf))
    if not is_logits:
        return divergence * _TUNING.error_weight
    # An unnamed matrix may hold embeddings, whose errors a softmax would hide.
    return divergence if key.endswith("logits") else max(divergence, compute_output_error(actual, expected) ** 2)


def _compute_worst_divergence(outputs: Any, expected_outputs: Any, batch: Batch) -> float:
    """Over all floating-point outputs, since a detector's boxes matter as much as its class scores."""
    pairs = zip(list_named_tensors(outputs), list_tensors(expected_outputs), strict=True)
    divergences = (
        _compute_output_divergence(key, actual, expected, batch)
        for (key, actual), expected in pairs
        if expected.is_floating_point() and expected.numel() and actual.shape == expected.shape
    )
    return max(divergences, default=0.0)


def _get_divergence(artifact: Artifact) -> float:
    return artifact.details["divergence"]


class _Quantization:
    """The int8 files that can be made from one float file."""

    def __init__(self, inputs: BuildInputs, model: nn.Module, source: OnnxArtifact) -> None:
        self._inputs, self._source = inputs, source
        calibration, (low, high) = inputs.calibration, _TUNING.sample_range
        count = min(max(ceil(_TUNING.calibration_macs / max(inputs.macs_per_sample, 1)), low), high)
        batches = [calibration.first_batch] if source.file.restrictions else calibration.drawn_batches
        self._batches = take_leading_batches(batches, count)
        self._scored_batches = take_leading_batches(reversed(batches), ceil(count * _TUNING.scored_fraction))
        self._expected = [source.run_batch(batch) for batch in self._scored_batches]
        self._gradient_batches = take_leading_batches(batches, ceil(count * _TUNING.gradient_fraction))
        self._sensitivities = inputs.measure_sensitivities(model, self._gradient_batches)
        feeds = [source.build_feeds(batch) for batch in self._batches]
        self._graph = CalibratedGraph(source.file.load_graph(), feeds, self._sensitivities)
        self._rounded: tuple[Recipe, RoundedGraph] | None = None

    def _measure_divergence(self, artifact: Artifact) -> float:
        divergences = [
            _compute_worst_divergence(artifact.run_batch(batch), expected, batch)
            for batch, expected in zip(self._scored_batches, self._expected, strict=True)
        ]
        return fmean(divergences, list(map(len, self._scored_batches)))

    def build_artifact(self, recipe: Recipe) -> OnnxArtifact:
        key = recipe.model_copy(update={"mode": "dynamic"})  # rounding does not depend on the mode
        if self._rounded is None or self._rounded[0] != key:
            self._rounded = key, self._graph.round_graph(recipe)
        rounded = self._rounded[1]
        artifact = self._source.replace_graph(insert_integer_operators(rounded.model, recipe, rounded.ranges))
        quantize_graph = partial(_quantize_other_graph, self._gradient_batches, self._sensitivities, recipe)
        details = recipe.model_dump(mode="json")
        artifact = replace(artifact, file=replace(artifact.file, quantize_graph=quantize_graph), details=details)
        details["divergence"] = self._measure_divergence(artifact)
        return artifact

    def improve_accuracy(self, fastest: OnnxArtifact) -> OnnxArtifact:
        """`fastest`, unless it loses too much and a slower recipe measurably loses less."""
        recipe, divergence = Recipe.from_details(fastest.details), _get_divergence(fastest)
        if divergence <= _TUNING.accepted_divergence:
            return fastest
        # A large divergence understates the noise, since it saturates.
        kept_fraction = _TUNING.accepted_divergence / divergence if divergence < MAX_DIVERGENCE else 0.0
        if (proposal := self._graph.propose_recipe(recipe, kept_fraction)) == recipe:
            return fastest
        slower = self.build_artifact(proposal)
        return slower if _get_divergence(slower) <= _TUNING.min_improvement * divergence else fastest

    def choose_mode(self, dynamic: OnnxArtifact) -> OnnxArtifact:
        """`dynamic`, or its static form if that is more accurate, or faster and accurate enough."""
        if self._graph.product_fraction < _TUNING.min_product_fraction:
            return dynamic
        static = self.build_artifact(Recipe.from_details(dynamic.details | {"mode": "static"}))
        dynamic_divergence, static_divergence = _get_divergence(dynamic), _get_divergence(static)
        if static_divergence > max(dynamic_divergence, _TUNING.accepted_divergence):
            return dynamic
        if (
            dynamic_divergence > _TUNING.accepted_divergence
            and static_divergence <= _TUNING.min_improvement * dynamic_divergence
        ):
            return static
        with ExitStack() as stack:
            batch = self._inputs.calibration.first_batch
            calls = [stack.enter_context(artifact.prepare_call(batch, False)) for artifact in (dynamic, static)]
            times = measure_interleaved(calls, CPU, seconds=0.2, rounds=3)
        return static if (times[:, 0] / times[:, 1]).min() > _TUNING.min_static_speedup else dynamic


def quantize_artifact(
    inputs: BuildInputs, model: nn.Module, source: OnnxArtifact, recipe: Recipe | None, mode: str | None
) -> OnnxArtifact:
    """Quantise `source`, the float file of `model`, by `recipe`. Without one, choose it, and `mode` if that is None."""
    with torch.no_grad(), wrap_export_errors("int8 ONNX"):
        quantization = _Quantization(inputs, model, source)
        artifact = quantization.build_artifact(recipe or Recipe.from_details({"mode": mode or "dynamic"}))
        if recipe is None:
            artifact = quantization.improve_accuracy(artifact)
            artifact = artifact if mode else quantization.choose_mode(artifact)
    if (divergence := _get_divergence(artifact)) > MAX_DIVERGENCE:
        raise ModelError(
            f"In int8, the {'dense' if model is inputs.dense_model else 'pruned'} model diverges from its "
            f"floating-point outputs by {divergence:.3g}, so the file would be unusable. Omit `quantize`."
        )
    return artifact
