"""Measuring a latency table for use on another machine."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from secateur.context import PruningContext
from secateur.core.errors import CheckpointError, ModelError
from secateur.core.files import PathLike
from secateur.cost.latency import measure_layer_latency
from secateur.cost.workload import create_workloads
from secateur.export.decoding import prepare_decoding_step
from secateur.quantization.recipe import Recipe
from secateur.search.blocks import Blocks
from secateur.search.width_grids import Channels
from secateur.structures.blocks import build_block_cost_model
from secateur.targets.latency_table import LatencyTable


def check_profile_path(file: PathLike) -> None:
    """Refuse a `file` that exists, unless it is empty or an earlier latency table."""
    path = Path(file).expanduser()
    if path.exists() and not path.is_file():
        raise CheckpointError(f"'{file}' is not a regular file. Choose another path for the latency table.")
    if path.exists() and path.stat().st_size:
        try:
            LatencyTable.from_file(path)
        except CheckpointError as error:
            raise CheckpointError(f"{error} It is not replaced: choose another path.") from error


def write_profile(context: PruningContext, file: PathLike) -> None:
    config, graph, batch = context.config, context.graph, context.calibration.first_batch
    decoding = False
    with suppress(ModelError):
        if config.target.can_decode:
            decoding = prepare_decoding_step(graph.model, batch.select_samples(slice(1))) is not None
    workloads = create_workloads(graph, batch, config.target, context.builder, decoding)
    if config.get_structure(Channels) or config.reductions:
        context.space.add_latency_costs(workloads)
        # Whole layers too, which `keep` may later leave with no prunable side.
        for workload in workloads.values():
            for shape in filter(None, map(workload.get_layer_shape, graph.layers.values())):
                measure_layer_latency(workload, shape)
    if config.get_structure(Blocks):
        build_block_cost_model(replace(context, workloads=workloads))
    if config.target.quantize:
        _ = [workload.quantization_speedup for workload in workloads.values()]  # which enter the table
    if config.target.quantize == "int8":
        workloads["latency"].table.recipe = Recipe.from_details(context.builder.unpruned.details)
    workloads["latency"].table.save_used_entries(file)
