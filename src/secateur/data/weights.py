"""Loading state dicts in the formats and key layouts that training scripts save."""

import argparse
import json
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from secateur.checkpoint.sentence_models import get_backbone
from secateur.core.errors import ModelError, describe_error
from secateur.data.options import format_names
from secateur.graph.output_comparison import suppress_warnings

_PRETRAINED_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def find_pretrained_file(directory: Path) -> Path | None:
    """The weights file or shard index that `save_pretrained` wrote in `directory`."""
    return next((directory / name for name in _PRETRAINED_FILES if (directory / name).is_file()), None)


def _flatten_tensors(item: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Nested keys become dotted ones, so that a wrapping key is a prefix like `module.`."""
    if not isinstance(item, Mapping):
        return
    for key, value in item.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value
        else:
            yield from _flatten_tensors(value, f"{prefix}{key}.")


def _read_shards(index_path: Path) -> dict[str, Tensor]:
    try:
        shard_names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
        shard_paths = [index_path.with_name(name) for name in shard_names]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(
            f"'{index_path}' is not a shard index, whose weight_map names sibling files: {describe_error(error)}"
        ) from error
    return {name: tensor for path in shard_paths for name, tensor in _flatten_tensors(_read_file(path))}


def _read_file(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # a script's arguments: plain data
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"'{path}' is not a plain state dict: it is damaged, or holds Python objects, which could "
            "run code and are not read. Save the weights alone, with torch.save(model.state_dict(), ...)."
        ) from error
    except Exception as error:
        raise ModelError(f"Cannot read the weights in '{path}': {describe_error(error)}") from error


class Weights:
    """`FILE`, or `FILE:KEY` to choose among several models in one file."""

    def __init__(self, source: str) -> None:
        file, _, key = (source, "", "") if Path(source).expanduser().exists() else source.rpartition(":")
        if not (path := Path(file).expanduser()).is_file():
            raise ModelError(f"The weights file '{source}' does not exist, or is not a file.")
        content = _read_shards(path) if path.suffix.lower() == ".json" else _read_file(path)
        self.source, stored = source, dict(_flatten_tensors(content))
        self.tensors = {name: tensor for name, tensor in stored.items() if not key or name.startswith(f"{key}.")}
        if not self.tensors:
            keys = dict.fromkeys(name.partition(".")[0] for name in stored)
            raise ModelError(f"'{source}' holds no tensors. The file's keys with tensors: {format_names(keys)}.")

    def _select_tensors(self, model: nn.Module) -> dict[str, Tensor]:
        """The tensors under the key prefix that matches most of the `state_dict` keys of `model`."""
        names, prefixes = model.state_dict().keys(), Counter[str]()
        for key in self.tensors:
            starts = [0, *(index + 1 for index, char in enumerate(key) if char == ".")]
            prefixes.update(key[:start] for start in starts if key[start:] in names)
        best = [prefix for prefix, count in prefixes.items() if count == max(prefixes.values())] or [""]
        if len(best) > 1:
            raise ModelError(
                f"'{self.source}' holds several models that fit: {format_names(prefix[:-1] for prefix in best)}. "
                f"Name one, as in {self.source}:{max(best)[:-1]}."
            )
        return {key.removeprefix(best[0]): t for key, t in self.tensors.items() if key.startswith(best[0])}

    def count_classes(self, model: nn.Module) -> int | None:
        """The class count of the stored head, or None if it equals that of `model`."""
        stored, state = self._select_tensors(model), model.state_dict()
        head = next((name for name in reversed(state) if name in stored and state[name].ndim), None)
        return len(stored[head]) if head and stored[head].shape[:1] not in ((), state[head].shape[:1]) else None

    def _convert_keys(self, model: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """`stored` under the names of a transformers model, which `save_pretrained` may rename or split."""
        try:
            with suppress_warnings():
                converted, loading_info = type(model).from_pretrained(
                    None, config=model.config, state_dict=dict(stored), output_loading_info=True
                )
        except RuntimeError, ValueError:
            return stored  # load_into reports the mismatched tensor
        tensors = {name: t for name, t in converted.state_dict().items() if name not in loading_info["missing_keys"]}
        return tensors | dict.fromkeys(sorted(loading_info["unexpected_keys"]), torch.empty(0))

    def load_into(self, model: nn.Module) -> None:
        if not self._select_tensors(model).keys() & model.state_dict().keys():
            model = get_backbone(model)  # a sentence-transformers directory stores its backbone alone
        stored, state = self._select_tensors(model), model.state_dict(keep_vars=True)
        if stored.keys() - state.keys() and hasattr(model, "base_model_prefix"):
            stored = self._convert_keys(model, stored)
        mismatch = f"'{self.source}' does not fit this {type(model).__name__}"
        try:
            missing, unexpected = model.load_state_dict(stored, strict=False)
        except RuntimeError as error:
            raise ModelError(f"{mismatch}: {str(error).splitlines()[:2][-1].strip()}") from error
        loaded = {id(state[name]) for name in stored if name in state}
        if missing := [name for name in missing if id(state.get(name)) not in loaded]:  # tied: stored once
            raise ModelError(f"{mismatch}: it lacks {format_names(missing, 3)}, and has {format_names(stored, 3)}.")
        if unexpected:
            raise ModelError(f"{mismatch}: the model has no {format_names(unexpected, 3)}.")
