"""The final measurements of a candidate, as a report."""

import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from secateur.config import Budgets
from secateur.context import PruningContext
from secateur.core.batching import run_forward, take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.core.streaming import get_streamer
from secateur.evaluation.agreement import measure_agreement
from secateur.evaluation.class_losses import find_worst_classes
from secateur.evaluation.confidence import compute_drop_interval
from secateur.evaluation.scoring import compute_drop
from secateur.pipeline.artifacts import get_artifact
from secateur.pipeline.latency_search import LatencySearch
from secateur.pipeline.text_data import compare_generations
from secateur.report import graph_summary
from secateur.report.records import ModelStatistics, Report
from secateur.structures.protocol import Candidate, Pruner
from secateur.targets.protocol import Artifact
from secateur.targets.retokenized import RetokenizedArtifact

_IN_SAMPLE_COUNT = 32


def measure_held_out_agreement(context: PruningContext, artifact: Artifact) -> dict[str, Any]:
    calibration = context.calibration
    batches = calibration.held_out_batches or take_leading_batches(reversed(calibration.batches), _IN_SAMPLE_COUNT)
    is_held_out = bool(calibration.held_out_batches) and not calibration.is_trained_on
    if artifact.file and artifact.file.restrictions:  # it may accept no other shape
        batches, is_held_out = [calibration.first_batch], False
    runners = partial(run_forward, context.dense_model), artifact.run_batch
    kept_classes = artifact.builder.kept_classes if isinstance(artifact, RetokenizedArtifact) else None
    agreement = get_distributed_context().run_on_main_rank(lambda: measure_agreement(*runners, batches, kept_classes))
    return agreement | {"samples": sum(map(len, batches)), "held_out": is_held_out}


def _collect_statistics(
    artifact: Artifact, costs: Mapping[str, float], latency_ms: float | None, scores: Mapping[str, float]
) -> ModelStatistics:
    costs = {**costs, "bytes": artifact.file.byte_count} if artifact.file else costs
    return ModelStatistics.from_costs(costs, latency_ms=latency_ms, **scores)


def build_report(context: PruningContext, pruner: Pruner, candidate: Candidate, budgets: Budgets) -> Report:
    config, graph, latency_search = context.config, candidate.graph, LatencySearch(context, pruner)
    original, unpruned, artifact = context.builder.original, context.builder.unpruned, get_artifact(candidate)
    scores: defaultdict[Artifact, dict[str, float]] = defaultdict(dict)
    metrics, classes = {}, []
    for split, evaluator in context.evaluators.items():
        dense, quantized, pruned = evaluator.score_artifacts(original, unpruned, artifact)
        for item, score in (original, dense), (unpruned, quantized), (artifact, pruned):
            scores[item][f"{split}_score"] = score.value
        metrics[split] = {
            "name": dense.metric.name,
            "samples": dense.sample_count,
            "drop": compute_drop(dense, pruned),
            "interval": compute_drop_interval(dense, pruned),
            "used_for_selection": split == "val" and (context.is_sweep or config.selects_on_validation),
        }
        classes = find_worst_classes(evaluator.class_names, dense, pruned)
    timings = latency_search.complete_timings(candidate)
    latency, phases = timings["latency"], {"prefill": "latency", "decode": "decode"} if "decode" in timings else {}
    return Report(
        model=type(context.dense_model).__name__,
        groups=graph_summary.describe_groups(graph, candidate.widths) if graph else [],
        frozen=graph_summary.describe_unprunable_layers(graph) if graph else [],
        before=_collect_statistics(original, pruner.dense_costs, latency.before_ms, scores[original]),
        after=_collect_statistics(artifact, candidate.costs, latency.after_ms, scores[artifact]),
        quantized=None
        if unpruned is original
        else _collect_statistics(unpruned, pruner.dense_costs, latency.quantized_ms, scores[unpruned]),
        quantization={"quantize": config.target.quantize, **artifact.details} if config.target.quantize else {},
        generations=compare_generations(context, candidate),
        budget=budgets.keywords,
        recover=config.recover,
        samples=context.calibration.sample_count,
        latency_batch=len(latency_search.get_timed_batch(candidate)),
        agreement=measure_held_out_agreement(context, artifact),
        metrics=metrics,
        classes=classes,
        speed={
            "runtime": config.target.name,
            "device": context.workloads["latency"].table.machine.device,
            "speedup": latency.before_ms / latency.after_ms,
            "predicted": not latency_search.is_local,
            **({"streamed": True} if get_streamer() and config.target.is_eager else {}),
            "table_ms": candidate.costs.get("latency"),
            "phases": {
                phase: {key: value for key, value in vars(timings[name]).items() if value is not None}
                for phase, name in phases.items()
            },
        },
        dropped=[] if config.reductions else list(candidate.removals.modules),
        seconds=time.perf_counter() - context.start_time,
        **candidate.sections,
    )
