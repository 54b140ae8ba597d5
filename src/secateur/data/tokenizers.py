"""The tokenizer of a model that was passed from Python."""

import copy
import tempfile
from contextlib import suppress
from typing import Any

from torch import nn

from secateur.checkpoint.preprocessing import get_origin_directory
from secateur.core.errors import ModelError, SecateurError
from secateur.data.models import LoadedModel, get_input_weight


class TokenizerSource:
    """`preprocessor` is the one that was given, or the one that has been looked up since."""

    def __init__(self, model: nn.Module, preprocessor: Any) -> None:
        self._model, self.preprocessor = model, preprocessor

    def find_preprocessor(self) -> Any:
        """None if the model's preprocessor cannot be identified."""
        with suppress(SecateurError):
            self.get_tokenizer()
        return self.preprocessor

    def replace_tokenizer(self, model: nn.Module, tokenizer: Any) -> TokenizerSource:
        """The source for `model`, whose vocabulary was pruned. A processor keeps its other parts."""
        if not hasattr(self.preprocessor, "tokenizer"):
            return TokenizerSource(model, tokenizer)
        with tempfile.TemporaryDirectory() as directory:  # reloaded, since a processor caches token ids
            processor = copy.copy(self.preprocessor)
            processor.tokenizer = tokenizer
            processor.save_pretrained(directory)
            return TokenizerSource(model, type(processor).from_pretrained(directory))

    def get_tokenizer(self) -> Any:
        """By default that of the model's checkpoint, or of its `name_or_path` if the embeddings there are the same."""
        if self.preprocessor is None:
            origin, has_name = get_origin_directory(self._model), bool(vars(self._model).get("name_or_path"))
            weight = None
            with suppress(NotImplementedError):  # from get_input_embeddings
                weight = get_input_weight(self._model) if has_name else None
            try:
                self.preprocessor = LoadedModel(
                    self._model, origin=origin, factory_input_weight=weight
                ).get_preprocessor()
            except ModelError as error:
                raise ModelError(
                    "This needs the model's tokenizer, and its name_or_path does not identify one. "
                    "Pass preprocessor=tokenizer."
                ) from error
        return getattr(self.preprocessor, "tokenizer", self.preprocessor)
