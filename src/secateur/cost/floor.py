"""Explaining the minimum achievable cost."""

from collections import Counter
from math import prod

import numpy as np

from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.units import IntArray


def get_owner_name(tensor_name: str) -> str:
    if ".parametrizations." in tensor_name:
        return tensor_name.partition(".parametrizations.")[0]
    return tensor_name.rpartition(".")[0] or tensor_name


def find_unprunable_layers(graph: DependencyGraph) -> list[tuple[str, str]]:
    """Each module whose output channels are not prunable, with the reason."""
    pairs = (
        (link.op.module, graph.units.get_reason(axis))
        for link in graph.trace.op_contexts
        if (link.macs or link.op.family == "embedding") and not all(value.from_input for value in link.op.inputs)
        for axis in link.get_axes(link.op.outputs[0])
    )
    return [(module, reason) for module, reason in dict.fromkeys(pairs) if reason]


def explain_floor(graph: DependencyGraph, widths: IntArray, cost: str) -> str:
    """Describe which modules account for `cost` at the minimum `widths`, and why they are not prunable."""
    keep_mask = graph.units.compute_keep_mask(widths, np.zeros(len(graph.units.group_of)))
    remaining: Counter[str] = Counter()
    if cost == "macs":
        terms = [(link.op.module, term) for link in graph.trace.op_contexts for term in link.macs]
    else:
        terms = [(get_owner_name(name), axes) for name, axes in graph.propagator.state.items()]
    for module, axes in terms:
        remaining[module] += prod(int(keep_mask[axis].sum()) for axis in axes)
    total, unprunable = max(remaining.total(), 1), find_unprunable_layers(graph)
    largest = ", ".join(f"'{name or 'the model'}' ({count / total:.0%})" for name, count in remaining.most_common(3))
    reasons: dict[str, list[str]] = {}
    for module, reason in sorted(unprunable, key=lambda item: -remaining[item[0]]):
        reasons.setdefault(reason, []).append(module)
    lines = [
        f"'{modules[0]}'{f' and {len(modules) - 1} more' if len(modules) > 1 else ''}: {reason}"
        for reason, modules in list(reasons.items())[:4]
    ]
    details = f" Widths that cannot change: {'; '.join(lines)}." if lines else ""
    return f"Most of what remains is in {largest}.{details}"
