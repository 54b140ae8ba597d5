"""The encoder and the decoding step of a transformers model, as functions of named tensors.

The names are those of Optimum and transformers.js.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from secateur.core.errors import ModelError
from secateur.core.models import get_forward_parameters
from secateur.export.decoding import get_cache_keyword

type Feeds = dict[str, Tensor]
type GraphRunner = Callable[[Feeds], Feeds]

PAST_PREFIX, PRESENT_PREFIX = "past_key_values.", "present."
_PLAIN_LAYER_TYPES = "DynamicLayer", "DynamicSlidingWindowLayer"


@dataclass(frozen=True)
class Prompt:
    tokens: Tensor
    """The decoder's first tokens."""
    mask: Tensor | None
    """The left-padded attention mask of `tokens`. An encoder-decoder model has none."""
    encoder_feeds: Feeds


def run_encoder(model: Any, feeds: Feeds) -> Feeds:
    return {"last_hidden_state": model.get_encoder()(**feeds)[0]}


def _list_cache_parts(cache: Any) -> dict[str, Any]:
    """The caches of self-attention and cross-attention, keyed by their infix in a tensor's name."""
    if hasattr(cache, "cross_attention_cache"):
        return {".decoder": cache.self_attention_cache, ".encoder": cache.cross_attention_cache}
    return {"": cache}


def _read_cache(cache: Any) -> Feeds:
    """The tensors of `cache` in layer order, under names such as `0.key` or `0.encoder.value`."""
    entries = [
        (index, f"{index}{infix}.{kind}", tensor)
        for infix, part in _list_cache_parts(cache).items()
        for index, layer in enumerate(part.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
        if tensor is not None
    ]
    return {name: tensor for _, name, tensor in sorted(entries, key=lambda entry: entry[0])}


def _append_after_first(update: Callable[..., Any], keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    return update(keys[:, :, 1:], values[:, :, 1:], *args, **kwargs)


def _build_cache(feeds: Feeds, is_encoder_decoder: bool) -> Any:
    """A cache that evicts nothing. A sliding window is then applied by the model's attention mask alone."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

    cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache()) if is_encoder_decoder else DynamicCache()
    for infix, part in _list_cache_parts(cache).items():
        for name, keys in feeds.items():
            if name.endswith(f"{infix}.key"):
                index, values = int(name.split(".")[1]), feeds[f"{name.removesuffix('key')}value"]
                part.layers += [DynamicLayer() for _ in range(len(part.layers), index + 1)]
                layer = part.layers[index]
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values
                if infix == ".encoder":
                    layer.update = partial(_append_after_first, layer.update)
    return cache


def _select_uncached_states(feeds: Feeds) -> Tensor:
    """The encoder's states whose keys are not cached yet: all on the first step, and none afterwards.

    One graph thus serves both, with no branch. An empty tensor cannot be reshaped into an inferred number of
    heads, so one extra position comes first, which `_append_after_first` drops.
    """
    states = feeds["encoder_hidden_states"]
    cached_length = next(tensor.shape[2] for name, tensor in feeds.items() if name.endswith(".encoder.key"))
    return torch.cat([states[:, :1], states.narrow(1, cached_length, states.shape[1] - cached_length)], 1)


def run_decoder(model: Any, feeds: Feeds) -> Feeds:
    """The logits of `input_ids`, and the cache with their keys and values appended."""
    is_encoder_decoder = "encoder_hidden_states" in feeds
    arguments: dict[str, Any] = {name: tensor for name, tensor in feeds.items() if not name.startswith(PAST_PREFIX)}
    if is_encoder_decoder:
        from transformers.modeling_outputs import BaseModelOutput

        arguments = {
            "decoder_input_ids": feeds["input_ids"],
            "encoder_outputs": BaseModelOutput(last_hidden_state=_select_uncached_states(feeds)),
            "attention_mask": feeds.get("encoder_attention_mask"),
        }
    cache = _build_cache(feeds, is_encoder_decoder)
    logits = model(**arguments, **{get_cache_keyword(model): cache}, use_cache=True, return_dict=True).logits
    return {"logits": logits} | {PRESENT_PREFIX + name: tensor for name, tensor in _read_cache(cache).items()}


def build_model_arguments(prompt: Prompt) -> Feeds:
    """`prompt` as the keyword arguments of `forward` and `generate`."""
    if prompt.mask is None:
        return prompt.encoder_feeds | {"decoder_input_ids": prompt.tokens}
    return {"input_ids": prompt.tokens, "attention_mask": prompt.mask}


def _create_empty_cache(model: Any, prompt: Prompt) -> Feeds:
    """The cache inputs for one sequence of length 0. Their shapes come from a run, as pruned layers differ."""
    outputs = model(**build_model_arguments(prompt), use_cache=True, return_dict=True)
    cache = next((output for output in outputs.values() if hasattr(output, "get_seq_length")), None)
    parts = _list_cache_parts(cache).values()
    unsupported = {type(part).__name__ for part in parts} - {"DynamicCache"}
    unsupported = unsupported or {type(layer).__name__ for part in parts for layer in part.layers}
    if unsupported := unsupported.difference(_PLAIN_LAYER_TYPES):
        found = "returns no cache" if cache is None else f"has a cache of type {', '.join(sorted(unsupported))}"
        raise ModelError(f"kv_cache=True needs a cache of attention keys and values only, but the model {found}.")
    return {PAST_PREFIX + name: tensor[:1, :, :0].clone() for name, tensor in _read_cache(cache).items()}


class DecoderInterface:
    """Builds the decoder's feeds as a client does."""

    def __init__(self, model: Any, prompt: Prompt) -> None:
        self._empty_cache = _create_empty_cache(model, prompt)
        self._takes_positions = "position_ids" in get_forward_parameters(model)

    def iterate_steps(
        self, runners: Mapping[str, GraphRunner], prompt: Prompt, chunks: Sequence[Tensor]
    ) -> Iterator[tuple[Feeds, Feeds]]:
        """The feeds and outputs of the decoder on each of `chunks`, which hold the prompt's tokens and later ones."""
        state = {name: tensor.repeat(len(prompt.tokens), 1, 1, 1) for name, tensor in self._empty_cache.items()}
        context: Feeds = {}
        if prompt.mask is None:
            context["encoder_hidden_states"] = runners["encoder"](prompt.encoder_feeds)["last_hidden_state"]
            if "attention_mask" in prompt.encoder_feeds:
                context["encoder_attention_mask"] = prompt.encoder_feeds["attention_mask"]
        length = 0
        for tokens in chunks:
            length += tokens.shape[1]
            if prompt.mask is not None:
                # Negative padding truncates the mask, for a chunk that ends inside the prompt.
                mask = torch.nn.functional.pad(prompt.mask, (0, length - prompt.mask.shape[1]), value=1)
                context["attention_mask"] = mask
                if self._takes_positions:
                    context["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            feeds = {name: tensor.contiguous() for name, tensor in ({"input_ids": tokens} | context | state).items()}
            outputs = runners["decoder"](feeds)
            yield feeds, outputs
            state = {name: outputs[name.replace(PAST_PREFIX, PRESENT_PREFIX)] for name in state}
