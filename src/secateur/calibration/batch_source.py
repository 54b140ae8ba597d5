"""Re-iterable batches, for training and validation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from operator import length_hint
from typing import Any

import torch

from secateur.calibration.reader import BatchReader
from secateur.core.batch import Batch
from secateur.core.batching import collect_samples


def can_repeat(data: Iterable[Any]) -> bool:
    """Whether `data` has an end and can be read again. An endless stream has no length."""
    return not isinstance(data, Iterator) and length_hint(data) > 0


@dataclass(frozen=True, eq=False)
class _ReiterableBatches:
    data: Iterable[Any]
    reader: BatchReader
    name: str
    channels_last: bool

    def __iter__(self) -> Iterator[Batch]:
        batches = self.reader.read_batches(self.data, self.name)
        return (replace(batch, channels_last=self.channels_last) for batch in batches)


@dataclass(frozen=True, eq=False)
class _MappedBatches:
    batches: Iterable[Batch]
    convert: Callable[[Batch], Batch]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.convert, self.batches)


class BatchSource:
    """Batches that are stored in memory, or read again from the user's loader on every pass."""

    def __init__(self, batches: Iterable[Batch], count: int) -> None:
        self._batches, self._count = batches, count

    @classmethod
    def from_batches(cls, batches: Sequence[Batch]) -> BatchSource:
        return cls(batches, len(batches))

    @classmethod
    def from_data(cls, data: Iterable[Any], reader: BatchReader, name: str, channels_last: bool = False) -> BatchSource:
        """All of `data`. Data that can be read only once is stored in memory."""
        batches = _ReiterableBatches(data, reader, name, channels_last)
        if isinstance(data, list | tuple):
            return cls.from_batches(list(batches))
        if can_repeat(data):
            return cls(batches, length_hint(data))
        return cls.from_batches(collect_samples(iter(batches), reader.model, 2**63))

    def map_batches(self, convert: Callable[[Batch], Batch]) -> BatchSource:
        batches = self._batches
        return BatchSource(
            [*map(convert, batches)] if self.is_in_memory else _MappedBatches(batches, convert), len(self)
        )

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self._batches, Sequence)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def iterate_shuffled(self) -> Iterator[Batch]:
        """One epoch of exactly `len(self)` batches. A loader keeps the order that it gives."""
        if isinstance(batches := self._batches, Sequence):
            return (batches[index] for index in torch.randperm(len(batches)))
        return islice(chain.from_iterable(repeat(self._batches)), self._count)
