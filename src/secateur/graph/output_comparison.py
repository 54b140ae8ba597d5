"""Whether two ways of running a model give the same outputs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.models import preserve_model_state
from secateur.core.nested import list_named_tensors, list_tensors

_PROMPT_LENGTH = 4


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Silence the logs and warnings that libraries emit during internal trial runs."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _compute_tensor_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape or not torch.equal(actual.isnan(), expected.isnan()):
        return torch.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else torch.inf
    # Masked logits are huge or infinite, and would hide any error in the others.
    actual, expected = (tensor.float().nan_to_num(0.0) for tensor in (actual, expected))
    is_unmasked = expected.abs() < 1e4
    scale = expected[is_unmasked].square().mean().sqrt().nan_to_num(0.0) + 1e-4
    errors = (actual - expected) / torch.where(is_unmasked, scale, expected)
    return float(errors.square().mean().sqrt().nan_to_num(0.0))


def compute_output_error(actual: Any, expected: Any) -> float:
    """Return the largest relative RMS error of any tensor in `actual`."""
    actual_tensors, expected_tensors = list_tensors(actual), list_tensors(expected)
    if len(actual_tensors) != len(expected_tensors):
        return torch.inf
    return max(map(_compute_tensor_error, actual_tensors, expected_tensors, strict=True), default=0.0)


def get_tolerance(model: nn.Module) -> float:
    """Return the largest `compute_output_error` that rounding in `model` can explain."""
    is_half_precision = any(p.is_floating_point() and p.dtype.itemsize < 4 for p in model.parameters())
    return 5e-2 if is_half_precision else 1e-3


def _build_prompt(generator: Any, batch: Batch) -> dict[str, Tensor]:
    if generator.config.is_encoder_decoder:
        inputs = list_named_tensors(batch.copy_to_model(generator).inputs)
        return {generator.main_input_name: dict(inputs).get(generator.main_input_name, inputs[0][1])[:1]}
    ids = torch.arange(3, 3 + _PROMPT_LENGTH, device=generator.device)[None]
    # Without padding no mask is built, so a wrong cache length would go undetected.
    return {"input_ids": ids, "attention_mask": (ids > 3).long()}


def has_consistent_cache(model: nn.Module, batch: Batch) -> bool:
    """Whether `model` generates the same logits with and without its key-value cache. True if it cannot generate."""
    generator: Any = next((m for m in model.modules() if getattr(m, "can_generate", bool)()), None)
    if generator is None:
        return True
    from transformers import GenerationMixin

    settings = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    settings |= {"max_new_tokens": 2, "min_new_tokens": 2}
    with preserve_model_state(model), torch.no_grad(), suppress_warnings():
        cached, uncached = (
            GenerationMixin.generate(generator, **_build_prompt(generator, batch), **settings, use_cache=cache).logits
            for cache in (True, False)
        )
    return compute_output_error(cached, uncached) <= get_tolerance(model)
