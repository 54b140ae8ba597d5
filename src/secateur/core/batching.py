"""Running a model on batches, and splitting them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import torch
from torch import nn

from secateur.core.batch import Batch
from secateur.core.errors import DataError, describe_error
from secateur.core.models import preserve_model_state
from secateur.core.nested import list_tensors


def run_forward(model: nn.Module, batch: Batch, name: str = "data", training: bool = False) -> Any:
    """The model's outputs for one batch, with any exception converted to a DataError that names `name`."""
    try:
        with preserve_model_state(model, training), torch.no_grad():
            return batch.run_model(model)
    except Exception as error:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in list_tensors(batch.inputs)) or "no tensors"
        raise DataError(f"The model rejects a batch of `{name}` ({shapes}): {describe_error(error)}") from error


def accepts_batch(model: nn.Module, batch: Batch, training: bool = False) -> bool:
    try:
        run_forward(model, batch, training=training)
    except DataError:
        return False
    return True


def collect_samples(batches: Iterator[Batch], model: nn.Module, sample_count: int) -> list[Batch]:
    """Copy up to `sample_count` samples, rounded up to a whole batch if the model rejects part of one."""
    collected: list[Batch] = []
    for batch in batches:
        is_split = len(batch) > sample_count and can_split_batch(model, batch)
        collected.append((batch.select_samples(slice(sample_count)) if is_split else batch).clone_tensors())
        if (sample_count := sample_count - len(batch)) <= 0:
            break
    return collected


def can_split_batch(model: nn.Module, batch: Batch) -> bool:
    return accepts_batch(model, batch.select_samples(slice(1)))


def split_into_microbatches(batches: Sequence[Batch], max_elements: float) -> list[Batch]:
    """The same samples, in batches whose inputs have at most about `max_elements` elements."""
    microbatches = []
    for batch in batches:
        size = ceil(len(batch) / max(1, ceil(batch.element_count / max_elements)))
        microbatches += [batch.select_samples(slice(start, start + size)) for start in range(0, len(batch), size)]
    return microbatches


def take_leading_batches(batches: Iterable[Batch], sample_count: int) -> list[Batch]:
    """The fewest leading batches that contain `sample_count` samples. No more than those are read."""
    taken = []
    for batch in batches:
        taken.append(batch)
        if (sample_count := sample_count - len(batch)) <= 0:
            break
    return taken


def split_off_scoring_batches(batches: Sequence[Batch], sample_count: int) -> tuple[list[Batch], list[Batch]]:
    """Split off the last `sample_count` samples, or at most half. Return the remaining batches, then those."""
    total = sum(map(len, batches))
    if total < 2:
        raise DataError("Candidates are scored on samples that they were not adapted on: give more, or `val_data`.")
    boundary = total - min(sample_count, total // 2)
    if len(batches) == 1:
        return [batches[0].select_samples(slice(boundary))], [batches[0].select_samples(slice(boundary, None))]
    remaining = take_leading_batches(batches[:-1], boundary)
    return remaining, list(batches[len(remaining) :])


def use_channels_last(batches: list[Batch], model: nn.Module) -> list[Batch]:
    """The batches with images in channels_last, in which convolutions run fastest, if the model accepts that."""
    has_images = bool(batches) and any(tensor.ndim == 4 for tensor in list_tensors(batches[0].inputs))
    if has_images and accepts_batch(model, replace(batches[0].select_samples(slice(2)), channels_last=True)):
        return [replace(batch, channels_last=True) for batch in batches]
    return batches
