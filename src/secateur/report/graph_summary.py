"""Describing a dependency graph in terms of the user's modules."""

import numpy as np

from secateur.cost.floor import find_unprunable_layers, get_owner_name
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.units import IntArray
from secateur.report.records import GroupWidths, UnprunableLayer
from secateur.search.width_grids import count_channels_per_step


def _find_heads(graph: DependencyGraph) -> dict[int, tuple[int, int]]:
    """For each group of attention heads: the query heads per width step, and the channels per head."""
    weight_axes = (axis for name, _ in graph.model.named_parameters() for axis in graph.propagator.state[name])
    weight_slopes = {pair for axis in weight_axes for pair in graph.units.get_slopes(axis).items()}
    heads: dict[int, tuple[int, int]] = {}
    for axis, head_size in (pair for link in graph.trace.op_contexts for pair in link.heads):
        for group_index, head_count in graph.units.get_slopes(axis).items():
            # Only attention projects to head_count * head_size channels. Other batched products do not.
            if (group_index, head_count * head_size) in weight_slopes:
                heads.setdefault(group_index, (head_count, head_size))
    return heads


def describe_groups(graph: DependencyGraph, widths: IntArray) -> list[GroupWidths]:
    modules: list[dict[str, None]] = [{} for _ in widths]
    for name, _ in graph.model.named_parameters():
        for axis in graph.propagator.state[name]:
            for index in graph.units.get_slopes(axis):
                modules[index][get_owner_name(name)] = None
    # A group is named after the first module that produces its channels.
    names: dict[int, str] = {}
    for link in (link for trace in graph.propagator.traces for link in trace.op_contexts):
        for axis in (axis for value in link.op.outputs if value.from_input for axis in link.get_axes(value)):
            for index in graph.units.get_slopes(axis):
                names.setdefault(index, link.op.module)
    rows, heads = [], _find_heads(graph)
    for index, (group, step) in enumerate(zip(graph.units.groups, count_channels_per_step(graph), strict=True)):
        name = names.get(index) or next(iter(modules[index]))
        units_per_step = int(np.gcd(len(group.units) // group.size, step))
        units_per_step, unit_channels = heads.get(index, (units_per_step, int(step) // units_per_step))
        before, after = group.size * units_per_step, int(widths[index]) * units_per_step
        rows.append(GroupWidths(name, list(modules[index]), unit_channels, before, after))
    return rows


def describe_unprunable_layers(graph: DependencyGraph) -> list[UnprunableLayer]:
    return [UnprunableLayer(module, reason) for module, reason in find_unprunable_layers(graph)]
