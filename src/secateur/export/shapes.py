"""Finding the dynamic axes of a batch, by running the model at other lengths."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import accepts_batch
from secateur.core.models import get_device
from secateur.core.nested import list_tensors, map_tensors

_TRACED_BATCH_SIZE = 3
_MIN_TRACED_LENGTH = 3
"""torch.export treats a length of 0 or 1 as a constant, and model code often computes `length - 1`."""
_MAX_CHANNEL_COUNT = 4
"""A last axis up to this size holds channels or coordinates, not an image's width."""


@dataclass(frozen=True, order=True)
class Extent:
    """The axes in a batch that have the same `dim` and `size`, as those of token ids and their mask do."""

    dim: int
    size: int
    image_size: tuple[int, ...] = ()
    """For a height (`dim` -2) or width (`dim` -1), the last two sizes of the images and masks that have it."""

    def is_in(self, tensor: Tensor) -> bool:
        if self.image_size:
            return tensor.shape[-2:] == self.image_size and (tensor.ndim == 4 or is_pixel_mask(tensor))
        return tensor.shape[self.dim : self.dim + 1] == (self.size,) and (self.dim == 0 or tensor.ndim < 4)


def is_pixel_mask(tensor: Tensor) -> bool:
    """Whether `tensor` has the rank and dtype of a (batch, height, width) mask."""
    return tensor.ndim == 3 and not tensor.is_floating_point()


type Lengths = dict[Extent, int]


def resize_axis(tensor: Tensor, dim: int, size: int, start: int = 0) -> Tensor:
    """Truncate or repeat axis `dim` of `tensor` to `size` elements, from index `start`."""
    indices = torch.arange(start, start + size, device=tensor.device)
    return tensor.index_select(dim, indices % tensor.shape[dim])


def resize_batch(batch: Batch, lengths: Mapping[Extent, int], start: int = 0) -> Batch:
    """The batch from sample `start` on, truncated or repeated to `lengths`."""

    def resize_tensor(tensor: Tensor) -> Tensor:
        for extent in [extent for extent in lengths if extent.is_in(tensor)]:
            tensor = resize_axis(tensor, extent.dim, lengths[extent], 0 if extent.dim else start)
        return tensor

    return replace(batch, inputs=map_tensors(resize_tensor, batch.inputs), labels=None)


def _find_other_image_length(model: nn.Module, batch: Batch, lengths: Lengths, extent: Extent) -> int | None:
    """Another height or width that the model accepts. It may require a multiple of a power of 2."""
    candidates = [extent.size - (extent.size & -extent.size) or extent.size // 2]
    if get_device(model).type == "cpu":  # on a GPU, an index beyond a position embedding would abort the CUDA context
        candidates.append(2 * extent.size)
    lengths = {other: length if other.dim else length - 1 for other, length in lengths.items()}
    return next((n for n in candidates if accepts_batch(model, resize_batch(batch, lengths | {extent: n}))), None)


def find_dynamic_lengths(model: nn.Module, batch: Batch) -> Lengths:
    """The batch and sequence extents that the model accepts at several lengths, each with a length to trace it at."""
    inputs = list_tensors(batch.inputs)
    extents = {Extent(dim, size) for tensor in inputs for dim, size in enumerate(tensor.shape) if size}
    lengths: Lengths = {}
    for extent in sorted(extent for extent in extents if any(map(extent.is_in, inputs))):
        length = max(extent.size, _MIN_TRACED_LENGTH) if extent.dim else _TRACED_BATCH_SIZE
        if extent.dim and extent.size == 1:
            continue  # a broadcast axis
        if all(accepts_batch(model, resize_batch(batch, lengths | {extent: n})) for n in (length, length - 1)):
            lengths[extent] = length
    return lengths


def find_other_image_lengths(model: nn.Module, batch: Batch, lengths: Lengths) -> Lengths:
    """The heights and widths that can vary, each with a length other than the example's that the model accepts."""
    image_sizes = {tuple(tensor.shape[-2:]) for tensor in list_tensors(batch.inputs) if tensor.ndim == 4}
    extents = (Extent(dim, size[dim], size) for size in sorted(image_sizes) for dim in (-2, -1))
    return {
        extent: length
        for extent in extents
        if extent.size >= _MIN_TRACED_LENGTH
        and extent.image_size[-1] > _MAX_CHANNEL_COUNT
        and (length := _find_other_image_length(model, batch, lengths, extent))
    }


def add_image_extents(batch: Batch, lengths: Lengths, image_extents: Collection[Extent]) -> Lengths:
    """`lengths` with `image_extents` at the example's sizes, and without the sequence extents of their masks."""
    images = [tensor for tensor in list_tensors(batch.inputs) if any(e.is_in(tensor) for e in image_extents)]
    kept = {e: length for e, length in lengths.items() if not (e.dim and any(map(e.is_in, images)))}
    return kept | {extent: extent.size for extent in image_extents}


def list_check_batches(batch: Batch, traced: Lengths, image_lengths: Lengths) -> list[Batch]:
    """Batches to check an export on: one sample, shorter sequences, longer ones, and images of odd sizes.

    All but the last have images of `image_lengths`, which a model that rejects odd sizes accepts too.
    """
    shorter = {extent: length - 1 for extent, length in traced.items()}
    variants = [
        {extent: length if extent.dim else 1 for extent, length in traced.items()} | image_lengths,
        shorter | image_lengths,
        {extent: length + 1 + 2 * index for index, (extent, length) in enumerate(traced.items())} | image_lengths,
    ]
    if image_lengths:
        variants.append(shorter | {extent: extent.size + 1 + 2 * i for i, extent in enumerate(image_lengths)})
    return [resize_batch(batch, lengths, _TRACED_BATCH_SIZE) for lengths in variants if lengths]
