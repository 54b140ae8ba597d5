"""The calibration set, which is read once at the start of a run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch import nn

from secateur.calibration.batch_source import BatchSource, can_repeat
from secateur.calibration.padding import PaddingValues, bucket_by_length, find_padding_values
from secateur.calibration.reader import BatchReader
from secateur.calibration.sampling import draw_samples, shuffle_if_sequential, split_held_out, take_leading_samples
from secateur.core.batch import Batch
from secateur.core.batching import can_split_batch, run_forward, split_into_microbatches, use_channels_last
from secateur.core.nested import list_tensors
from secateur.graph.label_propagation import Trace

_MICROBATCH_BYTES = 3 * 2**27
"""Of all the activations of one batch, which a backward pass holds at once."""
_MAX_CHECKED_SHAPES = 8
_MIN_EPOCH_STEPS, _MIN_TRAINING_BATCH = 16, 16
"""Data that comes as a few large batches is split, so that an epoch takes more than a step or two."""


@dataclass(frozen=True, eq=False)
class CalibrationSet:
    first_batch: Batch
    """The user's own first batch, at whose shape costs are counted and latency is measured."""
    is_splittable: bool
    """Whether the model accepts part of a batch."""
    drawn_batches: list[Batch]
    """The samples in the order in which they were drawn."""
    held_out_batches: list[Batch]
    batches: list[Batch]
    """The same samples as `drawn_batches`, bucketed by length if that saves padding."""
    padding_values: PaddingValues | None = None
    validation: list[Batch] = field(default_factory=list)
    """The samples of `val_data` on which a search scores its candidates."""
    is_trained_on: bool = False
    """Whether training reads all of the data, including `held_out`."""

    def map_batches(self, convert: Callable[[Batch], Batch]) -> CalibrationSet:
        drawn, held_out, batches = (
            [*map(convert, b)] for b in (self.drawn_batches, self.held_out_batches, self.batches)
        )
        return replace(
            self, first_batch=convert(self.first_batch), drawn_batches=drawn, held_out_batches=held_out, batches=batches
        )

    @property
    def sample_count(self) -> int:
        return sum(map(len, [*self.batches, *self.held_out_batches]))


def read_calibration_set(
    data: Iterable[Any], reader: BatchReader, sample_count: int, seed: int, is_leading: bool
) -> CalibrationSet:
    """Draw `sample_count` samples or, if `is_leading`, take the first ones and hold none out."""
    held_out: list[Batch] = []
    if is_leading:
        first, batches = take_leading_samples(data, reader, "data", sample_count)
    else:
        first, batches = draw_samples(data, reader, "data", sample_count, seed)
        batches, held_out = split_held_out(batches, reader.model)
    by_shape = {
        tuple((tensor.dtype, tensor.shape[1:]) for tensor in list_tensors(batch.inputs)): batch
        for batch in reversed([*batches, *held_out])
    }
    if len(by_shape) > 1:
        for batch in islice(by_shape.values(), _MAX_CHECKED_SHAPES):
            if not can_split_batch(reader.model, batch):
                run_forward(reader.model, batch)  # raises if the model rejects the whole batch too
    return CalibrationSet(first, can_split_batch(reader.model, first), batches, held_out, batches)


def rebatch_calibration_set(calibration: CalibrationSet, model: nn.Module, trace: Trace) -> CalibrationSet:
    """Size and lay out the batches for `model`, whose activations `trace` has measured."""

    def split_batches(batches: list[Batch]) -> list[Batch]:
        if calibration.is_splittable:
            max_elements = trace.batch.element_count * _MICROBATCH_BYTES / trace.tape.activation_bytes
            batches = split_into_microbatches(batches, max_elements)
        return use_channels_last(batches, model)

    drawn = split_batches(calibration.drawn_batches)
    padding_values = find_padding_values(calibration.drawn_batches, model)
    batches = split_batches(bucket_by_length(calibration.drawn_batches, padding_values)) if padding_values else drawn
    held_out = split_batches(calibration.held_out_batches)
    return replace(
        calibration, drawn_batches=drawn, held_out_batches=held_out, batches=batches, padding_values=padding_values
    )


def create_training_source(data: Iterable[Any], reader: BatchReader, calibration: CalibrationSet) -> BatchSource:
    """All of `data` if it can be read again, and otherwise the calibration samples."""
    first, drawn = calibration.first_batch, calibration.drawn_batches
    if can_repeat(data):
        source = BatchSource.from_data(shuffle_if_sequential(data), reader, "data", drawn[0].channels_last)
    else:
        source = BatchSource.from_batches(drawn)
    if not source.is_in_memory or len(source) >= _MIN_EPOCH_STEPS or not calibration.is_splittable:
        return source
    batch_size = max(_MIN_TRAINING_BATCH, sum(map(len, source)) / _MIN_EPOCH_STEPS)
    max_elements = batch_size * first.element_count / len(first)
    return BatchSource.from_batches(split_into_microbatches(list(source), max_elements))
