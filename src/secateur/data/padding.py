"""Padding texts so that each row of a batch gives the output of its unpadded text."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from secateur.calibration.reader import BatchReader
from secateur.checkpoint.preprocessing import get_vocabulary_size
from secateur.core.batch import Forward
from secateur.core.batching import run_forward
from secateur.core.errors import DataError
from secateur.graph.output_comparison import compute_output_error, get_tolerance

type Encoder = Callable[[list[str], str], dict[str, Any]]
"""Tokenises texts, padded on the given side."""

_SHORT_TEXT, _LONG_TEXT = "a", "a very good film, and a very bad film"


def choose_pad_token_id(model: Any, tokenizer: Any) -> int | None:
    """The id by which the model recognises padding. A config that has no valid one is given one.

    A decoder classifies the last token that differs from `config.pad_token_id`, whatever the attention mask.
    """
    config = model.config.get_text_config()
    valid_ids = range(get_vocabulary_size(model) or len(tokenizer))
    previous_id = getattr(config, "pad_token_id", None)
    if previous_id is not None and previous_id in valid_ids:
        return previous_id
    # The model would skip a token that ends a text, such as an EOS that the tokenizer appends.
    final_id = tokenizer(_SHORT_TEXT)["input_ids"][-1]
    candidates = tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id
    pad_id = next((i for i in candidates if i is not None and i in valid_ids and i != final_id), None)
    if pad_id is not None:
        config.pad_token_id = pad_id
        # Modules copy the id from the config, and a checkpoint must rebuild them from that config.
        stale_ids = () if previous_id is None else (previous_id, previous_id % len(valid_ids))
        for module in model.modules():
            if vars(module).get("padding_idx") in stale_ids:
                module.padding_idx = pad_id
    return pad_id


def choose_padding_side(model: nn.Module, forward: Forward | None, encode: Encoder) -> str | None:
    """The side on which padding leaves a text's output unchanged, or None if it changes it on both.

    The tokenizer's `padding_side` is unreliable: "left" suits generation, but shifts absolute positions.
    """

    def compute_first_output(texts: list[str], side: str) -> Tensor:
        batch = BatchReader(model, forward).convert_batch(encode(texts, side))
        return batch.select_output(run_forward(model, batch))[0]

    try:
        expected = compute_first_output([_SHORT_TEXT], "right")
    except DataError:
        return "right"  # the model needs --forward, or its error recurs on the user's data
    for side in "right", "left":
        with suppress(DataError):
            actual = compute_first_output([_SHORT_TEXT, _LONG_TEXT], side)
            actual = actual[: len(expected)] if side == "right" else actual[-len(expected) :]
            if compute_output_error(actual, expected) <= get_tolerance(model):
                return side
    return None
