"""Proxy scores for width vectors, and selection of the proxy that best predicts the score after training."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np

from secateur.core.batch import Batch
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import ModelError
from secateur.core.journal import Journal
from secateur.core.models import get_device
from secateur.core.progress import track_progress
from secateur.graph.units import IntArray
from secateur.search.stacked import compute_stacked_outputs, is_masking_exact
from secateur.search.subnetworks import SubnetworkRunner
from secateur.tasks.metrics import BatchMetric, compute_divergence, get_metric_name

type Fitness = str | Callable[[Any, Any], float]
NAMED_FITNESSES = "accuracy", "loss", "divergence"
_STACK_SIZE = 8


def replace_nonfinite(value: float) -> float:
    return value if math.isfinite(value) else -math.inf


class FitnessEvaluator:
    """Scores width vectors under several metrics at once, each oriented so that higher is better."""

    def __init__(
        self,
        candidates: SubnetworkRunner,
        metrics: Sequence[Fitness],
        journal: Journal,
        training_batches: Sequence[Batch],
        steps: int,
        seed: int,
    ) -> None:
        self.runner, self.journal, self.training_batches = candidates, journal, training_batches
        self.steps, self.seed = steps, seed
        self.metrics = {get_metric_name(metric): metric for metric in metrics}
        self.has_labels = all(batch.class_labels is not None for batch in candidates.scoring_batches)
        on_gpu = get_device(candidates.graph.model).type == "cuda"
        self.uses_vmap = on_gpu and candidates.has_batchnorm and not steps and is_masking_exact(candidates.graph)
        self.chunk_size = _STACK_SIZE if self.uses_vmap else 1

    def _score_batch(self, metric: Fitness, outputs: Any, index: int) -> float:
        batch = self.runner.scoring_batches[index]
        if not isinstance(metric, str):
            return BatchMetric(metric, "fitness").score_batch(outputs, batch)
        if metric == "divergence":
            return -float(compute_divergence(outputs, self.runner.dense_outputs[index], batch))
        if metric == "loss":
            return -float(batch.task.compute_loss(outputs, batch))
        scores, labels, _ = batch.task.align_labels(outputs, batch)
        return float((scores.argmax(1) == labels).float().mean()) if scores.isfinite().all() else math.nan

    def _score_outputs(self, outputs: list[Any] | None, metrics: Mapping[str, Fitness]) -> dict[str, float]:
        if outputs is None:
            return dict.fromkeys(metrics, -math.inf)
        sizes = list(map(len, self.runner.scoring_batches))
        scores = {name: [self._score_batch(m, o, i) for i, o in enumerate(outputs)] for name, m in metrics.items()}
        return {name: replace_nonfinite(float(np.average(values, weights=sizes))) for name, values in scores.items()}

    def _score_cached(
        self,
        kind: str,
        population: Sequence[IntArray],
        run: Callable[[Sequence[IntArray]], Iterable[list[Any] | None]],
        metrics: Mapping[str, Fitness],
        chunk_size: int = 1,
    ) -> list[dict[str, float]]:
        keys, results = [f"{kind} {' '.join(map(str, widths))}" for widths in population], self.journal.results
        unscored = {key: widths for key, widths in zip(keys, population, strict=True) if key not in results}
        distributed = get_distributed_context()
        chunks = list(batched(unscored, chunk_size * distributed.size, strict=False))
        for chunk in track_progress(chunks, "Training reference models") if kind == "trained" else chunks:
            scores = distributed.map_across_ranks(
                lambda shard: [self._score_outputs(outputs, metrics) for outputs in run(shard)],
                [unscored[k] for k in chunk],
            )
            self.journal.record_results(dict(zip(chunk, scores, strict=True)))
        return [results[key] for key in keys]

    def _compute_adapted_outputs(self, population: Sequence[IntArray]) -> list[list[Any]]:
        if self.uses_vmap:
            try:
                return compute_stacked_outputs(self.runner, population)
            except RuntimeError, ValueError:  # an operator that vmap cannot batch, or too little memory
                self.uses_vmap = False
        return [
            self.runner.compute_outputs(widths, True, self.runner.adaptation_batches, self.steps, self.seed)
            for widths in population
        ]

    def score_adapted(self, population: Sequence[IntArray]) -> list[dict[str, float]]:
        return self._score_cached("adapted", population, self._compute_adapted_outputs, self.metrics, self.chunk_size)

    def score_unadapted(self, population: Sequence[IntArray]) -> list[dict[str, float]]:
        return self._score_cached(
            "cut", population, lambda shard: [self.runner.compute_outputs(shard[0], adapt=False)], self.metrics
        )

    @property
    def reference_metric(self) -> str:
        return "accuracy" if self.has_labels else "divergence"

    def score_trained(self, population: Sequence[IntArray], steps: int) -> list[float]:
        def train_individual(shard: Sequence[IntArray]) -> list[list[Any] | None]:
            try:
                return [self.runner.compute_outputs(shard[0], True, self.training_batches, steps, self.seed)]
            except ModelError:  # the training diverged
                return [None]

        rows = self._score_cached("trained", population, train_individual, {"reference": self.reference_metric})
        return [row["reference"] for row in rows]


def compute_correlations(proxy: Sequence[float], reference: Sequence[float]) -> dict[str, float]:
    """Correlations over the pairs of finite scores. NaN if `proxy` or `reference` is constant."""
    from scipy import stats  # most of a second to import, and few runs need it

    pairs = np.array([pair for pair in zip(proxy, reference, strict=True) if np.isfinite(pair).all()]).reshape(-1, 2)
    if len(pairs) < 3 or not np.ptp(pairs, axis=0).all():
        return {"pearson": math.nan, "kendall": math.nan}
    pearson, kendall = stats.pearsonr(*pairs.T), stats.kendalltau(*pairs.T)
    return {"pearson": float(pearson.statistic), "kendall": float(kendall.statistic)}


def select_fitness(evaluator: FitnessEvaluator, widths: Sequence[IntArray], steps: int) -> tuple[str, dict[str, Any]]:
    """The metric with the highest mean of the Pearson and Kendall coefficients, and the report's "selection"."""
    reference = evaluator.score_trained(widths, steps)
    proxy, unadapted = evaluator.score_adapted(widths), evaluator.score_unadapted(widths)
    evidence: dict[str, Any] = {}
    for name in evaluator.metrics:
        scores = [row[name] for row in proxy]
        without = compute_correlations([row[name] for row in unadapted], reference)
        evidence[name] = compute_correlations(scores, reference) | {"scores": scores, "without_adaptation": without}
    best = max(evidence, key=lambda name: replace_nonfinite(evidence[name]["pearson"] + evidence[name]["kendall"]))
    return best, {"reference": evaluator.reference_metric, "reference_scores": reference, "metrics": evidence}
