"""The residual sums on a tape, and the modules that contribute to only one of their terms."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

from secateur.graph.label_propagation import Trace
from secateur.graph.rules.elementwise import IDENTITIES
from secateur.graph.tape import Op, Tape, Value


@dataclass(frozen=True, eq=False)
class Residual:
    modules: list[str]
    """In execution order, up to the last module that has MACs."""
    ops: set[Op]


def _is_sum(op: Op) -> bool:
    return (
        op.family == "add"
        and len(op.inputs) == 2
        and all(value.from_input and value.shape == op.outputs[0].shape for value in op.inputs)
        and op.outputs[0].dtype.is_floating_point
    )


def _iterate_terms(tape: Tape, op: Op) -> Iterator[Value]:
    """Yield the operands of a sum, with partial sums expanded, as in `attention + mlp + shortcut`."""
    for value in op.inputs:
        if value.producer and _is_sum(value.producer) and tape.readers[value] == [op]:
            yield from _iterate_terms(tape, value.producer)
        else:
            yield value


def _skip_identities(value: Value) -> Value:
    while value.producer and value.producer.family in IDENTITIES:
        value = value.producer.inputs[0]
    return value


def _find_downstream_ops(tape: Tape, source: Value, end: int) -> set[Op]:
    ops: set[Op] = set()
    pending = [source]
    while pending:
        for op in tape.readers.get(pending.pop(), []):
            if op.index < end and op not in ops:
                ops.add(op)
                pending += op.outputs
    return ops


def _find_dead_ops(tape: Tape) -> set[Op]:
    """Return the operators that no output depends on, such as those of unused attention weights."""
    needed, dead_ops = {value for _, value in tape.outputs}, set()
    for op in reversed(tape.ops):
        if needed.intersection(op.outputs):
            needed.update(op.inputs)
        else:
            dead_ops.add(op)
    return dead_ops


def _find_exclusive_ops(tape: Tape, term: Value, dead_ops: set[Op]) -> set[Op]:
    """Return the operators whose results reach the outputs only through `term`."""
    assert term.producer is not None
    outputs, ops, pending = {value for _, value in tape.outputs}, set(), [-term.producer.index]
    while pending:
        op = tape.ops[-heapq.heappop(pending)]
        readers = (reader for value in op.outputs if value is not term for reader in tape.readers.get(value, []))
        if op not in ops and outputs.isdisjoint(op.outputs) and all(r in ops or r in dead_ops for r in readers):
            ops.add(op)
            for value in op.inputs:
                if value.producer:
                    heapq.heappush(pending, -value.producer.index)
    return ops


def find_residuals(trace: Trace) -> list[Residual]:
    """Return the branches whose output is added to their input. Of nested branches, return only the innermost."""
    tape = trace.tape
    dead_ops = _find_dead_ops(tape)
    module_ops: dict[str, set[Op]] = {}
    for op in tape.ops:
        # A no-op cast returns its operand, so it would appear to produce the shortcut.
        if op not in dead_ops and op.family not in IDENTITIES:
            for module in op.scope:
                module_ops.setdefault(module, set()).add(op)
    residuals: dict[Value, Residual] = {}
    for sum_op in filter(_is_sum, tape.ops[: tape.end]):
        terms = list(_iterate_terms(tape, sum_op))
        downstream = {op for term in terms for op in _find_downstream_ops(tape, _skip_identities(term), sum_op.index)}
        for term in terms:
            if term.producer in downstream and len([op for op in tape.readers[term] if op not in dead_ops]) == 1:
                ops = _find_exclusive_ops(tape, term, dead_ops)
                path = sorted(ops & downstream, key=lambda op: op.index)
                owners = [next((m for m in op.scope if module_ops.get(m, {sum_op}) <= ops), None) for op in path]
                mac_indices = [index for index, op in enumerate(path) if trace.op_contexts[op.index].macs]
                if mac_indices and all(owners[index] for index in mac_indices):
                    names = [name for name in dict.fromkeys(owners[: mac_indices[-1] + 1]) if name]
                    residuals[term] = Residual(names, set(path))
    return [
        outer
        for term, outer in residuals.items()
        if not any(other.producer in outer.ops for other in residuals if other is not term)
    ]
