"""Unverified ONNX graphs, for timing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch, call_with_arguments
from secateur.core.errors import import_optional
from secateur.core.settings import use_export_precision
from secateur.export.onnx import convert_to_onnx, use_portable_defaults, wrap_export_errors
from secateur.export.onnx_file import ONNX_NAME, OnnxFile, use_temporary_path
from secateur.export.program import ExportWrapper, trace_program

_OPSET, _IR_VERSION = 18, 10
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def is_single_layer(model: Any, batch: Batch) -> bool:
    is_supported = type(model) is nn.Linear or (
        type(model) in _CONVOLUTIONS and model.padding_mode == "zeros" and isinstance(model.padding, tuple)
    )
    return is_supported and batch.forward is call_with_arguments and not model._forward_pre_hooks


def _get_window(layer: Any) -> dict[str, Any]:
    return {"strides": layer.stride, "pads": layer.padding * 2, "dilations": layer.dilation, "group": layer.groups}


def _serialize_nodes(nodes: list[tuple[Any, ...]], example: Tensor, constants: Mapping[str, Tensor]) -> OnnxFile:
    """`nodes` are (operator, inputs, output, attributes), and lead from "input" to "output"."""
    onnx = import_optional("onnx", "onnx")
    helper = onnx.helper
    element_type = helper.np_dtype_to_tensor_dtype(example.numpy().dtype)
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, [output], **attributes) for operator, inputs, output, attributes in nodes],
        "layer",
        [helper.make_tensor_value_info("input", element_type, tuple(example.shape))],
        [helper.make_tensor_value_info("output", element_type, None)],
        [onnx.numpy_helper.from_array(tensor.detach().numpy(), name) for name, tensor in constants.items()],
    )
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)]
    return OnnxFile(
        {ONNX_NAME: helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()}
    )


def serialize_float_layer(layer: Any, example: Tensor) -> OnnxFile:
    """The nodes that the exporter would emit for a linear or convolution `layer`, without its overhead."""
    weights = dict(layer.named_parameters())
    operands = ["input", *weights]
    nodes: list[tuple[Any, ...]]
    if not isinstance(layer, nn.Linear):
        nodes = [("Conv", operands, "output", _get_window(layer))]
    elif example.ndim == 2:
        nodes = [("Gemm", operands, "output", {"transB": 1})]
    else:
        weights["weight"] = layer.weight.T
        nodes = [("MatMul", operands[:2], "product" if "bias" in weights else "output", {})]
        if "bias" in weights:
            nodes.append(("Add", ["product", "bias"], "output", {}))
    return _serialize_nodes(nodes, example, weights)


def serialize_int8_layer(layer: Any, example: Tensor) -> tuple[OnnxFile, Tensor]:
    """The kernel that ONNX Runtime runs for `layer` inside a quantised model, and its input for `example`."""
    weight, output_count = torch.ones_like(layer.weight, dtype=torch.int8), len(layer.weight)
    constants = {"scales": torch.ones(output_count), "zeros": torch.zeros(output_count, dtype=torch.int8)}
    if isinstance(layer, nn.Linear):
        operands, attributes = ["input", "weight", "scales", "zeros", "bias"], {"domain": "com.microsoft"}
        constants |= {"weight": weight.T, "bias": torch.zeros(output_count)}
        return _serialize_nodes(
            [("DynamicQuantizeMatMul", operands, "output", attributes)], example, constants
        ), example
    constants |= {"weight": weight, "bias": torch.zeros(output_count, dtype=torch.int32)}
    constants |= {"scale": torch.tensor(1.0), "zero": torch.tensor(0, dtype=torch.uint8)}
    operands = ["source", "scale", "zero", "weight", "scales", "zeros", "scale", "zero", "bias"]
    # Integer convolutions keep their channels last. These transposes cancel those that the runtime adds.
    rank = example.ndim
    nodes: list[tuple[Any, ...]] = [
        ("Transpose", ["input"], "source", {"perm": [0, rank - 1, *range(1, rank - 1)]}),
        ("QLinearConv", operands, "product", _get_window(layer)),
        ("Transpose", ["product"], "output", {"perm": [0, *range(2, rank), 1]}),
    ]
    example = torch.ones(example.movedim(1, -1).shape, dtype=torch.uint8)
    return _serialize_nodes(nodes, example, constants), example


def export_draft(call: ExportWrapper) -> OnnxFile:
    """An export that is unchecked, and fixed to the shape of the wrapper's batch."""
    with wrap_export_errors("ONNX"), use_export_precision(), use_portable_defaults(), use_temporary_path() as path:
        convert_to_onnx(trace_program(call, {})).save(path, external_data=False)
        return OnnxFile.from_path(path)
