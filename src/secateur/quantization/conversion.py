"""Inserting the integer operators, with ONNX Runtime's quantisers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxruntime.quantization import CalibrationMethod, QuantizationMode, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import add_infer_metadata

from secateur.graph.output_comparison import suppress_warnings
from secateur.quantization.layers import OnnxConvolution, OnnxLayer, add_constant, find_layers, read_constant
from secateur.quantization.recipe import Recipe
from secateur.quantization.rounding import compute_scales

_INTEGER_OPERATORS = {"Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool"}
"""Between convolutions, these run on the rounded values."""
_MIN_TABLE_ELEMENTS = 2**14
"""A smaller embedding saves too few bytes to pay for its extra nodes."""
_SETTINGS = {"per_channel": True, "reduce_range": True, "weight_qType": QuantType.QInt8}


def _find_inner_nodes(graph: Any, layers: Sequence[OnnxLayer]) -> set[Any]:
    """The nodes whose outputs reach the model's only through a later layer. The others' keep their precision."""
    layer_nodes, outer = {layer.node for layer in layers}, set()
    for node in reversed(graph):
        consumers = (use.node for value in node.outputs for use in value.uses())
        if any(value.is_graph_output() for value in node.outputs) or any(
            consumer in outer and consumer not in layer_nodes and consumer.op_type != "Shape" for consumer in consumers
        ):
            outer.add(node)
    return set(graph) - outer


def list_quantizable_layers(graph: Any) -> list[OnnxLayer]:
    """A convolution rounds its output, so one that produces the model's outputs stays in float."""
    layers = find_layers(graph)
    inner_nodes = _find_inner_nodes(graph, layers)
    return [layer for layer in layers if layer.node in inner_nodes or not isinstance(layer, OnnxConvolution)]


def list_integer_nodes(graph: Any, layers: Sequence[OnnxLayer]) -> list[Any]:
    """The convolutions among `layers`, and the operators after them that can stay in integers."""
    nodes = dict.fromkeys(layer.node for layer in layers if isinstance(layer, OnnxConvolution))
    last_index = max((index for index, node in enumerate(graph) if node in nodes), default=0)
    for index, node in enumerate(graph):
        if node.op_type in _INTEGER_OPERATORS and len(node.outputs) == 1 and not node.outputs[0].is_graph_output():
            operands = node.inputs[:1] if node.op_type == "Clip" else node.inputs
            is_variable = all(value.const_value is None for value in operands)
            is_inner = index < last_index or node.op_type in ("Relu", "Clip")
            if is_inner and is_variable and any(value.producer() in nodes for value in operands):
                nodes[node] = None
    return list(nodes)


def _quantize_embeddings(graph: Any) -> None:
    """Store each table with one scale per row. ONNX Runtime's single scale would erase the rows of small norm."""
    for table in list(graph.initializers.values()):
        lookups = [use.node for use in table.uses()]
        is_table = len(table.const_value.shape) == 2 and table.const_value.size >= _MIN_TABLE_ELEMENTS
        is_gathered = all(node.op_type == "Gather" and not node.attributes.get_int("axis", 0) for node in lookups)
        if not (lookups and is_table and is_gathered) or (rows := read_constant(table)) is None:
            continue
        if not rows.isfinite().all():
            continue
        scales = compute_scales(rows, 127)
        integers = add_constant(graph, f"{table.name}_quantized", rows.div_(scales).round_().to(torch.int8))
        row_scales = add_constant(graph, f"{table.name}_scale", scales)
        for node in lookups:
            tape, indices = ir.tape.Tape(), node.inputs[1]
            values = tape.op("Cast", [tape.op("Gather", [integers, indices])], {"to": ir.DataType.FLOAT})
            output = tape.op("Mul", [values, tape.op("Gather", [row_scales, indices])])
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [output])


def insert_integer_operators(model: Any, recipe: Recipe, ranges: Mapping[str, tuple[float, float]]) -> Any:
    """A quantised copy of `model`. Weights take one scale per output and 7 bits, on which no processor saturates."""
    model = model.clone()
    layers = [layer for layer in list_quantizable_layers(model.graph) if layer.name not in recipe.float_layers]
    static_nodes, dynamic_nodes = (
        list_integer_nodes(model.graph, layers),
        [node for node in model.graph if node.op_type == "LSTM"],
    )
    products = [layer.node for layer in layers if not isinstance(layer, OnnxConvolution)]
    (dynamic_nodes if recipe.is_dynamic else static_nodes).extend(products)
    _quantize_embeddings(model.graph)
    ir.passes.Sequential(passes.RemoveUnusedNodesPass(), passes.NameFixPass())(model)
    proto = ir.to_proto(model)
    add_infer_metadata(proto)  # the graph has its types already
    with suppress_warnings():
        if static_nodes:
            extremes = {name: (np.array(low, "f"), np.array(high, "f")) for name, (low, high) in ranges.items()}
            proto = QDQQuantizer(
                proto,
                activation_qType=QuantType.QUInt8,
                tensors_range=TensorsData(CalibrationMethod.MinMax, extremes),
                nodes_to_quantize=[node.name for node in static_nodes],
                nodes_to_exclude=[],
                op_types_to_quantize=list({node.op_type for node in static_nodes}),
                extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
                **_SETTINGS,
            ).quantize_model()
        if dynamic_nodes:
            proto = ONNXQuantizer(
                proto,
                mode=QuantizationMode.IntegerOps,
                static=False,
                activation_qType=QuantType.QUInt8,
                tensors_range=None,
                nodes_to_quantize=[node.name for node in dynamic_nodes],
                nodes_to_exclude=[],
                op_types_to_quantize=list({node.op_type for node in dynamic_nodes}),
                extra_options={"DefaultTensorType": int(ir.DataType.FLOAT)},
                **_SETTINGS,
            ).quantize_model()
    return ir.passes.Sequential(passes.TopologicalSortPass(), passes.RemoveUnusedNodesPass())(
        ir.from_proto(proto)
    ).model
