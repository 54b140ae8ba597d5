"""One step of a language model's generation, repeatable for timing."""

from collections.abc import Callable

from torch import nn

from secateur.core.batch import Batch
from secateur.core.errors import ModelError, describe_error
from secateur.core.models import get_forward_parameters
from secateur.core.settings import use_caller_defaults


def get_cache_keyword(model: nn.Module) -> str:
    """A custom model may still use `past_key_values`, which transformers has renamed to `cache`."""
    return "cache" if "cache" in get_forward_parameters(model) else "past_key_values"


@use_caller_defaults()
def prepare_decoding_step(model: nn.Module, batch: Batch) -> Callable[[], object]:
    """A call that decodes the last token of each sequence in `batch`, with earlier tokens in the key-value cache."""
    tokens = batch.task.get_prompt(batch.copy_to_model(model))
    if tokens is None or tokens.shape[1] < 2:
        raise ModelError("Decoding can be timed only for a causal language model, on texts of two tokens or more.")

    keyword = get_cache_keyword(model)

    def run_step() -> None:
        model(input_ids=tokens[:, -1:], use_cache=True, **{keyword: cache})
        cache.crop(-1)

    try:
        outputs = model(input_ids=tokens[:, :-1], use_cache=True)
        cache = next(output for output in outputs.values() if hasattr(output, "crop"))
        # Sliding-window and recurrent layers otherwise discard the state that crop(-1) restores.
        if hasattr(cache, "activate_past_recording"):
            cache.activate_past_recording(recurrent_states_to_keep=1)
        run_step()
    except Exception as error:
        reason = describe_error(error)
        raise ModelError(f"Decoding cannot be timed, as the model's cache cannot be rewound: {reason}") from error
    return run_step
