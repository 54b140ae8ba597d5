"""Nested tensors, arrays and plain values as bytes, without pickle."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

_STRUCTURE = "structure"


def serialize_tree(item: Any) -> bytes:
    """One safetensors file, with the containers as JSON in a tensor of their own."""
    tensors: dict[str, Tensor] = {}

    def encode_node(node: Any) -> Any:
        if isinstance(node, Tensor | np.ndarray):
            tensor = node.detach() if isinstance(node, Tensor) else torch.from_numpy(node.copy())
            tensors[key := str(len(tensors))] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"tensor" if isinstance(node, Tensor) else "array": key}
        if isinstance(node, Mapping):
            return {"dict": [[encode_node(key), encode_node(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": list(map(encode_node, node))}
        return node.item() if isinstance(node, np.generic) else node

    tensors[_STRUCTURE] = torch.frombuffer(bytearray(json.dumps(encode_node(item)).encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def deserialize_tree(payload: bytes) -> Any:
    tensors = safetensors.torch.load(payload)
    containers: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}
    decoders = containers | {"tensor": tensors.__getitem__, "array": lambda key: tensors[key].numpy()}

    def decode_node(tagged: dict[str, Any]) -> Any:
        ((kind, content),) = tagged.items()
        return decoders[kind](content)

    return json.loads(tensors[_STRUCTURE].numpy().tobytes(), object_hook=decode_node)
