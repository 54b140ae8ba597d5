"""Bucketing padded sequences by length, since padding can be most of a batch's computation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from random import Random

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from secateur.core.batch import IGNORE_INDEX, Batch, call_with_arguments
from secateur.core.batching import run_forward, take_leading_batches
from secateur.core.errors import DataError

type PaddingValues = Mapping[str, float]


@dataclass(frozen=True)
class BucketingTuning:
    window_samples: int = 128
    """Samples move only within a window, so that any prefix of the data stays a random sample."""
    window_batches: int = 8
    """The same for training, in batches."""
    min_padding_fraction: float = 0.3
    """With less padding, bucketing saves too little."""
    length_ratio: float = 0.55
    min_bucket_samples: int = 4
    """Once a bucket has this many samples, one shorter than `length_ratio` of its longest starts the next."""


_TUNING = BucketingTuning()


def _get_columns(batch: Batch) -> dict[str, Tensor]:
    """The inputs and labels by name, or nothing unless all have one entry for each token or each sample."""
    if batch.forward is not call_with_arguments or batch.inputs[0]:
        return {}
    columns = dict(batch.inputs[1]) | ({} if batch.labels is None else {"labels": batch.labels})
    if not all(isinstance(column, Tensor) for column in columns.values()) or len(batch.get_token_masks()) != 1:
        return {}
    shape = batch.get_token_masks()[0].shape
    fits = all(column.shape in (shape, shape[:1]) for column in columns.values())
    return columns if fits and "attention_mask" in columns else {}


def _compute_lengths(mask: Tensor) -> list[int]:
    return ((mask != 0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).clamp(min=2).tolist()


def _iterate_samples(batch: Batch) -> Iterator[dict[str, Tensor]]:
    columns = _get_columns(batch)
    for index, length in enumerate(_compute_lengths(columns["attention_mask"])):
        yield {name: column[index, :length] if column.ndim == 2 else column[index] for name, column in columns.items()}


def _collate_samples(template: Batch, samples: Sequence[dict[str, Tensor]], padding_values: PaddingValues) -> Batch:
    columns = {
        name: pad_sequence([sample[name] for sample in samples], True, padding_values[name])
        if name in padding_values
        else torch.stack([sample[name] for sample in samples])
        for name in samples[0]
    }
    return replace(template, labels=columns.pop("labels", None), inputs=((), columns))


def _ignores_padding(model: nn.Module, batch: Batch, padding_values: PaddingValues) -> bool:
    index, sample = min(enumerate(_iterate_samples(batch)), key=lambda item: len(item[1]["attention_mask"]))
    with suppress(DataError):
        pair = batch.select_samples([index]), _collate_samples(batch, [sample], padding_values)
        padded, trimmed = (batch.select_output(run_forward(model, item)).float() for item in pair)
        padded = padded[:, : len(sample["attention_mask"])] if padded.shape != trimmed.shape else padded
        return padded.shape == trimmed.shape and bool((padded - trimmed).norm() <= 0.02 * padded.norm())
    return False


def _have_same_columns(batches: Sequence[Batch]) -> bool:
    signatures = {tuple((name, column.ndim) for name, column in _get_columns(batch).items()) for batch in batches}
    return len(signatures) == 1 and all(signatures)


def _sort_by_length(batches: Sequence[Batch]) -> list[dict[str, Tensor]]:
    samples = [sample for batch in batches for sample in _iterate_samples(batch)]
    return sorted(samples, key=lambda sample: -len(sample["attention_mask"]))


def find_padding_values(batches: Sequence[Batch], model: nn.Module) -> PaddingValues | None:
    """What each input is padded with, if there is much padding and the outputs do not depend on it."""
    if not _have_same_columns(batches):
        return None
    masks = [_get_columns(batch)["attention_mask"] for batch in batches]
    padding_counts = [mask.numel() - sum(_compute_lengths(mask)) for mask in masks]
    if sum(padding_counts) < _TUNING.min_padding_fraction * sum(mask.numel() for mask in masks):
        return None
    index = padding_counts.index(max(padding_counts))
    columns, padding = _get_columns(batches[index]), masks[index] == 0
    padding_values = {name: column[padding][-1].item() for name, column in columns.items() if column.ndim == 2}
    padding_values |= {"labels": IGNORE_INDEX} if "labels" in padding_values else {}
    return padding_values if _ignores_padding(model, batches[index], padding_values) else None


def bucket_by_length(batches: Sequence[Batch], padding_values: PaddingValues) -> list[Batch]:
    """The same samples in batches of whatever size leaves little padding."""
    regrouped, start = [], 0
    size = min(_TUNING.window_samples, sum(map(len, batches)) // 2)  # a search may score on the second half
    while window := take_leading_batches(batches[start:], size):
        start += len(window)
        groups: list[list[dict[str, Tensor]]] = [[]]
        for sample in _sort_by_length(window):
            length, group = len(sample["attention_mask"]), groups[-1]
            is_full = len(group) >= _TUNING.min_bucket_samples
            if is_full and length < _TUNING.length_ratio * len(group[0]["attention_mask"]):
                groups.append([])
            groups[-1].append(sample)
        regrouped += [_collate_samples(window[0], group, padding_values) for group in groups]
    return regrouped


def _is_trimmable(batch: Batch, padding_values: PaddingValues) -> bool:
    """Whether masked positions contain only padding. A translation's target may be padded unlike its source."""
    columns = _get_columns(batch)
    padding = columns["attention_mask"] == 0
    return all(
        name in padding_values and bool((column[padding] == padding_values[name]).all())
        for name, column in columns.items()
        if column.ndim == 2
    )


def bucket_training_batches(batches: Iterator[Batch], padding_values: PaddingValues, seed: int) -> Iterator[Batch]:
    """Batches of the same sizes, for training, each with texts of similar length."""
    generator = Random(seed)  # dropout draws from the global generator, by amounts that differ between ranks
    while window := list(islice(batches, _TUNING.window_batches)):
        if _have_same_columns(window) and all(_is_trimmable(batch, padding_values) for batch in window):
            samples = iter(_sort_by_length(window))
            window = [_collate_samples(batch, list(islice(samples, len(batch))), padding_values) for batch in window]
            generator.shuffle(window)
        yield from window
