"""The input shapes at which an exported file computes what the model does, as a condition on their sizes.

A traced graph holds one path through `forward`. torch.export records each test of a size on that path as a
guard, and the graph is valid only where all of them hold.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import combinations, pairwise
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from secateur.core.batch import Batch
from secateur.core.batching import accepts_batch
from secateur.core.models import get_device
from secateur.export.program import Program, is_symbolic, trace_program

type Condition = Any
"""A SymPy boolean over the symbols of `get_size_symbols`."""
type Axis = tuple[str, int]
"""An input's name and the index of one of its dimensions."""

_MAX_UNIT_AXIS_COUNT = 3
_MAX_PROBE_SIZE = 256


def _create_symbol(name: str, dim: int) -> sympy.Symbol:
    return sympy.Symbol(f"{name}.size()[{dim}]", integer=True, nonnegative=True)


def _get_traced_sizes(program: Program) -> dict[Axis, Any]:
    return {
        (name, dim): size.node
        for name, node in program.inputs.items()
        for dim, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt)
    }


def get_size_symbols(program: Program) -> dict[sympy.Symbol, Axis]:
    return {_create_symbol(*axis): axis for axis in _get_traced_sizes(program)}


def collect_guards(program: Program) -> Condition:
    traced_sizes = _get_traced_sizes(program)
    if not traced_sizes:
        return sympy.true
    shape_env = next(iter(traced_sizes.values())).shape_env
    # `_expr` is the axis's own symbol. `expr` has been rewritten by the equalities among the guards.
    symbols = {size._expr: _create_symbol(*axis) for axis, size in traced_sizes.items()}
    guards = [guard.expr for guard in shape_env.guards]
    guards += [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
    # Any other symbol is a data-dependent size, which the graph computes at run time.
    guards = [guard.xreplace(symbols) for guard in guards if guard.free_symbols <= symbols.keys()]
    guards += [sympy.Eq(_create_symbol(*axis), symbols[size._expr]) for axis, size in traced_sizes.items()]
    return sympy.And(*guards)


def _exclude_empty_inputs(program: Program) -> Condition:
    """Size 0 is not probed, so it is accepted only on an axis that makes every output empty."""
    outputs = [getattr(node, "meta", {}).get("val") for node in program.exported.graph.output_node().args[0]]
    output_sizes = [{str(size) for size in getattr(output, "shape", ())} for output in outputs]
    return sympy.And(
        *(
            _create_symbol(*axis) >= 1
            for axis, size in _get_traced_sizes(program).items()
            if not all(str(size.expr) in sizes for sizes in output_sizes)
        )
    )


def _get_sizes(program: Program, batch: Batch) -> dict[Axis, int]:
    feeds = program.call.build_feeds(batch)
    return {(name, dim): feeds[name].shape[dim] for name, dim in _get_traced_sizes(program)}


def _substitute_sizes(condition: Condition, sizes: Mapping[Axis, int]) -> Condition:
    try:
        return condition.xreplace({_create_symbol(*axis): sympy.Integer(size) for axis, size in sizes.items()})
    except ZeroDivisionError:
        return sympy.false


def satisfies_condition(condition: Condition, program: Program, batch: Batch) -> bool:
    return bool(_substitute_sizes(condition, _get_sizes(program, batch)))


def _list_image_axes(program: Program) -> list[Axis]:
    feeds = program.call.build_feeds(program.call.batch)
    return [
        (name, extent.dim % tensor.ndim)
        for extent in program.lengths
        for name, tensor in feeds.items()
        if extent.image_size and extent.is_in(tensor)
    ]


def _group_axes(program: Program, excluded_axes: Collection[Axis]) -> list[list[Axis]]:
    """The dynamic axes, grouped where the guards require equal sizes."""
    groups: dict[Any, list[Axis]] = {}
    for name, node in program.inputs.items():
        for dim, size in enumerate(node.meta["val"].shape):
            if is_symbolic(size) and (name, dim) not in excluded_axes:
                groups.setdefault(size.node.expr, []).append((name, dim))
    return list(groups.values())


def _list_unit_axes(groups: list[list[Axis]]) -> Iterator[list[Axis]]:
    """The sets of axes to probe at size 1, smallest first."""
    for count in range(1, len(groups) + 1):
        if count <= _MAX_UNIT_AXIS_COUNT or count == len(groups):
            for subset in combinations(groups, count):
                yield [axis for group in subset for axis in group]


def _match_sizes(sizes: Mapping[Axis, int]) -> Condition:
    return sympy.And(*(sympy.Eq(_create_symbol(*axis), size) for axis, size in sizes.items()))


def derive_condition(program: Program, matches_model: Callable[[Batch], bool]) -> Condition:
    """The guards, corrected at size 1. `matches_model` compares the unguarded file with the model.

    Size 1 is special in both directions. Operators such as `squeeze` change behaviour without a guard, and
    attention has a guard `length > 1` between two paths that give equal outputs.
    """
    condition = collect_guards(program)
    exclusions: list[Condition] = []
    # An image of one row or column is rejected, since probing it could take several more traces.
    image_axes = _list_image_axes(program)
    groups = _group_axes(program, image_axes)
    for unit_axes in _list_unit_axes(groups):
        unit_sizes = dict.fromkeys(unit_axes, 1)
        batch = program.resize_inputs(unit_sizes)
        is_guarded = not satisfies_condition(condition, program, batch)
        if not accepts_batch(program.call.model, batch):
            continue
        other_axes = [group[0] for group in groups if group[0] not in unit_sizes]
        region = sympy.And(_match_sizes(unit_sizes), *(_create_symbol(*axis) > 1 for axis in other_axes))
        if not matches_model(batch):
            exclusions.append(~region)
        elif is_guarded:
            # This is another path through `forward`, with its own guards on the other axes.
            guards = collect_guards(trace_program(program.call, program.lengths, batch)) if other_axes else sympy.true
            condition |= _match_sizes(unit_sizes) & guards & _relax_guards(program, unit_sizes)
    return _require_sizes_above_one(sympy.And(condition, _exclude_empty_inputs(program), *exclusions), image_axes)


def _require_sizes_above_one(condition: Condition, axes: Collection[Axis]) -> Condition:
    """Add that bound on `axes`, and drop the guards that it implies, since each costs nodes at run time."""
    symbols = [_create_symbol(*axis) for axis in axes]
    shifted = {symbol: symbol + 2 for symbol in symbols}
    guards = (guard for guard in sympy.And.make_args(condition) if guard.xreplace(shifted) is not sympy.true)
    return sympy.And(*guards, *(symbol > 1 for symbol in symbols))


def _relax_guards(program: Program, unit_sizes: Mapping[Axis, int]) -> Condition:
    """The guards of `program` at `unit_sizes`, without those that these sizes alone violate."""
    guards = (_substitute_sizes(guard, unit_sizes) for guard in sympy.And.make_args(collect_guards(program)))
    return sympy.And(*(guard for guard in guards if guard is not sympy.false))


def list_boundary_batches(program: Program, condition: Condition) -> Iterator[Batch]:
    """For each batch or sequence extent, batches on both sides of the nearest sizes where `condition` fails."""
    if get_device(program.call.model).type != "cpu":
        return  # on a GPU, an index beyond a position embedding would abort the CUDA context
    traced_sizes = _get_sizes(program, program.resize_inputs({}))
    feeds = program.call.build_feeds(program.call.batch)
    for extent, length in program.lengths.items():
        if extent.image_size:
            continue
        axes = [(name, extent.dim) for name, tensor in feeds.items() if extent.is_in(tensor)]
        for sizes in range(length, 0, -1), range(length, _MAX_PROBE_SIZE):
            for previous_size, size in pairwise(sizes):
                if not _substitute_sizes(condition, traced_sizes | dict.fromkeys(axes, size)):
                    yield from (program.resize_inputs(dict.fromkeys(axes, n)) for n in (previous_size, size))
                    break
