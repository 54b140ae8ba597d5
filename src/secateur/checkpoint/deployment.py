"""Writing a result's file for deployment, with the preprocessor beside it."""

import filecmp
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from secateur.checkpoint.preprocessing import check_preprocessor, find_preprocessor, save_preprocessor
from secateur.core.batch import Batch
from secateur.core.errors import CheckpointError, SecateurError
from secateur.core.files import ModelFile, PathLike, stage_file, write_atomically
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.model_validation import unwrap_model
from secateur.core.models import convert_to_float32, get_state
from secateur.export.onnx_file import OnnxFile
from secateur.export.verified import check_export_path, export_model
from secateur.llama_cpp.gguf_file import GgufFile

_STALE_MESSAGE = (
    "The weights of result.model have changed since its file was verified. To build a new one, call "
    "prune(result.model, data, max_macs=1.0) with the same `runtime` and `quantize`."
)


def _digest_weights(model: nn.Module) -> str:
    return compute_fingerprint(get_state(unwrap_model(model)))


@dataclass(frozen=True, eq=False)
class Deployment:
    """A verified file, and the weights that it was made from."""

    file: ModelFile
    weight_digest: str

    @classmethod
    def from_model(cls, file: ModelFile, model: nn.Module) -> Deployment:
        return cls(file, _digest_weights(model))

    def matches_model(self, model: nn.Module) -> bool:
        return _digest_weights(model) == self.weight_digest


def render_preprocessor(preprocessor: Any, path: Path) -> dict[Path, bytes]:
    """The files to add beside `path`. One that exists with other content is refused, as another model may need it."""
    if preprocessor is None:
        return {}
    with tempfile.TemporaryDirectory() as name:
        try:
            save_preprocessor(preprocessor, directory := Path(name))
        except OSError as error:
            raise CheckpointError(f"Cannot write the preprocessor: {error}.") from error
        files = {path.parent / file.relative_to(directory): file for file in directory.rglob("*") if file.is_file()}
        for target, file in files.items():
            if target.exists() and not filecmp.cmp(target, file, shallow=False):
                raise CheckpointError(
                    f"'{target}' differs from this model's, so it is not replaced. Choose another directory."
                )
        return {target: file.read_bytes() for target, file in files.items() if not target.exists()}


def _write_model(
    model: nn.Module, batch: Batch, path: Path, deployment: Deployment | None, dense: bool, kv_cache: bool
) -> None:
    file = deployment.file if deployment else None
    is_current = deployment is not None and deployment.matches_model(model)
    is_onnx, quantize_graph = (
        path.suffix.lower() == ".onnx",
        file.quantize_graph if isinstance(file, OnnxFile) else None,
    )
    if quantize_graph and not is_onnx:
        raise SecateurError(f"An int8 result is an ONNX file, so '{path}' must end in .onnx.")
    if quantize_graph and not is_current:
        raise SecateurError(_STALE_MESSAGE)
    if file and is_current and is_onnx and not kv_cache:
        with stage_file(path) as staging:
            file.write_to(staging)
        for restriction in file.restrictions:
            warnings.warn(restriction, stacklevel=4)
    elif quantize_graph:
        export_model(convert_to_float32(unwrap_model(model)), batch, path, kv_cache=True, transform=quantize_graph)
    else:
        export_model(model, batch, path, dense=dense, kv_cache=kv_cache)


def _write_gguf(model: nn.Module, path: Path, deployment: Deployment | None) -> None:
    """The file has its tokenizer inside, and always runs with a cache."""
    if deployment is None or deployment.file.suffix != GgufFile.suffix:
        raise SecateurError(
            "A GGUF file is verified while pruning, and limits the widths. Prune with runtime='llama.cpp'."
        )
    if path.suffix.lower() != GgufFile.suffix:
        raise SecateurError(f"The result for llama.cpp is a GGUF file, so '{path}' must end in .gguf.")
    if not deployment.matches_model(model):
        raise SecateurError(_STALE_MESSAGE)
    with stage_file(path) as staging:
        deployment.file.write_to(staging)


def export_with_preprocessor(
    model: nn.Module,
    batch: Batch,
    path: PathLike,
    deployment: Deployment | None,
    preprocessor: Any,
    *,
    dense: bool = False,
    kv_cache: bool = False,
) -> None:
    """Write the file of `deployment` if it still describes `model`, and otherwise a new export."""
    if Path(path).suffix.lower() == GgufFile.suffix or (deployment and deployment.file.suffix == GgufFile.suffix):
        _write_gguf(model, Path(path).expanduser(), deployment)
        return
    target = check_export_path(path)
    if preprocessor is None and deployment is not None:
        preprocessor = find_preprocessor(unwrap_model(model))
    check_preprocessor(unwrap_model(model), preprocessor)
    files = render_preprocessor(preprocessor, target)
    _write_model(model, batch, target, deployment, dense, kv_cache)
    for file, content in files.items():
        write_atomically(file, content)
