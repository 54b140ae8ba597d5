"""Random augmentation of a batch of images, computed on the batch's device."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from secateur.core.batch import Batch
from secateur.core.nested import list_tensors, map_tensors

_MIN_SIDE = 16


@dataclass(frozen=True)
class AugmentationTuning:
    log_zoom_range: tuple[float, float] = -0.45, 0.25
    """Of a view's side, relative to the image's."""
    log_stretch_range: float = 0.25
    shift_range: float = 0.25
    zoom_probability: float = 0.35
    cutmix_probability: float = 0.35
    """Higher probabilities would move the training distribution away from the images seen at inference."""


_TUNING = AugmentationTuning()


def has_images(batch: Batch) -> bool:
    """Whether the input is a single tensor of images. An accompanying mask would not be transformed with it."""
    tensors = [tensor for tensor in list_tensors(batch.inputs) if tensor.ndim > 1]
    if len(tensors) != 1 or tensors[0].ndim != 4 or not tensors[0].is_floating_point():
        return False
    return tensors[0].shape[1] in (1, 3) and min(tensors[0].shape[2:]) >= _MIN_SIDE


def _apply_cutmix(images: Tensor, generator: torch.Generator) -> Tensor:
    """Replace a random rectangle of some images with that of the previous image in the batch."""
    area, draw, *centre = torch.rand(4, len(images), 1, generator=generator).to(images.device)
    half_side = area.sqrt() / 2 * (draw < _TUNING.cutmix_probability)
    rows, columns = (
        (torch.arange(size, device=images.device) / size - middle).abs() < half_side
        for size, middle in zip(images.shape[2:], centre, strict=True)
    )
    return images.roll(1, 0).where(rows[:, None, :, None] & columns[:, None, None], images)


def _augment_images(images: Tensor, generator: torch.Generator, strong: bool) -> Tensor:
    count = len(images)
    size, aspect, x, y, mirror, draw = torch.rand(6, count, generator=generator)
    zoomed, (low, high) = (draw < _TUNING.zoom_probability) & strong, _TUNING.log_zoom_range
    side = ((low + (high - low) * size) * zoomed).exp()
    stretch = (_TUNING.log_stretch_range * (aspect - 0.5) * zoomed).exp()
    transforms = torch.zeros(count, 2, 3)
    transforms[:, 0, 0] = side * stretch * torch.where((mirror < 0.5) & strong, -1, 1)
    transforms[:, 1, 1] = side / stretch
    transforms[:, :, 2] = (2 * torch.stack([x, y], 1) - 1) * (1 - side).clamp(min=_TUNING.shift_range)[:, None]
    grid = functional.affine_grid(transforms.to(images.device), list(images.shape), align_corners=False)
    views = torch.empty_like(images, dtype=torch.float32)
    # Bilinear sampling would blur.
    for mask, mode in (zoomed, "bicubic"), (~zoomed, "nearest"):
        views[mask] = functional.grid_sample(images[mask].float(), grid[mask], mode, "reflection", False)
    return (_apply_cutmix(views, generator) if strong else views).to(images.dtype)


def augment_batch(batch: Batch, generator: torch.Generator, strong: bool) -> Batch:
    """Shift the images, which preserves their class. If `strong`, also zoom, mirror and apply CutMix."""
    inputs = map_tensors(lambda t: _augment_images(t, generator, strong) if t.ndim == 4 else t, batch.inputs)
    return replace(batch, inputs=inputs)
