"""The JSON manifest of a checkpoint. docs/checkpoints.md describes the format."""

import hashlib
import json
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from secateur.core.errors import CheckpointError
from secateur.graph.configs import TOKEN_SETTING_PATTERN

FORMAT = 4
MANIFEST, WEIGHTS = "secateur.json", "pruned.safetensors"
STOCK_WEIGHTS = "model.safetensors"
_WEIGHTS_PATTERN = r"^(pruned|model)(-[0-9]{5}-of-[0-9]{5})?\.safetensors$"
MAX_MANIFEST_BYTES = 256 * 2**20
_FORMAT_1_FIELDS = {"format", "model_class", "source", "tensors", "sizes"}

Count = Annotated[int, Field(ge=0, lt=2**40)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


def _check_indices(kept: list[int], size: int) -> None:
    if not all(low < high for low, high in pairwise([*kept, size])):
        raise ValueError("the kept indices must ascend and lie below the size")


class CutAxis(_StrictModel):
    dim: Count
    size: Count
    kept: list[Count]

    @model_validator(mode="after")
    def _validate_indices(self) -> Self:
        _check_indices(self.kept, self.size)
        return self


def _check_pruned_size(dense: int, pruned: int) -> None:
    if not 0 < pruned <= dense:
        raise ValueError("the pruned size must be positive, and at most the dense size")


class SizeAttribute(_StrictModel):
    module: str
    name: str
    item: Count | None
    dense: Count
    pruned: Count

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        _check_pruned_size(self.dense, self.pruned)
        return self


class ModelSource(_StrictModel):
    """How to build the dense model again, without its weights."""

    library: Literal["timm", "torchvision", "transformers", "sentence-transformers"]
    name: str
    options: dict[str, Any]


class ConfigEntry(_StrictModel):
    """An entry of a transformers config. `dense` is None if the config derived it from other entries."""

    dense: Count | None
    pruned: Count

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        _check_pruned_size(self.pruned if self.dense is None else self.dense, self.pruned)
        return self


class PackedLayer(_StrictModel):
    module: str
    block: Annotated[list[Count], Field(min_length=2, max_length=2)]


class DroppedModule(_StrictModel):
    module: Annotated[str, Field(min_length=1)]
    items: Annotated[int, Field(ge=0, le=64)]


class CutStack(_StrictModel):
    size: Count
    kept: Annotated[list[Count], Field(min_length=1)]
    config: dict[str, Count | list[JsonValue]]
    """The dense values of the entries that count the children, or list one item for each."""

    @model_validator(mode="after")
    def _validate_indices(self) -> Self:
        _check_indices(self.kept, self.size)
        return self


class History(_StrictModel):
    """The cumulative changes relative to the dense model, over any number of pruning runs."""

    tensors: dict[str, list[CutAxis]] = {}
    sizes: list[SizeAttribute] = []
    config: dict[str, ConfigEntry] = {}
    layers: dict[str, CutStack] = {}
    generation: dict[Annotated[str, Field(pattern=TOKEN_SETTING_PATTERN)], JsonValue] = {}
    vocabulary_size: Count | None = None
    """Given if tokens were removed, after which the original tokenizer no longer fits."""


class Preprocessing(_StrictModel):
    """The values of the command line's flags that determine how inputs and labels are encoded."""

    image_size: str | None = None
    mean: str | None = None
    std: str | None = None
    max_length: Annotated[int, Field(ge=2)] | None = None
    class_names: list[str] | None = None


class Manifest(History):
    format: Annotated[int, Field(ge=1)]
    digest: str = ""
    model_class: str
    source: ModelSource | None
    blocks: list[PackedLayer] = []
    dropped: list[DroppedModule] = []
    files: dict[Annotated[str, Field(pattern=_WEIGHTS_PATTERN)], str] = {}
    """The SHA-256 of each file of weights. Format 1 has none."""
    stock_module: str = ""
    """The module to which the tensor names in model.safetensors are relative."""
    preprocessing: Preprocessing = Preprocessing()


def compute_manifest_digest(content: dict[str, Any]) -> str:
    """The SHA-256 of `content` as canonical JSON, excluding its "digest" field."""
    fields = {key: value for key, value in content.items() if key != "digest"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def serialize_manifest(manifest: Manifest) -> str:
    content = json.loads(json.dumps(manifest.model_dump()))  # as it will be read, with string keys
    return json.dumps(content | {"digest": compute_manifest_digest(content)})


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise CheckpointError(f"'{path}' is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB.")
        content = json.loads(path.read_bytes())
        digest = compute_manifest_digest(content) if isinstance(content, dict) else None
    except OSError as error:
        raise CheckpointError(f"'{directory}' is not a Secateur checkpoint: {MANIFEST}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"'{path}' is damaged: {error}.") from error
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT:
        raise CheckpointError(f"'{directory}' has format {version}; this Secateur reads up to {FORMAT}. Upgrade it.")
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = f" at '{'.'.join(map(str, first_error['loc']))}'" if first_error["loc"] else ""
        raise CheckpointError(f"'{path}' is damaged{location}: {first_error['msg']}.") from error
    if (manifest.format > 1 or content.keys() - _FORMAT_1_FIELDS) and manifest.digest != digest:
        raise CheckpointError(f"'{path}' was edited or damaged after it was saved: its digest differs.")
    return manifest
