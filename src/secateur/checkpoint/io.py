"""Writing and reading checkpoint directories."""

import re
import shutil
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from secateur.checkpoint import history as histories
from secateur.checkpoint import preprocessing
from secateur.checkpoint.assembly import TRANSFORMS, assemble_model, build_meta_model
from secateur.checkpoint.libraries import build_dense_model, list_candidate_sources
from secateur.checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    Manifest,
    ModelSource,
    read_manifest,
    serialize_manifest,
)
from secateur.checkpoint.sentence_models import find_backbone_name
from secateur.checkpoint.weight_files import read_weights, write_weights
from secateur.core.errors import CheckpointError, SecateurError, describe_error
from secateur.core.files import ModelFile, PathLike, stage_directory
from secateur.core.model_validation import unwrap_model
from secateur.core.models import get_state, seed_generators

# Substrings of the module attributes that are not part of the architecture.
_IGNORED_ATTRIBUTES = re.compile(
    "training|drop|momentum|inplace|name_or_path|gradient_checkpointing|trust_remote_code|use_kernels"
)


def _describe_architecture(model: nn.Module) -> dict[str, Any]:
    """The module classes, tensor shapes and scalar attributes of `model`."""
    description: dict[str, Any] = {name: tuple(tensor.shape) for name, tensor in get_state(model).items()}
    for name, module in model.named_modules():
        description[f"{name}:"] = str(type(module))  # a parametrised module gets a new class each time
        if "Dropout" in type(module).__name__:
            continue
        for key, value in vars(module).items():
            items = list(value) if isinstance(value, tuple | list) else [value]
            is_ignored = key.startswith("_") or _IGNORED_ATTRIBUTES.search(key)
            if not is_ignored and all(isinstance(item, int | float | str) for item in items):
                description[f"{name}:{key}"] = items
    return description


def _build_empty_model(source: ModelSource, directory: Path) -> nn.Module:
    """Build the dense model, on the meta device if possible, which skips allocation and initialisation."""
    with seed_generators(0), warnings.catch_warnings(action="ignore"):
        with suppress(NotImplementedError, RuntimeError, TypeError), torch.device("meta"):
            model = build_dense_model(source, directory)
            attributes = (value for module in model.modules() for value in vars(module).values())
            if not any(isinstance(value, Tensor) for value in attributes):  # the checkpoint omits those
                return model
        return build_dense_model(source, directory)


def _find_source(
    model: nn.Module, manifest: Manifest, weights: Mapping[str, Tensor], directory: Path
) -> ModelSource | None:
    expected = _describe_architecture(model)
    for source in list_candidate_sources(model, manifest):
        with suppress(Exception):  # a wrong candidate can raise any exception
            rebuilt = _describe_architecture(build_meta_model(manifest, _build_empty_model(source, directory), weights))
            unmatched = {key for key in expected.keys() ^ rebuilt.keys() if ":" not in key[:-1]}
            if not unmatched and all(expected.get(key, value) == value for key, value in rebuilt.items()):
                return source
    return None


def write_checkpoint(
    model: nn.Module,
    directory: PathLike,
    documents: Mapping[str, str],
    preprocessor: Any,
    model_file: ModelFile | None = None,
) -> None:
    """Save the pruned `model`, its `model_file`, and `documents`, which maps file names to their text."""
    model = unwrap_model(model)
    if histories.get_history(model) is None and not histories.has_replaced_modules(model):
        raise CheckpointError("This model did not come from secateur.prune or secateur.load: it has no history.")
    base_manifest = Manifest(
        format=FORMAT,
        model_class=type(model).__name__,
        source=None,
        stock_module=find_backbone_name(model),
        preprocessing=preprocessing.get_preprocessing(model),
        **{name: value for transform in TRANSFORMS for name, value in transform.describe_model(model).items()},
    )
    with stage_directory(directory) as staging:
        preprocessor = preprocessing.find_preprocessor(model) if preprocessor is None else preprocessor
        if preprocessor is not None:
            preprocessing.check_preprocessor(model, preprocessor)
            preprocessing.save_preprocessor(preprocessor, staging)
        try:
            files = write_weights(model, histories.is_stock_loadable(model, base_manifest), staging)
        except SafetensorError as error:
            raise CheckpointError(f"Cannot write '{directory}': {error}.") from error
        source = _find_source(model, base_manifest, get_state(model), staging)
        manifest = base_manifest.model_copy(update={"source": source, "files": files})
        for name, text in {MANIFEST: serialize_manifest(manifest), **documents}.items():
            (staging / name).write_text(text, encoding="utf-8")
        if model_file is not None:
            model_file.write_to(staging / f"model{model_file.suffix}")
        for path in staging.rglob("*.safetensors"):
            shutil.copymode(staging / MANIFEST, path)  # safetensors ignores the umask


def save(model: nn.Module, folder: PathLike, *, preprocessor: Any = None) -> None:
    """Save a pruned model, for instance after fine-tuning it.

    Args:
        model: A model from `prune` or `load`.
        folder: The output directory, which must be new or empty.
        preprocessor: The transformers tokenizer or processor to save with the model. By default, a model from `load`
            keeps that of its checkpoint.
    """
    write_checkpoint(model, folder, {}, preprocessor)


def _build_from_manifest(manifest: Manifest, directory: PathLike) -> nn.Module:
    if manifest.source is None:
        raise CheckpointError(
            f"Secateur cannot build the {manifest.model_class} in '{directory}' by itself. Pass a fresh dense "
            f"instance: secateur.load(folder, model={manifest.model_class}(...))."
        )
    try:
        return _build_empty_model(manifest.source, Path(directory).expanduser())
    except SecateurError:
        raise
    except Exception as error:
        raise CheckpointError(f"Cannot build the model in '{directory}': {describe_error(error)}") from error


def load(folder: PathLike, model: nn.Module | None = None) -> Any:
    """Load a pruned model, on the CPU and in eval mode.

    Args:
        folder: The checkpoint directory.
        model: A new dense instance, which is used as a template and not changed. Not needed for timm, torchvision,
            transformers and sentence-transformers models, which are built from the checkpoint.
    """
    path = Path(folder).expanduser()
    manifest = read_manifest(path)
    weights = read_weights(path, manifest)
    dense = _build_from_manifest(manifest, folder) if model is None else unwrap_model(model)
    try:
        pruned = assemble_model(manifest, dense, weights).eval()
    except CheckpointError as error:
        raise CheckpointError(
            f"'{folder}' does not fit this {type(dense).__name__}: {error}. "
            f"It was saved from a {manifest.model_class}, which must be passed in its dense form."
        ) from None
    histories.attach_history(pruned, manifest)
    preprocessing.attach_preprocessing(pruned, manifest.preprocessing)
    preprocessing.attach_origin(pruned, path, manifest)
    if manifest.source and manifest.source.library == "transformers" and model is None:
        vars(pruned)["name_or_path"] = str(path.resolve())  # where its tokenizer now is
    return pruned
