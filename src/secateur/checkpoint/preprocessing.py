"""What a checkpoint records about its model's inputs: the data flags, and a tokenizer or image processor."""

import logging
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from secateur.checkpoint.history import get_history
from secateur.checkpoint.manifest import History, Manifest, Preprocessing, read_manifest
from secateur.checkpoint.sentence_models import is_sentence_model
from secateur.core.errors import CheckpointError, describe_error, import_optional

_SETTINGS_ATTRIBUTE, _ORIGIN_ATTRIBUTE = "_secateur_preprocessing", "_secateur_origin"
PREPROCESSOR_CONFIGS = "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"


def get_preprocessing(model: nn.Module) -> Preprocessing:
    return Preprocessing.model_validate_json(vars(model).get(_SETTINGS_ATTRIBUTE, "{}"))


def attach_preprocessing(model: nn.Module, preprocessing: Preprocessing) -> None:
    vars(model)[_SETTINGS_ATTRIBUTE] = preprocessing.model_dump_json()


def get_vocabulary_size(model: nn.Module) -> int | None:
    config: Any = getattr(model, "config", None)
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else None
    return getattr(text_config, "vocab_size", None)


def has_preprocessor(directory: Path) -> bool:
    return any((directory / name).is_file() for name in PREPROCESSOR_CONFIGS)


def attach_origin(model: nn.Module, directory: Path, manifest: Manifest) -> None:
    """Record the checkpoint that `model` was loaded from, so that a later save can copy its preprocessor."""
    origin = str(directory.resolve()), manifest.digest, get_vocabulary_size(model)
    vars(model)[_ORIGIN_ATTRIBUTE] = origin if has_preprocessor(directory) else None


def load_preprocessor(origin: str, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    processors = import_optional("transformers", "transformers").AutoProcessor
    preprocessor = processors.from_pretrained(origin, trust_remote_code=trust_remote_code, revision=revision)
    # For a directory with no vocabulary, transformers creates a tokenizer that has only its special tokens.
    if hasattr(preprocessor, "vocab_size") and len(preprocessor) <= len(preprocessor.all_special_ids) + 1:
        raise ValueError("it has no vocabulary")
    return preprocessor


def get_origin_directory(model: nn.Module) -> str | None:
    """The checkpoint that `model` was loaded from, if that has a preprocessor and neither has changed since."""
    if origin := vars(model).get(_ORIGIN_ATTRIBUTE):
        directory, digest, vocabulary_size = origin
        with suppress(CheckpointError):
            if (read_manifest(Path(directory)).digest, get_vocabulary_size(model)) == (digest, vocabulary_size):
                return directory
    return None


def find_preprocessor(model: nn.Module) -> Any:
    """The preprocessor that is known to belong to `model`, or None.

    `name_or_path` does not identify it: it records neither `revision`, `subfolder` nor added tokens.
    """
    if is_sentence_model(model):
        return getattr(model, "processor", None)
    reason = "transformers does not record which one a model is used with"
    if origin := vars(model).get(_ORIGIN_ATTRIBUTE):
        reason = f"the checkpoint '{origin[0]}' or the model's vocab_size has changed since it was loaded"
    if directory := get_origin_directory(model):
        try:
            return load_preprocessor(directory)
        except (OSError, ValueError, ImportError) as error:
            reason = f"the one in '{directory}' cannot be loaded ({describe_error(error)})"
    if origin or getattr(model, "name_or_path", ""):
        logging.getLogger("secateur").warning(
            f"No tokenizer or image processor is written with the model: {reason}. To include one, pass "
            "preprocessor=tokenizer."
        )
    return None


def check_preprocessor(model: nn.Module, preprocessor: Any) -> None:
    """Refuse the tokenizer that a model had before tokens were removed from it."""
    size, tokenizer = (
        (get_history(model) or History()).vocabulary_size,
        getattr(preprocessor, "tokenizer", preprocessor),
    )
    if size is not None and isinstance(tokenizer, Sized) and len(tokenizer) > size:
        raise CheckpointError(
            f"The preprocessor has {len(tokenizer):,} tokens, and the model's vocabulary was pruned to {size:,}. "
            "Pass result.preprocessor, which has the new ids."
        )


def save_preprocessor(preprocessor: Any, directory: Path) -> None:
    if not hasattr(preprocessor, "save_pretrained"):
        raise CheckpointError(
            f"preprocessor must be a transformers tokenizer or processor, not {type(preprocessor).__name__}."
        )
    try:
        preprocessor.save_pretrained(directory)
    except Exception as error:  # a tokenizer reports a full disk as a bare Exception
        raise OSError(str(error)) from error
