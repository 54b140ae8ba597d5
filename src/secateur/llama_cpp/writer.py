"""Writing a decoder as a GGUF file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from secateur.core.errors import ModelError
from secateur.core.progress import track_progress
from secateur.llama_cpp.architectures import Decoder
from secateur.llama_cpp.block_formats import BLOCK_SIZE, quantize_matrix
from secateur.llama_cpp.programs import run_program

type Grams = Iterable[tuple[str, Tensor]]
_SCALAR_TYPES = {int: gguf.GGUFValueType.UINT32}
"""llama.cpp checks the type of each value. The others follow from the Python type."""


def _write_file(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Iterable[tuple[str, Any, str]]
) -> None:
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)  # so that no tensor stays in memory
    try:
        for key, value in metadata.items():
            writer.add_key_value(key, value, _SCALAR_TYPES.get(type(value)) or gguf.GGUFValueType.get_type(value))
        for name, array, type_name in tensors:
            writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType[type_name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _map_names(decoder: Decoder) -> dict[str, str]:
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == decoder.architecture)
    mapping = gguf.get_tensor_name_map(architecture, len(decoder.layers))
    names = {name: mapping.get_name(name, (".weight", ".bias")) for name, _ in decoder.model.named_parameters()}
    if unknown := [name for name, mapped in names.items() if mapped is None]:
        raise ModelError(f"llama.cpp's {decoder.architecture} architecture has no tensor for '{unknown[0]}'.")
    return {name: str(mapped) for name, mapped in names.items()}


def _encode_tensor(tensor: Tensor, type_name: str, gram: Tensor | None) -> tuple[Any, str]:
    if tensor.ndim == 1:
        return tensor.cpu().numpy(), "F32"
    if type_name == "F16" or tensor.shape[1] % BLOCK_SIZE:
        return tensor.to("cpu", torch.float16).numpy(), "F16"
    return quantize_matrix(tensor, type_name, gram), type_name


def _encode_tensors(decoder: Decoder, type_name: str, grams: Grams) -> Iterator[tuple[str, Any, str]]:
    names = _map_names(decoder)

    def encode_parameter(name: str, gram: Tensor | None) -> tuple[str, Any, str]:
        return names.pop(name), *_encode_tensor(decoder.convert_parameter(name), type_name, gram)

    # A tied matrix is rounded for its use as the output layer, where an error costs several times more.
    for name, gram in track_progress(grams, "Rounding weights", len(names)):
        if name in names:
            yield encode_parameter(name, gram)
    yield from (encode_parameter(name, None) for name in list(names))
    if (factors := decoder.compute_rope_factors()) is not None:
        yield "rope_freqs.weight", factors.numpy(), "F32"


def _write_tensors(decoder: Decoder, vocabulary: Mapping[str, Any], type_name: str, grams: Grams, path: Path) -> None:
    metadata = {f"{decoder.architecture}.{key}": value for key, value in decoder.describe_hyperparameters().items()}
    metadata["general.file_type"] = int(gguf.LlamaFileType[f"MOSTLY_{type_name}"])
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    _write_file(path, decoder.architecture, metadata | dict(vocabulary), _encode_tensors(decoder, type_name, grams))


def _write_importance_matrix(decoder: Decoder, grams: Grams, path: Path) -> bool:
    """The diagonals of `grams`, as llama-imatrix would write them. Return whether there are any."""
    names, tensors = _map_names(decoder), []
    for name, gram in grams:
        tensors.append((f"{names[name]}.in_sum2", gram.diagonal()[None].cpu().contiguous().numpy(), "F32"))
        tensors.append((f"{names[name]}.counts", np.ones((1, 1), np.float32), "F32"))
    metadata = {"imatrix.datasets": ["calibration"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    _write_file(path, "imatrix", metadata, tensors)
    return bool(tensors)


def write_gguf(decoder: Decoder, vocabulary: Mapping[str, Any], mode: str | None, grams: Grams, path: Path) -> None:
    """`mode` is a value of `quantize`. `grams` is read only if the weights are rounded, and may be empty."""
    if mode != "q4_k_m":
        _write_tensors(decoder, vocabulary, (mode or "f16").upper(), grams if mode else (), path)
        return
    # The gguf package cannot encode K-quants. The file records the name of its importance matrix, so that is relative.
    source, importance = path.with_name("f16.gguf"), path.with_name("imatrix.gguf")
    _write_tensors(decoder, vocabulary, "F16", (), source)
    options = ["--imatrix", importance.name] if _write_importance_matrix(decoder, grams, importance) else []
    run_program("llama-quantize", [*options, source.name, path.name, mode, torch.get_num_threads()], path.parent)
    source.unlink()
