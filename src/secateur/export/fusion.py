"""Graph optimisations for ONNX Runtime, which precede quantisation."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes
from onnxscript.optimizer import optimize
from onnxscript.rewriter.ort_fusions.sdpa import fuse_sdpa
from onnxscript.rewriter.ort_fusions.sdpa_via_mha import replace_sdpa_by_mha

from secateur.export.onnx_file import use_temporary_path
from secateur.export.session import create_session_options, load_graph

_DISABLED_OPTIMIZERS = ["MatMulAddFusion", "GemmTransposeFusion", "MatMul_BatchNormalization_Fusion"]
"""They produce Gemm nodes, which cannot be quantised dynamically."""
_SAME_SHAPE = "same_shape"


def _fold_constants(path: Path) -> Any:
    """Apply ONNX Runtime's basic optimisations, which use standard operators and suit every processor."""
    options = create_session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.add_session_config_entry("session.disable_prepacking", "1")
    with use_temporary_path() as output_path:
        options.optimized_model_filepath = str(output_path)
        onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"], disabled_optimizers=_DISABLED_OPTIMIZERS
        )
        return load_graph(output_path)


def _split_gemm(node: Any) -> None:
    """Replace a Gemm that has a constant matrix by MatMul and Add, the form that every linear layer then has."""
    attributes, (source, weight, *bias) = node.attributes, node.inputs
    is_plain = attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1
    if not is_plain or attributes.get_int("transA", 0) or weight.const_value is None:
        return
    if attributes.get_int("transB", 0):
        if (name := f"{weight.name}_transposed") not in node.graph.initializers:
            node.graph.register_initializer(
                ir.val(name, const_value=ir.tensor(weight.const_value.numpy().T, name=name))
            )
        weight = node.graph.initializers[name]
    nodes = [ir.node("MatMul", [source, weight], name=node.name)]
    nodes[0].outputs[0].name = f"{node.outputs[0].name}_product"
    nodes[0].outputs[0].type, nodes[0].outputs[0].shape = node.outputs[0].type, node.outputs[0].shape
    if any(bias):
        nodes.append(ir.node("Add", [nodes[0].outputs[0], bias[0]], name=f"{node.name}_bias"))
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, nodes[-1].outputs)
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def _fuse_attention(model: Any) -> Any:
    """`model` with MultiHeadAttention nodes, which read their head counts from the shapes in each layer."""
    fused = model.clone()
    count = fuse_sdpa(fused, apply_shape_inference=True)
    if not count or replace_sdpa_by_mha(fused) != count:  # ONNX Runtime cannot run one that is only half converted
        return model
    optimize(fused)
    return fused


def _prevent_skip_norm_fusion(graph: Any) -> None:
    """On the CPU, SkipLayerNormalization takes three times as long as its parts. A free Reshape keeps them apart."""
    for norm in [node for node in graph if node.op_type == "LayerNormalization"]:
        source = norm.inputs[0]
        if getattr(source.producer(), "op_type", "") == "Add" and len(source.shape or ()) == 3:
            if _SAME_SHAPE not in graph.initializers:
                graph.register_initializer(ir.val(_SAME_SHAPE, const_value=ir.tensor([0, 0, 0], name=_SAME_SHAPE)))
            graph.insert_before(norm, reshape := ir.node("Reshape", [source, graph.initializers[_SAME_SHAPE]]))
            reshape.outputs[0].type, reshape.outputs[0].shape = source.type, source.shape
            norm.replace_input_with(0, reshape.outputs[0])


def optimize_graph(path: Path, fuses_attention: bool = True) -> Any:
    """The graph in `path` as an `onnx_ir.Model`, in the form in which ONNX Runtime runs it fastest on the CPU."""
    model = _fold_constants(path)
    for node in list(model.graph):
        if node.op_type == "Gemm":
            _split_gemm(node)
    model = _fuse_attention(model) if fuses_attention else model
    _prevent_skip_norm_fusion(model.graph)
    return ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.ClearMetadataAndDocStringPass(),
        passes.NameFixPass(),
    )(model).model
