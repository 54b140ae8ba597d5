"""Rejecting a MAC budget when the count would omit an operator that applies weights."""

from collections.abc import Iterator, Mapping

from torch import nn

from secateur.core.errors import BudgetError
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.label_propagation import Trace
from secateur.graph.layers import find_source_names
from secateur.graph.rules.elementwise import IDENTITIES
from secateur.graph.rules.experts import get_expert_indices
from secateur.graph.tape import Op, Value

_DATA_MOVEMENT = frozenset(
    {"take", "put", "masked_scatter", "masked_select", "slice_scatter", "select_scatter", "embedding_renorm"}
)
"""Operators that have no rule, and no multiply-accumulates either."""


def _find_matrix_sources(value: Value) -> set[str]:
    """The source parameters and buffers of `value`, if it is a weight with at least two axes longer than 1."""
    if not value.from_input:
        return find_source_names(value) if sum(size > 1 for size in value.shape) > 1 else set()
    op = value.producer
    if op and op.inputs and (op.target.is_view or op.family in IDENTITIES or get_expert_indices(op)):
        return _find_matrix_sources(op.inputs[0])
    return set()


def find_uncounted_operators(model: nn.Module, trace: Trace) -> Iterator[tuple[Op, str]]:
    """Yield each operator that has no cost formula and applies a weight matrix, with that weight's name."""
    parameter_names = {name for name, _ in model.named_parameters()}
    for op in (link.op for link in trace.op_contexts if not link.has_cost_formula):
        if op.family not in _DATA_MOVEMENT and any(value.from_input for value in op.inputs):
            weight_names = parameter_names & set().union(*map(_find_matrix_sources, op.inputs))
            if weight_names:
                yield op, min(weight_names)


def check_mac_coverage(graph: DependencyGraph, budgets: Mapping[str, float]) -> None:
    """Raise BudgetError if `budgets` limits MACs and the MAC count omits an operator that applies weights."""
    if "macs" in budgets and (uncounted := next(find_uncounted_operators(graph.model, graph.trace), None)):
        op, weight_name = uncounted
        raise BudgetError(
            f"max_macs cannot be enforced: the operator {op.target} in {op.location} consumes the weight matrix "
            f"'{weight_name}' and has no cost formula. Use max_params, max_bytes or a latency budget. If the "
            "operator is a matrix product, secateur.register_rule with a signature such as 'bi, oi -> bo' "
            "gives it a formula."
        )
