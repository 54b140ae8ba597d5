"""The stages of a run, in the order in which they happen."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from secateur.calibration.batch_source import BatchSource, can_repeat
from secateur.calibration.dataset import create_training_source, read_calibration_set, rebatch_calibration_set
from secateur.calibration.reader import BatchReader
from secateur.checkpoint import history
from secateur.checkpoint.deployment import Deployment
from secateur.config import Budgets, PruneConfig
from secateur.context import PruningContext
from secateur.core.arithmetic import use_fast_matmul
from secateur.core.batch import Batch
from secateur.core.batching import run_forward, take_leading_batches, use_channels_last
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import BudgetError, DataError, ModelError
from secateur.core.journal import Journal
from secateur.core.model_validation import find_nonfinite_tensor, unwrap_model
from secateur.core.models import strip_masks
from secateur.core.nested import list_tensors
from secateur.cost.coverage import check_mac_coverage
from secateur.cost.workload import create_workloads
from secateur.data.tokenizers import TokenizerSource
from secateur.evaluation.evaluator import Evaluator, create_evaluator
from secateur.export.decoding import prepare_decoding_step
from secateur.graph.constraints import find_kept_tensors
from secateur.graph.tape_cache import TapeCache
from secateur.importance.layer_sensitivity import measure_layer_sensitivities
from secateur.pipeline.accuracy_search import check_drop_budget, search_within_drop
from secateur.pipeline.artifacts import convert_sizes, get_artifact, get_file_limit
from secateur.pipeline.isolation import isolate_global_state
from secateur.pipeline.latency_search import LatencySearch
from secateur.pipeline.precision_search import list_precisions
from secateur.pipeline.reporting import build_report, measure_held_out_agreement
from secateur.pipeline.run_identity import bind_journal
from secateur.pipeline.source_model import copy_source_model, restore_placement, stream_if_large
from secateur.pipeline.text_data import choose_metric, encode_text_data, generate_data
from secateur.pipeline.training import train_candidate
from secateur.recovery.sample_count import check_sample_count
from secateur.recovery.settings import Training
from secateur.recovery.training import Trainer
from secateur.result import Result
from secateur.search.space import SearchSpace
from secateur.search.width_grids import Channels
from secateur.structures.protocol import Candidate, Pruner
from secateur.structures.registry import create_pruner
from secateur.targets.protocol import BuildInputs

type Data = Iterable[Any]
_EXAMPLE_SAMPLES = 4


def run_pipeline(
    model: nn.Module,
    data: Data | None,
    config: PruneConfig,
    val_data: Data | None = None,
    test_data: Data | None = None,
) -> Result[Any]:
    config.require_budget()
    with isolate_global_state(config.seed, config.progress, config.distributed), stream_if_large(model, config):
        context = build_context(model, data, config, val_data, test_data)
        outcomes, errors = [], []
        for option in list_precisions(context):
            try:
                check_context(option)
                outcomes.append((option, pruner := create_pruner(option), search_candidate(option, pruner)))
            except BudgetError as error:
                errors.append(error)
        if not outcomes:
            raise errors[0]
        if len(outcomes) > 1:
            outcomes.sort(
                key=lambda outcome: measure_held_out_agreement(outcome[0], get_artifact(outcome[2]))["kl_divergence"]
            )
        return build_result(*outcomes[0], config.budgets)


@use_fast_matmul()
def build_context(
    model: nn.Module,
    data: Data | None,
    config: PruneConfig,
    val_data: Data | None = None,
    test_data: Data | None = None,
    *,
    is_sweep: bool = False,
    reads_one_batch: bool = False,
) -> PruningContext:
    """Copy the model, read the data and trace. No later stage sees the raw data."""
    start_time, journal = time.perf_counter(), Journal(config.workdir)
    dense = copy_source_model(model, config)
    masks, reader = strip_masks(dense), BatchReader(dense, config.forward)
    channels = (config.get_structure(Channels) or Channels()).apply_constraints(
        config.target.get_width_constraints(dense)
    )
    tokenizers = TokenizerSource(unwrap_model(model), config.preprocessor)
    data = (
        generate_data(reader, tokenizers, config)
        if data is None
        else encode_text_data(data, "data", reader, tokenizers)
    )
    val_data = encode_text_data(val_data, "val_data", reader, tokenizers)
    test_data = encode_text_data(test_data, "test_data", reader, tokenizers)
    is_leading = reads_one_batch or journal.uses_leading_samples
    calibration = read_calibration_set(data, reader, 1 if reads_one_batch else config.samples, config.seed, is_leading)

    graph = channels.build_graph(dense, [calibration.first_batch, *calibration.batches], config.keep)
    if _has_nan_outputs(dense, graph.trace.batch):
        raise ModelError("The model's outputs contain NaN for the first batch of `data`.")
    calibration = rebatch_calibration_set(calibration, dense, graph.trace)

    evaluators = _create_evaluators(reader, config, tokenizers, val_data, test_data, is_sweep)
    validator = evaluators.get("val")
    if validator is not None:
        calibration = replace(calibration, validation=_draw_validation(validator, config, is_leading))
    calibration = replace(calibration, is_trained_on=config.trains and can_repeat(data))
    trainer = Trainer(
        dense,
        create_training_source(data, reader, calibration)
        if config.trains
        else BatchSource.from_batches(calibration.batches),
        config.training or Training(),
        config.seed,
        journal,
        validator.score_in_pytorch if validator and config.epochs else None,
        calibration.padding_values,
        calibration.is_splittable,
    )
    # A working directory of format 1 or 2 resumes on the grids that it began with.
    space = SearchSpace.from_grids(graph, channels.build_width_grids(graph, not journal.uses_leading_samples))
    macs = space.compute_costs(space.dense_widths)["macs"]
    measure_sensitivities = partial(measure_layer_sensitivities, seed=config.seed)
    build_inputs = BuildInputs(dense, calibration, macs, measure_sensitivities, tokenizers.get_tokenizer)
    builder = config.target.create_builder(build_inputs)
    decoding = "decode" in config.budgets.speeds
    return PruningContext(
        config=config,
        source_model=model,
        dense_model=dense,
        masks=masks,
        kept_tensor_names=frozenset(find_kept_tensors(dense, config.keep)),
        calibration=calibration,
        graph=graph,
        tapes=TapeCache(dense),
        space=space,
        build_inputs=build_inputs,
        builder=builder,
        tokenizers=tokenizers,
        workloads=create_workloads(graph, calibration.first_batch, config.target, builder, decoding),
        evaluators=evaluators,
        trainer=trainer,
        journal=journal,
        is_sweep=is_sweep,
        start_time=start_time,
    )


def check_context(context: PruningContext) -> None:
    """Validate the budgets and the data before ranking starts, and bind the working directory to this run."""
    config, space, calibration = context.config, context.space, context.calibration
    budgets = config.budgets
    check_mac_coverage(context.graph, budgets.sizes)
    is_within_sizes = config.prunes_only_channels and space.create_budget(convert_sizes(context, budgets.sizes)).is_met(
        space.dense_widths
    )
    only_has_sizes = bool(budgets.sizes) and not (context.is_sweep or budgets.speeds or budgets.max_drop is not None)
    if config.recover != "none" and not ((only_has_sizes and is_within_sizes) or context.journal.uses_leading_samples):
        check_sample_count(context.graph, [*calibration.drawn_batches, *calibration.held_out_batches], config.recover)
    if budgets.max_drop is not None:
        check_drop_budget(context, budgets.max_drop)
    if "decode" in budgets.speeds:
        prepare_decoding_step(context.dense_model, calibration.first_batch.select_samples(slice(1)))
    config.search.check_data(context.graph, calibration)
    # A model or data that the target cannot run fails now, not after pruning.
    unpruned = context.builder.unpruned
    for evaluator in context.evaluators.values() if unpruned.file else ():
        unpruned.run_batch(evaluator.first_batch, evaluator.name)
    bind_journal(context)


def search_candidate(context: PruningContext, pruner: Pruner) -> Candidate:
    """Propose, recover and train a model that meets every budget."""
    budgets = context.config.budgets
    if budgets.max_drop is not None:
        return search_within_drop(context, pruner, budgets.max_drop)
    return train_candidate(context, LatencySearch(context, pruner).meet_budgets(budgets))


def build_result(context: PruningContext, pruner: Pruner, candidate: Candidate, budgets: Budgets) -> Result[Any]:
    """Verify `candidate` in the target, report on it, and restore the caller's device and wrappers."""
    own_context = candidate.get_context(context)
    calibration = own_context.calibration
    example = calibration.first_batch.select_samples(slice(_EXAMPLE_SAMPLES if calibration.is_splittable else None))
    checked_batch = context.graph.trace.batch if candidate.context is None else example
    if find_nonfinite_tensor(candidate.model) or _has_nan_outputs(candidate.model, checked_batch):
        raise ModelError("The pruned model gives NaN, so it was discarded. Try float32, or a larger budget.")
    file, file_limit = get_artifact(candidate).file, get_file_limit(context, budgets.sizes)
    if file and file_limit and file.byte_count > file_limit:
        raise BudgetError(
            f"After training, the file has {file.byte_count:,} bytes, over the {file_limit:,.0f} allowed."
        )
    history.mark_pruned(candidate.model)
    report = build_report(context, pruner, candidate, budgets)
    model = restore_placement(context.source_model, candidate.model)
    # A file is of no use without its preprocessor, so that is worth a lookup.
    preprocessor = own_context.tokenizers.find_preprocessor() if file else own_context.tokenizers.preprocessor
    deployment = Deployment.from_model(file, model) if file else None
    return Result(
        model,
        report,
        example.clone_tensors(),
        get_distributed_context().is_main_rank,
        deployment,
        preprocessor,
        context.tokenizers.preprocessor,
    )


def _has_nan_outputs(model: nn.Module, batch: Batch) -> bool:
    return any(bool(output.isnan().any()) for output in list_tensors(run_forward(model, batch)))


def _create_evaluators(
    reader: BatchReader,
    config: PruneConfig,
    tokenizers: TokenizerSource,
    val_data: Data | None,
    test_data: Data | None,
    is_sweep: bool,
) -> dict[str, Evaluator]:
    has_max_drop, evaluators = config.budgets.max_drop is not None, {}
    if has_max_drop and val_data is None:
        raise DataError("max_drop is measured on `val_data`, and none was given.")
    common = reader, choose_metric(reader, tokenizers, config)
    if val_data is not None:
        is_reread, needs_several = is_sweep or config.selects_on_validation, has_max_drop and callable(config.metric)
        evaluators["val"] = create_evaluator(
            "val", val_data, *common, is_reread=is_reread, needs_several_batches=needs_several
        )
    if test_data is not None:
        evaluators["test"] = create_evaluator("test", test_data, *common, is_reread=is_sweep)
    return evaluators


def _draw_validation(validator: Evaluator, config: PruneConfig, is_leading: bool) -> list[Batch]:
    sample_count, batches = config.search.validation_samples, [validator.first_batch]
    if sample_count and is_leading:
        batches = take_leading_batches(validator.batches, sample_count)
    elif sample_count:
        batches = validator.draw_samples(sample_count, config.seed)
    return use_channels_last(batches, validator.reader.model)
