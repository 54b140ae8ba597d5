"""The public entry points."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import nn

from secateur.config import SpeedBudget, Structure, check_choice, parse_config
from secateur.core.batch import Forward, UserMetric
from secateur.core.files import PathLike
from secateur.importance.minkowski import Minkowski
from secateur.pipeline.isolation import isolate_global_state
from secateur.pipeline.profile import check_profile_path, write_profile
from secateur.pipeline.stages import build_context, run_pipeline
from secateur.pipeline.sweep import Sweep, parse_sweep_configs, run_sweep
from secateur.recovery.settings import Training
from secateur.report import graph_summary
from secateur.report.records import Inspection, ModelStatistics
from secateur.result import Result
from secateur.search.curve import Curve
from secateur.search.genetic import Genetic
from secateur.search.threshold import Threshold
from secateur.search.width_grids import Channels
from secateur.targets.registry import TARGETS

type Quantization = Literal["int8", "q8_0", "q4_0", "q4_k_m"] | None


def prune[Model: nn.Module](
    model: Model,
    data: Iterable[Any] | None = None,
    *,
    max_macs: float | None = None,
    max_params: float | None = None,
    max_bytes: float | None = None,
    min_speedup: SpeedBudget = None,
    max_latency_ms: SpeedBudget = None,
    runtime: PathLike = "torch",
    quantize: Quantization = None,
    max_drop: float | None = None,
    metric: str | UserMetric | None = None,
    samples: int = 1024,
    forward: Forward | None = None,
    preprocessor: Any = None,
    val_data: Iterable[Any] | None = None,
    test_data: Iterable[Any] | None = None,
    structure: Structure = "channels",
    search: Literal["auto", "uniform", "threshold", "genetic", "curve"] | Threshold | Genetic | Curve = "auto",
    importance: Minkowski | None = None,
    recover: Literal["repair", "bn", "none"] = "repair",
    epochs: int | None = None,
    training: Training | None = None,
    keep: str | Sequence[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    workdir: PathLike | None = None,
    distributed: bool = True,
    progress: bool = True,
) -> Result[Model]:
    """Return a smaller copy of `model` that meets every budget given.

    Args:
        model: The trained model, which is not changed.
        data: An iterable of calibration batches: tensors, mappings of keyword arguments, or sequences of inputs with
            optional labels last. Costs and latency refer to the shape of the first batch. A causal language model
            also takes a list of chats or texts, or None to calibrate on its own generations.
        max_macs, max_params, max_bytes: Budgets on size: the fraction to keep up to 1.0, and above that a count.
        min_speedup, max_latency_ms: Budgets on measured speed. For a language model, a mapping sets them by phase:
            "prefill" and "decode".
        runtime: Where speed is measured and scores are verified: "torch", "onnxruntime", "llama.cpp", or a file from
            `profile`.
        quantize: "int8" for ONNX Runtime, or "q8_0", "q4_0" or "q4_k_m" for llama.cpp. Every budget then holds for
            the file that `export` writes, relative to the original model. `Result.model` stays in floating point.
        max_drop: How much of `metric` may be lost on data like `val_data`. For accuracy, 0.01 is one point.
        metric: "accuracy", "perplexity", "relative error", or `(outputs, labels) -> float` with higher for better.
            By default it follows from the model and the labels.
        samples: How many samples to draw from `data`.
        forward: `(model, batch) -> outputs`, for a model that is called in another way.
        preprocessor: The model's tokenizer or processor, which is saved with the result. Chats and GGUF files need it.
        val_data: Scored for the report. `max_drop`, training and the genetic search also select on it.
        test_data: Scored for the report only.
        structure: What to remove, or a list that shares the budget: "channels" or `Channels(...)`, "depth", "experts",
            "vocabulary", "blocks" or `Blocks(...)`, or "mixed" for channels and blocks.
        search: How widths are chosen: a name, or `Threshold(...)`, `Genetic(...)` or `Curve(...)`.
        importance: `Minkowski(...)`, in place of the default second-order ranking.
        recover: "repair" refits the layers by least squares, "bn" re-estimates BatchNorm statistics, and "none"
            keeps the surviving weights.
        epochs, training: How long to distil the pruned model from the dense one, and `Training(...)` for how.
        keep: Names or globs of modules whose parameters keep their shape.
        seed: One seed gives one result on one machine, except where timings decide.
        device: Where the work runs. By default, on the model's device.
        workdir: A directory in which progress is recorded, and from which an interrupted run resumes.
        distributed: Whether to share the work with the other ranks of a `torch.distributed` job.
        progress: Whether to show progress bars in a terminal or notebook.

    Returns:
        A `Result`, with `model`, `report`, `save` and `export`.

    Raises:
        SecateurError: As `BudgetError`, `DataError`, `ModelError` or `CheckpointError`, where one applies.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
    >>> prune(model, [torch.randn(256, 8)], max_macs=0.5).model[0]
    Linear(in_features=8, out_features=32, bias=True)
    """
    config = parse_config(
        max_macs=max_macs,
        max_params=max_params,
        max_bytes=max_bytes,
        min_speedup=min_speedup,
        max_latency_ms=max_latency_ms,
        runtime=runtime,
        quantize=quantize,
        max_drop=max_drop,
        metric=metric,
        samples=samples,
        forward=forward,
        preprocessor=preprocessor,
        structure=structure,
        search=search,
        importance=importance,
        recover=recover,
        epochs=epochs,
        training=training,
        keep=keep,
        seed=seed,
        device=device,
        workdir=workdir,
        distributed=distributed,
        progress=progress,
    )
    return run_pipeline(model, data, config, val_data, test_data)


def sweep(
    model: nn.Module,
    data: Iterable[Any],
    *,
    val_data: Iterable[Any] | None = None,
    test_data: Iterable[Any] | None = None,
    **keywords: Any,
) -> Sweep:
    """Calibrate once for several budgets.

    Args:
        model, data, val_data, test_data: As for `prune`.
        **keywords: Those of `prune` except `max_drop`, with a list for at least one budget. Lists are zipped.

    Returns:
        A `Sweep`, whose `front` previews every budget and whose items are `Result`s, built on first access.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
    >>> [result.model[0].out_features for result in sweep(model, [torch.randn(256, 8)], max_macs=[0.5, 0.25])]
    [32, 16]
    """
    return run_sweep(model, data, parse_sweep_configs(keywords), val_data, test_data)


def profile(
    model: nn.Module,
    data: Iterable[Any],
    file: PathLike,
    *,
    runtime: Literal["torch", "onnxruntime", "llama.cpp"] = "torch",
    quantize: Quantization = None,
    structure: Structure = "channels",
    forward: Forward | None = None,
    preprocessor: Any = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> None:
    """Write this machine's latency table, at the first batch's shape, for `prune(runtime=file)` elsewhere.

    Args:
        model, data, quantize, structure, forward, preprocessor: The same as `prune` will be given. Without
            `quantize`, only the first batch is read.
        file: The JSON file to write. An existing one is replaced only if it is a latency table.
        runtime: The runtime to time.
        device, progress: As for `prune`.
    """
    check_choice("runtime", runtime, list(TARGETS))
    check_profile_path(file)
    config = parse_config(
        runtime=runtime,
        quantize=quantize,
        structure=structure,
        forward=forward,
        preprocessor=preprocessor,
        device=device,
    )
    with isolate_global_state(progress=progress):
        write_profile(build_context(model, data, config, reads_one_batch=quantize is None), file)


def inspect(
    model: nn.Module,
    data: Iterable[Any],
    *,
    forward: Forward | None = None,
    structure: Literal["channels"] | Channels = "channels",
    keep: str | Sequence[str] | None = None,
    device: str | torch.device | None = None,
) -> Inspection:
    """List a model's groups, its costs and the minimum costs that pruning can achieve.

    Args:
        model, data, forward, structure, keep, device: As for `prune`. Only the first batch is read.

    Returns:
        An `Inspection`, with `groups`, `frozen`, and the `dense` and `floor` costs.
    """
    if not isinstance(structure, Channels):
        check_choice("structure", structure, ["channels"])
    config = parse_config(structure=structure, forward=forward, keep=keep, device=device)
    with isolate_global_state():
        space = build_context(model, data, config, reads_one_batch=True).space
    return Inspection(
        model=type(space.graph.model).__name__,
        groups=graph_summary.describe_groups(space.graph, space.floor_widths),
        frozen=graph_summary.describe_unprunable_layers(space.graph),
        dense=ModelStatistics.from_costs(space.compute_costs(space.dense_widths)),
        floor=ModelStatistics.from_costs(space.compute_costs(space.floor_widths)),
    )
