"""Converting an encoder or a decoding step to ONNX, with one size for each named axis."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import nn

from secateur.core.batch import Batch
from secateur.export.generation_steps import PAST_PREFIX, PRESENT_PREFIX, Feeds
from secateur.export.guards import Axis, Condition, collect_guards, get_size_symbols
from secateur.export.onnx import translate_program
from secateur.export.onnx_guards import add_guard_nodes
from secateur.export.program import ExportWrapper, Program, export_call

type AxisNames = dict[str, dict[int, str]]
"""For each input, the name of each dynamic axis."""

_LONG_SIZE = 2**20
_LONG_SIZES = {"total_sequence_length": 2 * _LONG_SIZE, "past_encoder_sequence_length": 0}


def name_axes(feeds: Feeds, is_encoder: bool, has_dynamic_source: bool) -> AxisNames:
    """`has_dynamic_source` tells whether the encoder's input varies in length, as text does."""
    source = {1: "encoder_sequence_length"} if has_dynamic_source else {}

    def name_sequence_axis(name: str) -> dict[int, str]:
        if is_encoder or name.startswith("encoder_"):
            return source
        if name.startswith(PAST_PREFIX):
            return {2: "past_encoder_sequence_length" if ".encoder." in name else "past_sequence_length"}
        return {1: "total_sequence_length" if name == "attention_mask" else "sequence_length"}

    return {name: {0: "batch_size"} | name_sequence_axis(name) for name in feeds}


def _get_first_axes(axis_names: AxisNames) -> dict[str, Axis]:
    return {axis_name: (name, dim) for name in reversed(axis_names) for dim, axis_name in axis_names[name].items()}


def _run_with_tied_axes(
    function: Callable[[Any, Feeds], Feeds], axis_names: AxisNames, model: Any, feeds: Feeds
) -> Any:
    """Give the axes of one name one symbol, or else each layer's cache would add symbols and guards."""
    sizes = {axis_name: feeds[name].shape[dim] for axis_name, (name, dim) in _get_first_axes(axis_names).items()}
    for name, names in axis_names.items():
        for dim, axis_name in names.items():
            torch._check(feeds[name].shape[dim] == sizes[axis_name])
    return function(model, feeds)


def _derive_condition(
    program: Program, axis_names: AxisNames, verified_feeds: Sequence[Feeds]
) -> tuple[Condition, dict[sympy.Symbol, Axis]]:
    """The guards over the axes' names, except those that `verified_feeds` violate.

    Those are tests for an empty cache or a size of 1, between paths that must give equal outputs in verification.
    """
    first_axes = _get_first_axes(axis_names)
    symbols = {name: sympy.Symbol(name, integer=True, nonnegative=True) for name in first_axes}
    input_names = dict(zip(program.call.input_names, axis_names, strict=True))
    renaming = {
        symbol: symbols[axis_names[input_names[name]][dim]] for symbol, (name, dim) in get_size_symbols(program).items()
    }
    axes = {symbols[name]: axis for name, axis in first_axes.items()}
    sizes = [{s: sympy.Integer(feeds[name].shape[dim]) for s, (name, dim) in axes.items()} for feeds in verified_feeds]
    guards = sympy.And.make_args(collect_guards(program).xreplace(renaming))
    return sympy.And(*(guard for guard in guards if all(guard.xreplace(size) for size in sizes))), axes


def _name_output_axes(graph: Any) -> None:
    """Declare each cache output like its input, in place of the expressions that the exporter derives."""
    inputs = {value.name: value for value in graph.inputs}
    for value in graph.outputs:
        if value.name.startswith(PRESENT_PREFIX):
            shape = inputs[value.name.replace(PRESENT_PREFIX, PAST_PREFIX)].shape.copy()
            shape[2] = "encoder_sequence_length" if ".encoder." in value.name else "total_sequence_length"
            value.shape = shape


def write_graph(
    model: nn.Module,
    batch: Batch,
    axis_names: AxisNames,
    output_names: Sequence[str],
    verified_feeds: Sequence[Feeds],
    path: Path,
) -> list[str]:
    """Write `batch.forward`, traced on `batch.inputs`, and describe each limit that it sets on long inputs."""
    call = ExportWrapper(model, replace(batch, forward=partial(_run_with_tied_axes, batch.forward, axis_names)))
    program = Program(call, export_call(call, call.batch, list(axis_names.values())), {})
    onnx_program = translate_program(program, axis_names, output_names)
    condition, axes = _derive_condition(program, axis_names, verified_feeds)
    _name_output_axes(onnx_program.model.graph)
    if condition is not sympy.true:
        add_guard_nodes(onnx_program.model.graph, condition, axes, input_count=1)
    onnx_program.save(path, external_data=False)
    long_sizes = {symbol: sympy.Integer(_LONG_SIZES.get(symbol.name, _LONG_SIZE)) for symbol in axes}
    return [
        f"The model's code branches on the shape of its inputs, so {path.name} requires {guard}."
        for guard in sympy.And.make_args(condition)
        if not guard.xreplace(long_sizes)
    ]
