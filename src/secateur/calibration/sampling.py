"""Drawing samples from across a whole data set, whatever its order."""

import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import singledispatch
from itertools import batched, chain, count
from math import ceil
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, SubsetRandomSampler

from secateur.calibration.reader import BatchReader
from secateur.core.batch import Batch
from secateur.core.batching import collect_samples, run_forward
from secateur.core.errors import DataError
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.nested import iterate_leaves, list_tensors, map_tensors


@dataclass(frozen=True)
class SamplingTuning:
    read_ahead_factor: int = 32
    """Where rows cannot be fetched at random, this many are read for each one that is kept."""
    read_ahead_elements: int = 2**29
    """Bounds the decoding time of that read-ahead: about 3,500 images of 224 x 224 pixels."""
    sorted_stream_factor: int = 8
    """Both limits grow by this factor for a stream whose labels show that it is sorted."""


_TUNING = SamplingTuning()


def _rebuild_loader(loader: DataLoader[Any], **sampling: Any) -> DataLoader[Any]:
    names = "collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"
    return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in names}, **sampling)


def _is_indexed_loader(data: Any) -> bool:
    """Whether `data` fetches what its sampler says. A subclass with its own `__iter__` may not."""
    if not isinstance(data, DataLoader) or type(data).__iter__ is not DataLoader.__iter__:
        return False
    return not isinstance(data.dataset, IterableDataset) and length_hint(data._index_sampler) > 0


@singledispatch
def shuffle_rows(data: Any) -> Iterable[Any] | None:
    """The rows of `data` in random order on every pass, or None if they cannot be fetched one by one."""
    if not _is_indexed_loader(data) or data.batch_size is None or not hasattr(data.sampler, "__len__"):
        return None
    # A sampler may select a subset, such as the training split, which must be respected.
    indices = range(len(data.sampler)) if type(data.sampler) is SequentialSampler else list(data.sampler)
    sampler = SubsetRandomSampler(indices)
    return _rebuild_loader(data, batch_size=data.batch_size, sampler=sampler, drop_last=data.drop_last)


def shuffle_if_sequential(data: Any) -> Iterable[Any]:
    """For training. Any sampler but the sequential one is the user's choice of order."""
    is_sequential = type(getattr(data, "sampler", None)) is SequentialSampler
    shuffled = shuffle_rows(data) if is_sequential else None
    return data if shuffled is None else shuffled


def _shuffle_batches(data: Any, limit: int, generator: random.Random) -> Iterable[tuple[int, Any]] | None:
    """Random batches of `data` with their indices, or None if it can only be streamed."""
    if _is_indexed_loader(data):
        keys = list(data._index_sampler)
        indices = generator.sample(range(len(keys)), min(limit, len(keys)))
        sampler = [keys[index] for index in indices]
        options = {"batch_sampler": sampler} if data.batch_sampler else {"batch_size": None, "sampler": sampler}
        return zip(indices, _rebuild_loader(data, **options), strict=True)
    if isinstance(data, Sequence) or (isinstance(data, Sized) and not isinstance(data, Iterable)):
        sequence: Any = data
        return ((index, sequence[index]) for index in generator.sample(range(len(data)), min(limit, len(data))))
    return None


@dataclass
class _LabelOrder:
    """Detects class labels that arrive sorted or grouped."""

    counts: Counter[int] = field(default_factory=Counter)
    repeat_count: int = 0
    descent_count: int = 0
    previous: list[int] = field(default_factory=list)

    def add_batch(self, batch: Batch) -> None:
        labels = batch.labels
        if isinstance(labels, Tensor) and not labels.is_floating_point() and labels.numel() == len(batch):
            values = labels.flatten().tolist()
            steps = np.diff(np.array(self.previous + values, dtype=np.int64))
            self.repeat_count += int((steps == 0).sum())
            self.descent_count += int((steps < 0).sum())
            self.counts.update(values)
            self.previous = values[-1:]

    @property
    def is_sorted(self) -> bool:
        if (total := self.counts.total()) < 2:
            return False
        repeat_chance = sum((class_count / total) ** 2 for class_count in self.counts.values())
        return not self.descent_count or self.repeat_count / (total - 1) > (3 + repeat_chance) / 4


def _read_ahead(batches: Iterator[Batch], sample_count: int, name: str, is_stream: bool) -> Iterator[Batch]:
    order, row_count, element_count, max_rows = _LabelOrder(), 0, 0, _TUNING.read_ahead_factor * sample_count
    for batch in batches:
        yield batch
        order.add_batch(batch)
        row_count, element_count = row_count + len(batch), element_count + batch.element_count
        progress = max(row_count / max_rows, element_count / _TUNING.read_ahead_elements)
        if row_count < sample_count or progress < 1:
            continue
        if not (is_stream and order.is_sorted):
            return
        if progress >= _TUNING.sorted_stream_factor:
            if len(order.counts) == 1 or next(batches, None) is None:
                return
            raise DataError(
                f"`{name}` is a stream that is sorted by label, and its first {row_count:,} samples cover "
                f"only {len(order.counts)} classes. Shuffle it, or pass a list or a DataLoader with indices."
            )


def has_independent_rows(model: nn.Module, batch: Batch) -> bool:
    """Whether axis 0 holds samples that can be regrouped, unlike the nodes of a graph or steps of time."""
    labels = [label for _, label in iterate_leaves(batch.labels) if label is not None]
    if len(batch) < 2 or not all(getattr(label, "shape", ())[:1] == (len(batch),) for label in labels):
        return False
    try:
        pair, single = (
            batch.select_output(run_forward(model, batch.select_samples(rows))).flatten() for rows in ([0, 1], [1])
        )
    except DataError:
        return False
    if len(pair) != 2 * len(single):
        return False
    error = (pair[len(single) :] - single).float().nan_to_num(0, 0, 0).norm()
    tolerance = 1e-2 if single.dtype.itemsize >= 4 else 5e-2
    return bool(error <= tolerance * single.float().nan_to_num(0, 0, 0).norm())


@dataclass(frozen=True, eq=False)
class _Layout:
    """What batches must have in common for their rows to be concatenated."""

    signature: Hashable
    has_rows: list[bool]
    """For each tensor, whether it has an entry per sample. The others are shared by the batch."""

    @classmethod
    def from_batch(cls, batch: Batch) -> _Layout:
        content, size = [batch.inputs, batch.labels], len(batch)
        signature = tuple(
            (key, leaf.dtype, leaf.shape[1:])
            if isinstance(leaf, Tensor) and leaf.shape[:1] == (size,)
            else (key, compute_fingerprint(leaf))
            for key, leaf in iterate_leaves(content)
        )
        return cls(signature, [tensor.shape[:1] == (size,) for tensor in list_tensors(content)])

    def concatenate_rows(self, rows: Sequence[Batch]) -> Batch:
        columns = zip(*(list_tensors([row.inputs, row.labels]) for row in rows), strict=True)
        tensors = (
            torch.cat(column) if has_rows else column[0]
            for column, has_rows in zip(columns, self.has_rows, strict=True)
        )
        inputs, labels = map_tensors(lambda _: next(tensors), [rows[0].inputs, rows[0].labels])
        return replace(rows[0], inputs=inputs, labels=labels)


type _Entry = tuple[Batch, _Layout | None]
"""One row with its layout, or a whole batch with None."""


def _sample_reservoir(
    batches: Iterable[Batch], sample_count: int, by_row: bool, generator: random.Random
) -> list[_Entry]:
    """A uniform sample in random order. Each entry gets a random priority, and the highest are kept."""
    heap: list[tuple[float, int, _Entry]] = []
    held_count, serial = 0, count()
    for batch in batches:
        layout = _Layout.from_batch(batch) if by_row else None
        priorities = [(generator.random(), row) for row in range(len(batch) if by_row else 1)]
        for priority, row in heapq.nlargest(sample_count, priorities):
            if held_count >= sample_count and priority < heap[0][0]:
                break
            item = (batch.select_samples(slice(row, row + 1)) if by_row else batch).clone_tensors()
            heapq.heappush(heap, (priority, next(serial), (item, layout)))
            held_count += len(item)
            while held_count - len(heap[0][2][0]) >= sample_count:
                held_count -= len(heapq.heappop(heap)[2][0])
    return [item for _, _, item in sorted(heap, reverse=True)]


def _collate_entries(entries: Sequence[_Entry], batch_size: int) -> list[Batch]:
    """Batches of rows with equal layouts, ordered by their first row so that any prefix stays random."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, (_, layout) in enumerate(entries):
        groups[layout.signature if layout else index].append(index)
    batches = []
    for indices in sorted(chain(*(batched(group, batch_size, strict=False) for group in groups.values()))):
        batch, layout = entries[indices[0]]
        batches.append(layout.concatenate_rows([entries[index][0] for index in indices]) if layout else batch)
    return batches


def draw_samples(
    data: Iterable[Any], reader: BatchReader, name: str, sample_count: int, seed: int
) -> tuple[Batch, list[Batch]]:
    """Return the first batch of `data`, and about `sample_count` samples from all of it, in random order."""
    source = reader.read_batches(data, name)
    first, generator = next(source).clone_tensors(), random.Random(seed)
    if (shuffled := shuffle_rows(data)) is not None:
        batches = chain([first], source) if shuffled is data else reader.read_batches(shuffled, name)
        return first, collect_samples(batches, reader.model, sample_count)
    indexed = _shuffle_batches(data, ceil(_TUNING.read_ahead_factor * sample_count / len(first)), generator)
    batches = chain([first], source) if indexed is None else reader.convert_batches(indexed, name)
    candidates = _read_ahead(batches, sample_count, name, is_stream=indexed is None)
    entries = _sample_reservoir(candidates, sample_count, has_independent_rows(reader.model, first), generator)
    return first, collect_samples(iter(_collate_entries(entries, len(first))), reader.model, sample_count)


def take_leading_samples(
    data: Iterable[Any], reader: BatchReader, name: str, sample_count: int
) -> tuple[Batch, list[Batch]]:
    """Return the first batch of `data`, and its first `sample_count` samples. No more than those are read."""
    source = reader.read_batches(data, name)
    first = next(source).clone_tensors()
    return first, collect_samples(chain([first], source), reader.model, sample_count)


def split_held_out(batches: Sequence[Batch], model: nn.Module) -> tuple[list[Batch], list[Batch]]:
    """Split off the last sixteenth of the samples, from 4 to 64. Under 32 samples, none are held out."""
    total = sum(map(len, batches))
    held_count = 0 if total < 32 else min(max(total // 16, 4), 64)
    kept, held_out = list(batches), list[Batch]()
    while held_count > 0:
        last = kept.pop()
        if len(last) > held_count and has_independent_rows(model, last):
            kept.append(last.select_samples(slice(-held_count)))
            last = last.select_samples(slice(-held_count, None))
        elif len(last) > total // 4:
            return [*kept, last], held_out
        held_out.append(last)
        held_count -= len(last)
    return kept, held_out
