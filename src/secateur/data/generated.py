"""Calibration data that a language model writes itself."""

from typing import Any

import torch
from torch import Tensor

from secateur.core.errors import DataError
from secateur.core.models import preserve_model_state, seed_generators
from secateur.core.progress import track_progress
from secateur.graph.output_comparison import suppress_warnings

_MAX_SAMPLES, _LENGTH = 256, 128
"""Generating is far slower than reading, and 32,768 tokens determine the widest layers of a small model."""
_GENERATION_BATCH_SIZE, _BATCH_SIZE = 32, 4
_PLACEHOLDER = "SECATEUR_PLACEHOLDER"


def generate_tokens(model: Any, prompts: Tensor, count: int, seed: int | None = None) -> Tensor:
    """`prompts` with `count` more tokens: greedy ones, or with a `seed`, samples of the model's own distribution."""
    from transformers import GenerationConfig

    sampling = (
        {"do_sample": False} if seed is None else {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    )
    config = GenerationConfig(max_new_tokens=count, use_cache=True, repetition_penalty=1.0, **sampling)
    prompts = prompts.to(model.device)
    with preserve_model_state(model), torch.no_grad(), suppress_warnings(), seed_generators(seed or 0):
        model.generation_config = GenerationConfig()  # so that no stop token or penalty of the model's applies
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), generation_config=config).cpu()


def _list_prompts(tokenizer: Any) -> list[list[int]]:
    """The start of a document and, for a chat model, of a user's turn, which the model then invents."""
    start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    prompts = [] if start_id is None else [[start_id]]
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template([{"role": "user", "content": _PLACEHOLDER}], tokenize=False)
        prompts.append(tokenizer(text.partition(_PLACEHOLDER)[0], add_special_tokens=False)["input_ids"])
    return [prompt for prompt in prompts if prompt]


def generate_calibration_data(model: Any, tokenizer: Any, sample_count: int, seed: int) -> list[dict[str, Tensor]]:
    if not (prompts := _list_prompts(tokenizer)):
        raise DataError("The tokenizer has no start or end token to generate from, so `data` is required.")
    limit, batches = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2 * _LENGTH, []
    starts = range(0, sample_count := min(sample_count, _MAX_SAMPLES), _GENERATION_BATCH_SIZE)
    for index, start in enumerate(track_progress(starts, "Generating data")):
        prompt = torch.tensor(prompts[index % len(prompts)]).repeat(
            min(_GENERATION_BATCH_SIZE, sample_count - start), 1
        )
        tokens = generate_tokens(model, prompt, min(_LENGTH - 1, limit - prompt.shape[1]), hash((seed, index)) % 2**32)
        batches += [{"input_ids": rows} for rows in tokens.split(_BATCH_SIZE)]
    return batches
