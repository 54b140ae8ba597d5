"""Conversion of 16-bit, 32-bit and floating-point images to 8 bits per sample.

The sample type does not give the value of white: cameras store 10, 12 or 14 bits in 16, and floats run to 1
or to 255. It is inferred from a whole data set, since a dark image looks like one with fewer bits.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from secateur.core.errors import DataError
from secateur.data.options import warn

_MAX_16_BIT = 2**16 - 1
_WHITE_LEVELS = 1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, _MAX_16_BIT
_MIN_8_BIT_PEAK = 32
"""A peak between 1 and this may be overshoot on a 0..1 scale, or a physical unit."""
_ERROR_HINT = "Convert the images to 8 bits, or pass preprocessed float32 arrays in an .npy or .npz file."


def get_sample_type(image: Any) -> str | None:
    """The format and mode of an image with over 8 bits per sample. Call it before `image.load()`."""
    if _has_wide_mode(image) or re.search(r";16[BLN]", str(getattr(image, "tile", ""))):
        return f"{image.format} images of mode {image.mode}"
    return None


def _has_wide_mode(image: Any) -> bool:
    return bool(image.mode.startswith(("I", "F")))


def get_peak_value(image: Any, where: str) -> float:
    """The largest sample of an image that has a sample type, after checking that all are in range."""
    samples = np.asarray(image)
    if not _has_wide_mode(image):  # Pillow keeps only the high byte of 16-bit colour
        return float(samples[..., :3].max()) * 256
    minimum, maximum = float(samples.min()), float(samples.max())
    if not 0 <= minimum <= maximum <= _MAX_16_BIT:
        raise DataError(
            f"The image in {where} has values from {minimum:g} to {maximum:g}. Outside 0 to {_MAX_16_BIT}, "
            f"the values of black and white are ambiguous. {_ERROR_HINT}"
        )
    return maximum


def infer_white_level(peak_values: Iterable[float], description: str) -> int:
    """The smallest standard white level that no image exceeds. `description` names the images in messages."""
    peak = 0.0
    for value in peak_values:
        if (peak := max(peak, value)) > _WHITE_LEVELS[-2]:
            return _MAX_16_BIT
    if 1 < peak < _MIN_8_BIT_PEAK:
        raise DataError(
            f"The largest value in {description} is {peak:g}, so the value of white is ambiguous: it is "
            f"above 1 and far below 255. {_ERROR_HINT}"
        )
    white_level = next(level for level in _WHITE_LEVELS if peak <= level)
    warn(f"The largest value in {description} is {peak:g}, so {white_level} is taken as white.")
    return white_level


def scale_samples(image: Any, white_level: int, where: str) -> np.ndarray:
    """The samples as uint8, with `white_level` mapped to 255."""
    if _has_wide_mode(image):
        get_peak_value(image, where)  # inference may have stopped before it checked this image
        return np.rint(np.asarray(image) * (255 / white_level)).astype(np.uint8)
    if white_level != _MAX_16_BIT:
        raise DataError(
            f"The image in {where} has 16-bit colour channels, of which the data set uses at most "
            f"{max(8, white_level.bit_length())} bits. Pillow decodes only the high byte. {_ERROR_HINT}"
        )
    return np.asarray(image)
