"""Prompts cut from a batch, and PyTorch's greedy continuations of them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from secateur.core.batch import Batch
from secateur.core.errors import DataError
from secateur.core.nested import list_named_tensors
from secateur.export.generation_steps import Prompt, build_model_arguments
from secateur.export.shapes import resize_axis


@dataclass(frozen=True)
class Continuation:
    prompt: Prompt
    chunks: list[Tensor]
    """The decoder's `input_ids` on each step: the prompt, in one or two parts, then one token at a time."""
    logits: Tensor
    """The (sequences, steps, vocabulary) logits from which the tokens were chosen."""


def read_prompt(model: Any, batch: Batch, max_length: int) -> Prompt:
    """The sequences of `batch`, with at most `max_length` tokens for the decoder."""
    batch = batch.copy_to_model(model)
    named_tensors = list_named_tensors(batch.inputs)
    tensors = dict(named_tensors)
    if model.config.is_encoder_decoder:
        source = tensors.get(model.main_input_name, named_tensors[0][1])
        feeds = {model.main_input_name: source}
        if not source.is_floating_point():
            feeds[model.main_input_name] = source.long()
            feeds["attention_mask"] = tensors.get("attention_mask", torch.ones_like(source)).long()
        tokens = tensors.get("decoder_input_ids", torch.zeros(len(source), 1))
        return Prompt(tokens[:, :max_length].long(), None, feeds)
    prompt_tokens = batch.task.get_prompt(batch)
    other_names = [name for name, tensor in named_tensors if tensor.is_floating_point() and name != "attention_mask"]
    if prompt_tokens is None or other_names:
        raise DataError(f"kv_cache=True exports a decoder of token ids only, but the batch has {list(tensors)}.")
    is_token = next(iter(batch.get_token_masks()), torch.ones_like(prompt_tokens, dtype=torch.bool))
    is_token = is_token & (is_token.cumsum(1) <= max_length)
    order = is_token.long().argsort(dim=1, stable=True)[:, -max_length:]  # moves the padding to the left
    return Prompt(prompt_tokens.gather(1, order).long(), is_token.gather(1, order).long(), {})


def select_sequences(prompt: Prompt, count: int) -> Prompt:
    mask = None if prompt.mask is None else prompt.mask[:count]
    return Prompt(prompt.tokens[:count], mask, {name: tensor[:count] for name, tensor in prompt.encoder_feeds.items()})


def resize_prompt(prompt: Prompt, count: int, length: int, source_length: int) -> Prompt:
    """`count` sequences of the given lengths. Every sequence but the first gets padding, if there is room for it."""

    def resize_tokens(tokens: Tensor, size: int) -> tuple[Tensor, Tensor]:
        mask = torch.arange(size) >= torch.arange(count).clamp(max=size - 1)[:, None]
        return resize_axis(resize_axis(tokens, 0, count), 1, size, -size), mask.long()

    tokens, mask = resize_tokens(prompt.tokens, length)
    if prompt.mask is not None:
        return Prompt(tokens, mask, {})
    name, source = next(iter(prompt.encoder_feeds.items()))
    if "attention_mask" not in prompt.encoder_feeds:
        return Prompt(tokens, None, {name: resize_axis(source, 0, count)})
    source, mask = resize_tokens(source[:, :source_length], source_length)
    return Prompt(tokens, None, {name: source, "attention_mask": mask.flip(1)})


def generate_greedily(model: Any, prompt: Prompt, step_count: int, split_index: int = 0) -> Continuation:
    """Continue `prompt` with transformers' own loop and cache. The chunks split the prompt at `split_index`."""
    from transformers import GenerationMixin

    outputs: Any = GenerationMixin.generate(
        model,
        **build_model_arguments(prompt),
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        min_new_tokens=step_count,
        max_new_tokens=step_count,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    # `generate` may have prepended the decoder's start token.
    prefix, generated = outputs.sequences[:, :-step_count], outputs.sequences[:, -step_count:]
    chunks = [*prefix.tensor_split([split_index], 1), *generated.split(1, 1)[:-1]]
    return Continuation(prompt, [chunk for chunk in chunks if chunk.shape[1]], torch.stack(outputs.logits, 1))
