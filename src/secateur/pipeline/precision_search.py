"""Under `max_bytes`, the choice between fewer weights and fewer bits."""

from dataclasses import replace

from secateur.context import PruningContext
from secateur.cost.workload import create_workloads
from secateur.pipeline.artifacts import get_file_limit

_MIN_KEPT_FRACTION = 0.8
"""Pruning more of a language model's bytes than this loses more than halving its bits does."""


def _change_mode(context: PruningContext, mode: str) -> PruningContext:
    config = replace(context.config, target=context.config.target.configure(mode, context.config.device))
    inputs = replace(context.build_inputs, original=context.builder.original)
    builder, batch = config.target.create_builder(inputs), context.calibration.first_batch
    workloads = create_workloads(context.graph, batch, config.target, builder, "decode" in context.workloads)
    return replace(context, config=config, builder=builder, workloads=workloads)


def _measure_dense_bytes(context: PruningContext) -> int:
    file = context.builder.build_draft(context.dense_model, context.calibration.first_batch).file
    assert file is not None
    return file.byte_count


def list_precisions(context: PruningContext) -> list[PruningContext]:
    """The widest mode that fits unpruned, preceded by the next wider one if a little pruning makes that fit."""
    modes = context.config.target.smaller_modes
    if not modes or (limit := get_file_limit(context, context.config.budgets.sizes)) is None:
        return [context]
    if (file := context.builder.original.file) and file.byte_count <= limit:
        return [context]
    near_miss: list[PruningContext] = []  # never the float file, since its first quantisation loses almost nothing
    for mode in modes:
        option = _change_mode(context, mode)
        if (byte_count := _measure_dense_bytes(option)) <= limit:
            return [*near_miss, option]
        near_miss = [option] if limit >= _MIN_KEPT_FRACTION * byte_count else []
    return [option]
