"""The `secateur` command. PyTorch is imported inside the commands, so that `--help` is quick."""

import json
import signal
import sys
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import secateur
from secateur.cli import options as o
from secateur.cli.groups import expand_option_groups
from secateur.cli.inputs import InputOptions
from secateur.core.errors import SecateurError

if TYPE_CHECKING:
    from secateur.cli.saving import ResultWriter
    from secateur.config import PruneConfig

app = typer.Typer(
    help="Prune a PyTorch model to a budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_record(record: Any, as_json: bool, groups: bool = False) -> None:
    from rich.console import Console

    from secateur.report.terminal import render_record

    if as_json:
        print(json.dumps(record.to_dict(), indent=1))
    else:
        Console().print(*render_record(record, groups))


def _apply_phase(budgets: dict[str, Any], phase: str) -> dict[str, Any]:
    budgets = dict(budgets)
    for name in "min_speedup", "max_latency_ms":
        if phase != "prefill" and (value := budgets[name]) is not None:
            budgets[name] = [{phase: item} for item in value] if isinstance(value, list) else {phase: value}
    return budgets


def _load_arguments(
    inputs: InputOptions,
    data: str | None,
    out: Path | None,
    method: o.MethodOptions,
    config: PruneConfig,
    is_sweep: bool = False,
) -> tuple[dict[str, Any], dict[str, Any], ResultWriter]:
    """Load the pipeline's model and data arguments, the fields of `config` that need the model, and the writer."""
    from secateur.checkpoint.sentence_models import get_backbone
    from secateur.cli.chance import check_above_chance
    from secateur.cli.methods import reads_labels
    from secateur.cli.saving import FILE_RUNTIMES, ResultWriter, is_model_path
    from secateur.core.files import check_output_directory, check_output_file
    from secateur.export.verified import check_export_path

    if out and is_model_path(out):
        # The runtime tries the dense model first, so that a failed export cannot discard a finished run.
        if config.target.name != (runtime := FILE_RUNTIMES[out.suffix.lower()]):
            raise SecateurError(f"--out {out} needs --runtime {runtime}. Otherwise give --out a directory.")
        inputs.check_output_file(out, data or "")
        check_output_file(out.expanduser())
        if out.suffix.lower() == ".onnx":
            check_export_path(out)
    output_directory = check_output_directory(out) if out and not is_model_path(out) else None
    if output_directory and method.workdir and method.workdir.resolve().is_relative_to(output_directory):
        raise SecateurError("--workdir must lie outside --out, which has to stay empty until the result is saved.")
    loader = inputs.open_loader(str(config.device or "cpu"), config=None if is_sweep else config)
    # A config describes only the backbone of a sentence-transformers model.
    model = get_backbone(loader.model) if method.stock_config else loader.model
    forward, evaluation_data = inputs.resolve_forward(model), {}
    for name, source in ("val_data", method.val_data), ("test_data", method.test_data):
        if source is not None:
            evaluation_data[name] = loader.load_in_order(source)
            check_above_chance(model, evaluation_data[name], forward, source)
    batches = None if data is None else loader.load_shuffled(data, config.samples, config.seed, reads_labels(config))
    writer = ResultWriter(loader, out)
    fields = {"forward": forward, "preprocessor": writer.preprocessor}
    return {"model": model, "data": batches, **evaluation_data}, fields, writer


@app.command()
@expand_option_groups
def prune(
    inputs: InputOptions,
    out: o.Out,
    budgets: o.BudgetOptions,
    calibration: o.CalibrationOptions,
    method: o.MethodOptions,
    data: o.OptionalData = None,
    phase: o.Phase = "prefill",
    kv_cache: o.KvCache = False,
    as_json: o.Json = False,
) -> None:
    """Prune a model to a budget, and save it."""
    from secateur.cli.methods import build_keywords
    from secateur.config import parse_config
    from secateur.export.generation import check_generation_export
    from secateur.pipeline.stages import run_pipeline

    config = parse_config(**_apply_phase(vars(budgets), phase) | build_keywords(calibration, method))
    config.require_budget()
    arguments, fields, writer = _load_arguments(inputs, data, out, method, config)
    if kv_cache:
        check_generation_export(arguments["model"], out.expanduser())
    result = run_pipeline(config=replace(config, **fields), **arguments)
    writer.save_result(result, out, kv_cache)
    if result.is_main_rank:
        _print_record(result.report, as_json)


@app.command()
@expand_option_groups
def sweep(
    inputs: InputOptions,
    data: o.Data,
    budgets: o.SweepBudgetOptions,
    calibration: o.CalibrationOptions,
    method: o.MethodOptions,
    phase: o.Phase = "prefill",
    out: Annotated[Path | None, typer.Option(help="Save each result in a subdirectory: 0, 1 and so on.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show accuracy against latency at several budgets. Repeat a budget's flag for each."""
    from secateur.cli.methods import build_keywords
    from secateur.cli.saving import is_model_path
    from secateur.pipeline.sweep import parse_sweep_configs, run_sweep

    if out and is_model_path(out):
        raise SecateurError("A sweep has several results, so --out must be a directory.")
    budget_lists = {name: value or None for name, value in vars(budgets).items()}
    configs = parse_sweep_configs(_apply_phase(budget_lists, phase) | build_keywords(calibration, method))
    arguments, fields, writer = _load_arguments(inputs, data, out, method, configs[0], is_sweep=True)
    results = run_sweep(configs=[replace(config, **fields) for config in configs], **arguments)
    if out:
        for index, result in enumerate(results):
            writer.save_result(result, out / str(index))
    if results.is_main_rank:
        print(json.dumps(results.front, indent=1) if as_json else results)


@app.command()
@expand_option_groups
def profile(
    inputs: InputOptions,
    data: o.Data,
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    calibration: o.CalibrationOptions,
) -> None:
    """Measure this machine's latency table, for `prune --runtime FILE` on another."""
    from secateur.cli.methods import split_structures
    from secateur.pipeline.profile import check_profile_path

    inputs.check_output_file(out, data)
    check_profile_path(out)
    loader, settings = inputs.open_loader(calibration.device), dict(vars(calibration))
    batches = loader.load_shuffled(data, settings.pop("samples"), settings.pop("seed"))
    settings |= {"forward": inputs.resolve_forward(loader.model), "preprocessor": loader.loaded.loaded_preprocessor}
    settings["structure"] = split_structures(calibration.structure)
    secateur.profile(loader.model, batches, out, **settings)


@app.command()
@expand_option_groups
def export(
    inputs: InputOptions,
    data: o.Data,
    out: Annotated[Path, typer.Option(help="The .onnx or .pt2 file to write.")],
    dense: Annotated[bool, typer.Option("--dense", help="Write block-sparse layers as ordinary ones.")] = False,
    kv_cache: o.KvCache = False,
    device: o.Device = None,
) -> None:
    """Export a model, checked on a batch of the data."""
    from secateur.calibration.reader import BatchReader
    from secateur.core.models import move_model
    from secateur.export import verified as exporter

    inputs.check_output_file(out, data)
    exporter.check_export_path(out)
    loader = inputs.open_loader(keeps_dtype=True)
    model = move_model(loader.model, device)
    reader = BatchReader(model, inputs.resolve_forward(model))
    batch = next(reader.read_batches(loader.load_shuffled(data, inputs.batch_size, seed=0)))
    exporter.export_model(model, batch, out, dense=dense, kv_cache=kv_cache)


@app.command()
@expand_option_groups
def inspect(
    inputs: InputOptions,
    data: o.Data,
    align: o.Align = None,
    keep: o.Keep = None,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """List a model's groups, its costs and the minimum costs that pruning can reach."""
    loader = inputs.open_loader(device)
    inspection = secateur.inspect(
        loader.model,
        loader.load_shuffled(data, samples=1024, seed=0),
        forward=inputs.resolve_forward(loader.model),
        structure=secateur.Channels(align=align),
        keep=keep,
        device=device,
    )
    _print_record(inspection, as_json, groups=True)


@app.command()
@expand_option_groups
def evaluate(
    inputs: InputOptions, data: o.Data, device: o.Device = None, progress: o.Progress = True, as_json: o.Json = False
) -> None:
    """Measure a model's accuracy, or a language model's perplexity."""
    from secateur.calibration.reader import BatchReader
    from secateur.cli.chance import check_above_chance
    from secateur.core.batching import run_forward
    from secateur.core.models import move_model
    from secateur.core.progress import show_progress, track_progress
    from secateur.evaluation.scoring import score_models
    from secateur.report.terminal import format_score

    loader = inputs.open_loader(device)
    model, dataset = move_model(loader.model, device), loader.load_in_order(data)
    check_above_chance(model, dataset, forward := inputs.resolve_forward(model), data)
    batches = BatchReader(model, forward).read_batches(dataset)
    if (first_batch := next(batches)).class_labels is None:
        raise secateur.DataError(
            f"'{data}' has no labels that this model predicts, so there is nothing to score against. Name "
            "them with --label-column. `prune --test-data` needs none: it compares with the dense outputs."
        )
    with show_progress(progress):
        tracked = track_progress(chain([first_batch], batches), "Scoring", length_hint(dataset))
        (score,) = score_models([partial(run_forward, model)], tracked, "data")
    if as_json:
        print(json.dumps({"metric": score.metric.name, "value": score.value, "samples": score.sample_count}))
    else:
        print(f"{score.metric.name}: {format_score(score.metric.name, score.value)} on {score.sample_count} samples")


@app.command()
def demo(as_json: o.Json = False) -> None:
    """Train a small CNN on handwritten digits, and prune it to a quarter of its MACs."""
    from secateur.cli.demo import run_demo
    from secateur.core.progress import show_progress

    with show_progress(True):
        result = run_demo()
    _print_record(result.report, as_json, groups=True)


def main() -> None:
    # Convert SIGTERM to SystemExit, so that cleanup handlers delete a partial output.
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    try:
        app()
    except SecateurError as error:
        sys.exit(f"Error: {error}")
