"""Naming the ONNX nodes that may hold weights after the PyTorch modules that they come from."""

from ast import literal_eval
from collections import Counter
from typing import Any

_NAMED_OPERATORS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "Gather"}
_SCOPES_KEY, _PATH_KEY = "pkg.torch.onnx.name_scopes", "secateur.module_path"
_WRAPPER_PREFIX = "model."


def record_module_paths(graph: Any) -> None:
    """Call this before optimising. A fused Conv inherits its BatchNorm's scopes, but the keys of both nodes."""
    for node in graph.all_nodes():
        if node.op_type in _NAMED_OPERATORS:
            module_paths = literal_eval(node.metadata_props.get(_SCOPES_KEY, "[]"))[:-1]  # the last is the FX node
            if module_paths and module_paths[-1].startswith(_WRAPPER_PREFIX):
                node.metadata_props[_PATH_KEY] = module_paths[-1].removeprefix(_WRAPPER_PREFIX)


def rename_nodes(graph: Any) -> None:
    """Name nodes by their recorded paths. Later nodes of the same module get the suffixes `#1`, `#2` and so on."""
    counts = Counter[str]()
    for node in graph.all_nodes():
        if node.op_type in _NAMED_OPERATORS and (path := node.metadata_props.get(_PATH_KEY)):
            node.name = f"{path}#{counts[path]}" if counts[path] else path
            counts[path] += 1
