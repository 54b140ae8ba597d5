"""The forms of data that only a causal language model takes, and its sample generations for the report."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from secateur.calibration.reader import BatchReader
from secateur.checkpoint.preprocessing import get_vocabulary_size
from secateur.config import PruneConfig
from secateur.context import PruningContext
from secateur.core.batch import Metric
from secateur.core.errors import DataError
from secateur.data.chats import ChatBatches, ChatEncoder, is_text_data
from secateur.data.generated import generate_calibration_data, generate_tokens
from secateur.data.tokenizers import TokenizerSource
from secateur.structures.protocol import Candidate
from secateur.tasks.causal_lm import CausalLMTask
from secateur.tasks.metrics import BitsPerByte, resolve_metric
from secateur.vocabulary.tokenizer import TokenizerStructure

_PROMPTS = "The capital of France is", "Water boils when", "Here is how to make tea:"
"""Fixed, since a report travels with the model and must not quote the user's data."""
_GENERATED_TOKENS = 20


def encode_text_data(data: Any, name: str, reader: BatchReader, tokenizers: TokenizerSource) -> Any:
    """`data` as batches if it holds chats or texts for a language model, and otherwise unchanged."""
    if reader.forward is not None or not isinstance(reader.task, CausalLMTask) or not is_text_data(data):
        return data
    return ChatBatches(data, name, ChatEncoder.from_model(reader.model, tokenizers.get_tokenizer()))


def generate_data(reader: BatchReader, tokenizers: TokenizerSource, config: PruneConfig) -> Iterable[Any]:
    if not isinstance(reader.task, CausalLMTask):
        raise DataError("`data` is required. Only a causal language model can generate its own.")
    return generate_calibration_data(reader.model, tokenizers.get_tokenizer(), config.samples, config.seed)


def choose_metric(reader: BatchReader, tokenizers: TokenizerSource, config: PruneConfig) -> Metric | None:
    """None leaves the choice to the task. Perplexities under different tokenizers would not be comparable."""
    if config.metric is not None:
        return resolve_metric(config.metric)
    if "vocabulary" not in config.reductions or not isinstance(reader.task, CausalLMTask):
        return None
    structure = TokenizerStructure(tokenizers.get_tokenizer())
    size = max(max(structure.tokens) + 1, get_vocabulary_size(reader.model) or 0)
    return BitsPerByte(torch.tensor([structure.count_bytes(token_id) for token_id in range(size)]))


def _continue_prompt(model: Any, tokenizer: Any, prompt: str) -> str:
    ids = torch.tensor([tokenizer(prompt)["input_ids"]])
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    # An index beyond an embedding would abort the CUDA context.
    if ids.max() >= len(model.get_input_embeddings().weight) or ids.numel() >= positions:
        raise DataError(f"The model cannot read the prompt {prompt!r}.")
    tokens = generate_tokens(model, ids, int(min(_GENERATED_TOKENS, positions - ids.numel())))
    return tokenizer.decode(tokens[0, ids.numel() :])


def compare_generations(context: PruningContext, candidate: Candidate) -> list[dict[str, str]]:
    """Greedy continuations by both models in PyTorch, if this is a language model with a known tokenizer."""
    if context.tokenizers.preprocessor is None or not isinstance(context.calibration.first_batch.task, CausalLMTask):
        return []
    pairs, rows = [(context.dense_model, context), (candidate.model, candidate.get_context(context))], []
    for prompt in _PROMPTS:
        with suppress(Exception):  # some models cannot generate from text alone, which must not discard the result
            before, after = (_continue_prompt(model, own.tokenizers.get_tokenizer(), prompt) for model, own in pairs)
            rows.append({"prompt": prompt, "before": before, "after": after})
    return rows
