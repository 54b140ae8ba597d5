"""Replaying a tape, one operator at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from secateur.core.settings import use_caller_defaults
from secateur.graph.tape import Op, Tape, Value, flatten_items


class TapeInterpreter:
    """A forward pass that can pause at any operator, and frees each value after its last use."""

    def __init__(self, tape: Tape, state: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> None:
        self.tape, self.state = tape, state
        self.inputs = dict(enumerate(inputs))
        self.environment: dict[Value, Tensor] = {}
        self.position = 0

    def load_value(self, value: Value) -> Tensor:
        if value.name is not None:
            return self.state[value.name]
        if value.position is not None:
            return self.inputs.pop(value.position)
        assert value.constant is not None
        return value.constant.clone()

    def __getitem__(self, value: Value) -> Tensor:
        if value not in self.environment:
            self.environment[value] = self.load_value(value)
        return self.environment[value]

    def execute_op(self, op: Op, arguments: dict[str, Any]) -> Any:
        return op.call(**arguments)

    def run_next_op(self) -> list[Tensor]:
        op = self.tape.ops[self.position]
        arguments = op.resolve_arguments(self.__getitem__)
        with use_caller_defaults():  # a recorded factory call may have no dtype argument
            outputs = list(flatten_items(self.execute_op(op, arguments), Tensor))
        self.environment.update(zip(op.outputs, outputs, strict=True))
        for value in self.tape.last_uses[op.index]:
            self.environment.pop(value, None)  # a resumed replay has no weights from before its start
        self.position += 1
        return outputs

    def run_to(self, index: int) -> None:
        while self.position < index:
            self.run_next_op()

    def run_to_end(self) -> list[tuple[str, Tensor]]:
        self.run_to(self.tape.end)
        return [(key, self[value]) for key, value in self.tape.results]


def recompute_value(value: Value, state: Mapping[str, Tensor]) -> Tensor:
    """Compute a `value` that depends on no input, such as a normalised weight, from `state`."""
    if value.producer is None:
        return TapeInterpreter(Tape(), state, []).load_value(value)
    op = value.producer
    arguments = op.resolve_arguments(lambda operand: recompute_value(operand, state))
    return list(flatten_items(op.call(**arguments), Tensor))[op.outputs.index(value)]
