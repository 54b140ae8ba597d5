"""The safetensors files of a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from secateur.checkpoint.libraries import save_stock_config
from secateur.checkpoint.manifest import STOCK_WEIGHTS, WEIGHTS, Manifest, compute_file_digest
from secateur.checkpoint.sentence_models import find_backbone_name
from secateur.core.errors import CheckpointError, describe_error
from secateur.core.mapped_tensors import get_mapping, is_mapped, release_pages
from secateur.core.models import get_state
from secateur.graph.stacks import join_names

_SHARD_BYTES = 2**29


def _write_shards(tensors: Mapping[str, Tensor], path: Path) -> dict[str, list[str]]:
    """Return the tensor names in each file. Only a streamed model, which may not fit in memory, gets several."""
    shards: list[list[str]] = [[]]
    is_sharded, byte_count = any(map(is_mapped, tensors.values())), 0
    for name, tensor in tensors.items():
        if is_sharded and byte_count and byte_count + tensor.nbytes > _SHARD_BYTES:
            shards, byte_count = [*shards, []], 0
        shards[-1].append(name)
        byte_count += tensor.nbytes
    files = {f"{path.stem}-{i:05}-of-{len(shards):05}{path.suffix}": names for i, names in enumerate(shards, 1)}
    files = files if len(files) > 1 else {path.name: shards[0]}
    for file_name, names in files.items():
        # Copies, since safetensors refuses tensors that are views of one buffer, as cuDNN's LSTM weights are.
        shard = {
            name: tensors[name].detach().to("cpu", copy=not is_mapped(tensors[name])).contiguous() for name in names
        }
        save_file(shard, path.with_name(file_name), {"format": "pt"})
        for name in names:
            release_pages(get_mapping(tensors[name]))
    return files


def write_weights(model: Any, is_stock: bool, directory: Path) -> dict[str, str]:
    """Write the tensors, and return the digest of each file."""
    state, files = get_state(model), {}
    if is_stock:
        backbone = model.get_submodule(backbone_name := find_backbone_name(model))
        if backbone_name:
            model.save(str(directory), create_model_card=False)  # modules.json and the pooling modules
        names = {name: join_names(backbone_name, name) for name in backbone.state_dict()}
        tensors = {name: state.pop(key) for name, key in names.items() if key in state}
        files = _write_shards(tensors, directory / STOCK_WEIGHTS)
        save_stock_config(backbone, directory)
        # Without an index, vLLM would read every safetensors file in the directory.
        index = {"metadata": {}, "weight_map": {name: file for file, names in files.items() for name in names}}
        (directory / f"{STOCK_WEIGHTS}.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    return {name: compute_file_digest(directory / name) for name in _write_shards(state, directory / WEIGHTS) | files}


def read_weights(directory: Path, manifest: Manifest) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name, digest in manifest.files.items() or [(WEIGHTS, None)]:
        path, module_name = directory / name, manifest.stock_module if name.startswith("model") else ""
        try:
            # Copied out of the file's memory map, so that the model outlives the file.
            weights |= {join_names(module_name, key): tensor.clone() for key, tensor in load_file(path).items()}
            if digest is not None and compute_file_digest(path) != digest:
                raise CheckpointError(f"'{path}' was edited or damaged after it was saved: its digest differs.")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read '{path}': {describe_error(error)}") from error
    return weights
