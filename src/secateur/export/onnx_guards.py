"""Enforcing a condition on input sizes inside an ONNX graph, which has no assertion operator."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import sympy  # type: ignore[import-untyped]

from secateur.core.errors import ModelError
from secateur.export.guards import Axis, Condition

_INT64, _DOUBLE = 7, 11  # onnx.TensorProto.DataType
_INVALID_SIZE = -2
_MAX_NAME_LENGTH = 500
_LOGICAL_OPERATORS = {"And": "And", "Or": "Or", "Not": "Not"}
_COMPARISONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_INTEGER_OPERATORS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "Abs": "Abs"}
_FLOAT_OPERATORS = _INTEGER_OPERATORS | {
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], "Pow"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "Div"),
    **dict.fromkeys(["floor", "FloorToInt"], "Floor"),
    **dict.fromkeys(["ceiling", "CeilToInt"], "Ceil"),
    **dict.fromkeys(["ToFloat", "TruncToInt", "Identity"], "Identity"),  # the final Cast truncates
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
}


class _Translator:
    """Translates SymPy expressions into ONNX nodes on scalars."""

    def __init__(self, inputs: Mapping[str, Any], symbols: Mapping[sympy.Symbol, Axis]) -> None:
        self.inputs, self.symbols = inputs, symbols
        self.nodes: list[Any] = []
        self._values: dict[Any, Any] = {}

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> Any:
        import onnx_ir

        name = f"shape_guard_{len(self.nodes)}"
        self.nodes.append(node := onnx_ir.node(operator, inputs, attributes, name=name))
        node.outputs[0].name = f"{name}_output"
        return node.outputs[0]

    def add_constant(self, value: Any) -> Any:
        import onnx_ir

        return self.add_node("Constant", value=onnx_ir.tensor(np.array(value)))

    def translate_expression(self, expression: Any) -> Any:
        if expression not in self._values:
            self._values[expression] = self._translate_uncached(expression)
        return self._values[expression]

    def _apply_operator(self, operator: str, operands: list[Any]) -> Any:
        if len(operands) == 1:
            return self.add_node(operator, *operands)
        return reduce(lambda left, right: self.add_node(operator, left, right), operands)

    def _translate_uncached(self, expression: Any) -> Any:
        function = type(expression).__name__
        if expression in self.symbols:
            name, dim = self.symbols[expression]
            return self.add_node("Gather", self.add_node("Shape", self.inputs[name]), self.add_constant(dim))
        if expression.is_Number:
            return self.add_constant(int(expression) if expression.is_Integer else float(expression))
        if isinstance(expression, sympy.Ne):
            return self.add_node("Not", self.translate_expression(sympy.Eq(*expression.args, evaluate=False)))
        operands = [self.translate_expression(argument) for argument in expression.args]
        if function in _LOGICAL_OPERATORS:
            return self._apply_operator(_LOGICAL_OPERATORS[function], operands)
        is_integer = all(argument.is_integer for argument in expression.args)
        if is_integer and function in _INTEGER_OPERATORS:
            return self._apply_operator(_INTEGER_OPERATORS[function], operands)
        if is_integer and function in ("Mod", "PythonMod", "FloorDiv", "CleanDiv"):
            return self._divide_integers(operands[0], operands[1], return_remainder=function.endswith("Mod"))
        if not (is_integer and expression.is_Relational):
            operands = [self.add_node("Cast", operand, to=_DOUBLE) for operand in operands]
        if expression.is_Relational:
            return self._apply_operator(_COMPARISONS[expression.rel_op], operands)
        if function not in _FLOAT_OPERATORS:
            raise ModelError(f"The model's code branches on {expression}, which ONNX cannot evaluate. Export to .pt2.")
        value = self._apply_operator(_FLOAT_OPERATORS[function], operands)
        return self.add_node("Cast", value, to=_INT64) if expression.is_integer else value

    def _divide_integers(self, dividend: Any, divisor: Any, return_remainder: bool) -> Any:
        # An empty input can make `divisor` 0, and integer division by 0 may abort the process.
        is_zero = self.add_node("Equal", divisor, self.add_constant(0))
        divisor = self.add_node("Where", is_zero, self.add_constant(1), divisor)
        remainder = self.add_node("Mod", dividend, divisor)
        if return_remainder:
            return remainder
        return self.add_node("Div", self.add_node("Sub", dividend, remainder), divisor)


def add_guard_nodes(
    graph: Any, condition: Condition, symbols: Mapping[sympy.Symbol, Axis], input_count: int | None = None
) -> None:
    """Route each input, or the first `input_count`, through a Reshape that fails unless `condition` holds.

    The outputs depend on that node, so no optimiser removes it. Its name appears in the runtime's error.
    """
    consumers = {value: list(value.uses()) for value in graph.inputs[:input_count]}
    translator = _Translator({value.name: value for value in graph.inputs}, symbols)
    is_valid = translator.translate_expression(condition)
    for index, (value, uses) in enumerate(consumers.items()):
        if not uses or not value.shape.rank():
            continue
        actual_shape = translator.add_node("Shape", value)
        shape = translator.add_node("Where", is_valid, actual_shape, translator.add_constant(_INVALID_SIZE))
        checked = translator.add_node("Reshape", value, shape, allowzero=1)
        checked.type, checked.shape = value.type, value.shape
        checked.producer().name = f"shape_guard (input {index}) requires {condition}"[:_MAX_NAME_LENGTH]
        for node, operand_index in uses:
            node.replace_input_with(operand_index, checked)
    graph.insert_before(graph[0], translator.nodes)
