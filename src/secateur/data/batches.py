"""Re-iterable batches that are decoded lazily."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from secateur.calibration.sampling import shuffle_rows
from secateur.core.errors import DataError
from secateur.data.columns import Roles, Row, Table
from secateur.data.factories import call_factory, wrap_user_errors
from secateur.data.labels import ClassIndex
from secateur.data.texts import TextEncoder, split_passages

_WINDOW_BYTES = 2**28
_ROW_OVERHEAD = 1024
_LINES_PER_BLOCK = 16


@dataclass(frozen=True)
class SampleDraw:
    """The samples that calibration takes from the start of the first pass."""

    samples: int
    seed: int


@dataclass
class Rows:
    """A table's rows in order or, with a `draw`, shuffled across the whole table.

    The first pass is shuffled by the draw's seed, and later ones by PyTorch's generator, as in a DataLoader.
    """

    table: Table
    roles: Roles
    draw: SampleDraw | None
    has_started: bool = False

    def _shuffle_indices(self, leading_count: int, generator: random.Random) -> Iterator[Any]:
        """Yield `leading_count` random row indices, then a permutation of the rest, which only training needs."""
        leading = generator.sample(range(len(self.table)), min(leading_count, len(self.table)))
        yield np.array(leading)
        remaining = np.delete(np.arange(len(self.table)), leading)
        yield np.random.default_rng(generator.getrandbits(64)).permutation(remaining)

    def iterate_windows(self, draw: SampleDraw, rows_per_sample: int = 1) -> Iterator[list[Row]]:
        """Shuffled rows, as many at a time as fit in memory. Each window is one pass through the file."""
        generator = random.Random(int(torch.randint(2**62, ())) if self.has_started else draw.seed)
        self.has_started = True
        window_size = max(1, _WINDOW_BYTES // (self.table.nbytes // len(self.table) + _ROW_OVERHEAD))
        for order in self._shuffle_indices(draw.samples * rows_per_sample, generator):
            for start in range(0, len(order), window_size):
                indices = order[start : start + window_size].tolist()
                rows = dict(zip(sorted(indices), self.table.read_rows(self.roles, sorted(indices)), strict=True))
                yield [rows.pop(index) for index in indices]

    def __iter__(self) -> Iterator[Row]:
        if self.draw is None:
            return self.table.read_rows(self.roles)
        return (row for window in self.iterate_windows(self.draw) for row in window)


class Batches(Iterable[Any]):
    """The base class of the batches of every data source."""

    class_names: Sequence[str] = ()
    """In the model's order, where the model or the data names its classes."""


@dataclass
class SampleBatches(Batches):
    """One sample for each row."""

    rows: Rows
    encode: Callable[[list[Row]], Any]
    batch_size: int
    class_index: ClassIndex | None = None
    class_names: Sequence[str] = field(default_factory=list)

    def __len__(self) -> int:
        return -(-len(self.rows.table) // self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        for rows in map(list, batched(self.rows, self.batch_size, strict=False)):
            inputs = self.encode(rows)
            yield (inputs, torch.tensor(list(map(self.class_index, rows)))) if self.class_index else inputs


@dataclass
class BlockBatches(Batches):
    """Blocks of tokens, for a language model."""

    rows: Rows
    text_encoder: TextEncoder
    batch_size: int

    def _split_windows(self, windows: Iterable[list[Row]]) -> Iterator[Row]:
        return (row for window in windows for row in split_passages(window, random.Random(0)))

    @cached_property
    def _batch_count(self) -> int:
        rows = self.rows.table.read_rows(self.rows.roles)
        lines = self._split_windows([row] for row in rows) if self.rows.draw else rows
        return sum(1 for _ in self.text_encoder.encode_blocks(lines, self.batch_size))

    def __len__(self) -> int:
        """This tokenises the whole text, once."""
        return self._batch_count

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        draw = self.rows.draw
        lines = self._split_windows(self.rows.iterate_windows(draw, _LINES_PER_BLOCK)) if draw else self.rows
        return self.text_encoder.encode_blocks(lines, self.batch_size)


class _FactoryBatches(Batches):
    """The batches of a factory, which is called again on each later pass if it returns a one-shot iterator."""

    def __init__(self, source: str, iterable: Iterable[Any]) -> None:
        self.source, self.iterable, self.is_exhausted = source, iterable, False

    def __iter__(self) -> Iterator[Any]:
        if self.is_exhausted:
            self.iterable = call_factory(self.source)
        self.is_exhausted = isinstance(self.iterable, Iterator)
        with wrap_user_errors(self.source):
            batches = iter(self.iterable)
        while True:
            with wrap_user_errors(self.source):
                batch = next(batches, self)
            if batch is self:
                return
            yield batch


class _SizedFactoryBatches(_FactoryBatches):
    iterable: Any

    @property
    def sampler(self) -> Any:
        """Tells training whether the order is sequential."""
        return getattr(self.iterable, "sampler", None)

    def __len__(self) -> int:
        return len(self.iterable)


class _BatchList(list[Any], Batches):
    """A list subclass, so that calibration can index it."""


@shuffle_rows.register
def _get_shuffled_table(batches: SampleBatches | BlockBatches) -> Batches | None:
    return batches if batches.rows.draw else None


@shuffle_rows.register
def _shuffle_factory_rows(batches: _SizedFactoryBatches) -> Batches | None:
    shuffled = shuffle_rows(batches.iterable)
    return None if shuffled is None else _SizedFactoryBatches(batches.source, shuffled)


def load_factory_batches(source: str, batch_size: int, shuffle: bool) -> Batches:
    """The batches that the factory `source` returns. It may return a Dataset of single samples instead."""
    iterable = call_factory(source)
    if isinstance(iterable, Dataset) and not isinstance(iterable, IterableDataset):
        with wrap_user_errors(source):
            iterable = DataLoader(iterable, batch_size, shuffle=shuffle)
    if isinstance(iterable, Tensor | dict | str) or not isinstance(iterable, Iterable):
        actual = type(iterable).__name__
        raise DataError(f"'{source}' must return an iterable of batches, such as a list or a DataLoader, not {actual}.")
    if isinstance(iterable, list | tuple):
        return _BatchList(iterable)
    return (_SizedFactoryBatches if isinstance(iterable, Sized) else _FactoryBatches)(source, iterable)
