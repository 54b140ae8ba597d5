"""Text encoding: padded sentences and sentence pairs, or fixed-length token blocks for a language model."""

import copy
import random
import re
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from secateur.checkpoint.sentence_models import get_backbone, is_sentence_model
from secateur.core.errors import DataError
from secateur.core.models import get_forward_parameters
from secateur.data.columns import Row
from secateur.data.models import LoadedModel
from secateur.data.options import ReaderOptions, warn
from secateur.data.padding import choose_pad_token_id, choose_padding_side
from secateur.tasks.causal_lm import CausalLMTask
from secateur.tasks.registry import detect_task

_DEFAULT_MAX_LENGTH = 512
_DEFAULT_BLOCK_LENGTH = 128
_TOKENIZER_BATCH_SIZE = 64
_PASSAGE = re.compile(r".{1,4096}(?=\s|$)|.{1,4096}", re.DOTALL)


def _get_texts(row: Row) -> list[str]:
    texts = [row[role] for role in ("text", "pair") if role in row]
    for text in texts:
        if not isinstance(text, str):
            raise DataError(f"The text on {row['where']} is {repr(text)[:60]}, not a string.")
    return list(map(str, texts))


def split_passages(rows: list[Row], generator: random.Random) -> list[Row]:
    """Split long documents into shuffled passages, so that the first few do not fill the calibration set."""
    passages = [
        {"text": passage, "where": row["where"]}
        for row in rows
        for passage in _PASSAGE.findall("\n".join(_get_texts(row))) or [""]
    ]
    return generator.sample(passages, len(passages)) if len(passages) > len(rows) else passages


def embed_sentences(model: Any, batch: Any) -> dict[str, Tensor]:
    """The `forward` function of a SentenceTransformer, which takes one mapping and mutates it."""
    features = batch[0] if isinstance(batch, list | tuple) else batch
    return {"sentence_embedding": model(dict(features))["sentence_embedding"]}


class TextEncoder:
    def __init__(self, loaded: LoadedModel, reader_options: ReaderOptions) -> None:
        self.model: Any = loaded.model
        model, preprocessor = get_backbone(self.model), loaded.get_preprocessor()
        # Copied because the original is saved, and a tokenizer retains the padding and truncation of its last call.
        self.tokenizer = tokenizer = copy.deepcopy(getattr(preprocessor, "tokenizer", preprocessor))
        max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        # The RoBERTa family starts its position ids at `padding_idx + 1`.
        offset = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
        first_position = 0 if offset is None else offset + 1
        limit = max_positions - first_position if max_positions > 0 else tokenizer.model_max_length
        if reader_options.max_length and reader_options.max_length > limit:
            raise DataError(f"--max-length {reader_options.max_length} is more than the model's {limit} positions.")
        self.is_causal_lm = isinstance(detect_task(self.model), CausalLMTask)
        default = _DEFAULT_BLOCK_LENGTH if self.is_causal_lm else min(_DEFAULT_MAX_LENGTH, tokenizer.model_max_length)
        self.max_length = reader_options.max_length or min(default, limit)
        self.padding_side: str | None = None
        """None if texts cannot be padded, which forces a batch size of 1."""
        if not self.is_causal_lm:
            self._choose_padding()

    def _choose_padding(self) -> None:
        self.pad_token_id: int | None = None
        if not is_sentence_model(self.model):
            self.pad_token_id = choose_pad_token_id(self.model, self.tokenizer)
            # A placeholder, whose id `_tokenize_texts` replaces.
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.convert_ids_to_tokens(0)
        forward = embed_sentences if is_sentence_model(self.model) else None
        self.padding_side = choose_padding_side(self.model, forward, self._tokenize_texts)
        if self.padding_side is None:
            warn(f"Padding changes the outputs of this {type(self.model).__name__}, so the batch size is 1.")

    def _tokenize_texts(self, texts: list[Any], padding_side: str) -> dict[str, Any]:
        """Each of `texts` is a string or a pair of strings."""
        options: dict[str, Any] = {"max_length": self.max_length, "padding_side": padding_side}
        if is_sentence_model(self.model):
            prompt = self.model.prompts.get(self.model.default_prompt_name)
            features = self.model.preprocess(texts, prompt=prompt, processing_kwargs={"text": options})
            return {key: value for key, value in features.items() if key != "modality" or value != "text"}
        options |= {"padding": True, "truncation": True, "return_attention_mask": True, "return_tensors": "pt"}
        inputs = dict(self.tokenizer(texts, **options))
        if self.pad_token_id is not None:
            inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, self.pad_token_id)
        if "attention_mask" not in [*get_forward_parameters(self.model), *self.tokenizer.model_input_names]:
            del inputs["attention_mask"]
        return inputs

    def encode_padded(self, rows: list[Row]) -> dict[str, Any]:
        texts = [parts[0] if len(parts) == 1 else tuple(parts) for parts in map(_get_texts, rows)]
        return self._tokenize_texts(texts, self.padding_side or "right")

    def encode_blocks(self, rows: Iterable[Row], batch_size: int) -> Iterator[dict[str, Tensor]]:
        """Concatenate `rows` and split the tokens into blocks. A shorter final block is a separate batch."""
        texts = batched(("\n".join([*_get_texts(row), ""]) for row in rows), _TOKENIZER_BATCH_SIZE, strict=False)
        lines = (line for chunk in texts for line in self.tokenizer(list(chunk), verbose=False)["input_ids"])
        all_blocks = batched((token for line in lines for token in line), self.max_length, strict=False)
        for blocks in map(list, batched(all_blocks, batch_size, strict=False)):
            short_blocks = [blocks.pop()] if len(blocks[-1]) < self.max_length else []
            yield from ({"input_ids": torch.tensor(ids)} for ids in (blocks, short_blocks) if ids and len(ids[0]) > 1)
