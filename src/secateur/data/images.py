"""Image decoding, and the preprocessing that each model expects."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secateur.core.errors import DataError, ModelError, describe_error, import_optional
from secateur.data.bit_depth import get_peak_value, get_sample_type, infer_white_level, scale_samples
from secateur.data.columns import Row
from secateur.data.models import LoadedModel
from secateur.data.options import ReaderOptions

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm"),
)
MAX_PIXELS = 2**27
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"
type ImageTransform = Callable[[list[Any]], Any]


def _open_image(cell: Any, directory: Path) -> Any:
    pillow = import_optional("PIL.Image", "data")
    if isinstance(cell, np.ndarray):
        if cell.ndim == 3 and len(cell) in (1, 3) and cell.shape[2] > 4:
            cell = cell.transpose(1, 2, 0)
        return pillow.fromarray(cell[..., 0] if cell.shape[2:] == (1,) else cell)
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if not cell or not isinstance(cell, bytes | str | Path):
        raise ValueError("the cell contains neither a file's bytes nor its path")
    file = io.BytesIO(cell) if isinstance(cell, bytes) else directory / cell if isinstance(cell, str) else cell
    pillow.init()
    return pillow.open(file, formats=[name for name in _FORMATS if name in pillow.OPEN])


@contextmanager
def _open_row_image(row: Row, directory: Path) -> Iterator[Any]:
    """The image in `row`, not yet decoded. Decoding errors in the block become a DataError."""
    pillow = import_optional("PIL.Image", "data")
    try:
        with warnings.catch_warnings():
            # Pillow warns of malformed metadata, and of sizes that MAX_PIXELS covers.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            with _open_image(row["image"], directory) as image:
                if math.prod(image.size) > MAX_PIXELS:
                    raise pillow.DecompressionBombError
                yield image
    except pillow.DecompressionBombError as error:
        raise DataError(f"The image in {row['where']} is over the limit of {MAX_PIXELS:,} pixels.") from error
    except (OSError, SyntaxError, TypeError, ValueError) as error:
        cause = "unknown image format" if isinstance(error, pillow.UnidentifiedImageError) else describe_error(error)
        raise DataError(f"The image in {row['where']} cannot be decoded: {cause}.") from error


def _read_peak_values(row: Row, directory: Path, sample_type: str) -> Iterator[float]:
    """The peak value of each image of `sample_type` in the column that `row` came from."""
    for other_row in row["table"].read_rows({"image": row["roles"]["image"]}):
        with _open_row_image(other_row, directory) as image:
            if get_sample_type(image) != sample_type:
                continue
            peak_value = get_peak_value(image, other_row["where"])
        yield peak_value


def decode_image(row: Row, directory: Path, mode: str, white_levels: dict[str, int]) -> Any:
    """Decode the image in `row` and apply its EXIF orientation. A path in `row` is relative to `directory`.

    `white_levels` caches the data set's white level for each sample type.
    """
    pillow, image_ops = import_optional("PIL.Image", "data"), import_optional("PIL.ImageOps", "data")
    with _open_row_image(row, directory) as image:
        sample_type = get_sample_type(image)
        image.load()
        # Malformed EXIF raises many types. In place, the pixels are transposed before the tags are rewritten.
        with suppress(Exception):
            image_ops.exif_transpose(image, in_place=True)
        if sample_type is None:
            return (image.convert("RGBA") if "transparency" in image.info else image).convert(mode)
        if sample_type not in white_levels:
            white_levels[sample_type] = infer_white_level(
                _read_peak_values(row, directory, sample_type), f"the {sample_type} in '{row['table'].path}'"
            )
        return pillow.fromarray(scale_samples(image, white_levels[sample_type], row["where"])).convert(mode)


def _parse_channel_values(flag: str, text: str, channels: int) -> Tensor:
    try:
        values = torch.tensor([float(part) for part in text.split(",")]).expand(channels)
        if not ((values >= 0) & (values <= 1)).all() or (flag == "std" and not values.all()):
            raise ValueError
    except ValueError, RuntimeError:
        raise DataError(
            f"--{flag} {text} must be one number, or one for each of the model's {channels} channels, "
            "comma-separated. They apply to pixels from 0 to 1."
        ) from None
    return values[:, None, None]


def _create_flag_transform(options: ReaderOptions, channels: int) -> ImageTransform:
    if options.mean is None or options.std is None:
        raise ModelError(
            "Specify this model's image preprocessing: --mean and --std, and --image-size unless the images have "
            "the input size. For unnormalised pixels from 0 to 1, pass --mean 0 --std 1."
        )
    mean = _parse_channel_values("mean", options.mean, channels)
    std = _parse_channel_values("std", options.std, channels)
    size = re.fullmatch(r"([1-9]\d{0,3})(?:x([1-9]\d{0,3}))?", (options.image_size or "").lower())
    if options.image_size and not size:
        raise DataError(f"--image-size {options.image_size} must be like 224, or HEIGHTxWIDTH, below 10000.")

    def transform_images(images: list[Any]) -> Tensor:
        if size:
            fit = import_optional("PIL.ImageOps", "data").fit
            images = [fit(image, (int(size[2] or size[1]), int(size[1]))) for image in images]
        if len({image.size for image in images}) > 1:
            raise DataError("The images differ in size. Specify the model's input size with --image-size.")
        pixels = torch.from_numpy(np.stack([np.atleast_3d(image) for image in images]))
        return (pixels.permute(0, 3, 1, 2).contiguous() / 255 - mean) / std

    return transform_images


def _batch_transform(transform: Callable[[Any], Tensor]) -> ImageTransform:
    return lambda images: torch.stack([transform(image) for image in images])


def _resolve_timm_config(model: nn.Module) -> dict[str, Any]:
    config = import_optional("timm.data", "timm").resolve_model_data_config(model)
    sizes = (getattr(module, "img_size", None) for module in model.modules())
    if size := next((size for size in sizes if isinstance(size, tuple)), None):
        config["input_size"] = (len(config["mean"]), *size)  # as built, which the config may not record
    return config


def describe_library_transform(loaded: LoadedModel) -> dict[str, Any]:
    """The arguments of the torchvision or timm transform that applies when no flag overrides it."""
    if loaded.torchvision_weights:
        settings = vars(loaded.torchvision_weights.transforms())
        names = "resize_size", "crop_size", "mean", "std", "interpolation"
        return {
            "torchvision": {
                name: getattr(settings[name], "value", settings[name]) for name in names if name in settings
            }
        }
    return {"timm": _resolve_timm_config(loaded.model)} if hasattr(loaded.model, "pretrained_cfg") else {}


def _create_transform(loaded: LoadedModel, reader_options: ReaderOptions, channels: int) -> ImageTransform:
    model = loaded.model
    if reader_options.mean or reader_options.std or reader_options.image_size:
        return _create_flag_transform(reader_options, channels)
    if loaded.torchvision_weights:
        return _batch_transform(loaded.torchvision_weights.transforms())
    if hasattr(model, "pretrained_cfg"):
        config = _resolve_timm_config(model)
        if len(config["mean"]) == channels:
            return _batch_transform(import_optional("timm.data", "timm").create_transform(**config))
    if getattr(model, "main_input_name", "") == "pixel_values":
        processor = loaded.get_preprocessor()
        return lambda images: dict(processor(images=images, return_tensors="pt"))
    return _create_flag_transform(reader_options, channels)


def create_image_encoder(loaded: LoadedModel, options: ReaderOptions, directory: Path) -> Callable[[list[Row]], Any]:
    first_conv = next((module for module in loaded.model.modules() if isinstance(module, nn.Conv2d)), None)
    is_grayscale = first_conv is not None and first_conv.in_channels == 1
    if first_conv is None and options.mean:
        is_grayscale = "," not in options.mean
    transform = _create_transform(loaded, options, 1 if is_grayscale else 3)
    mode = "L" if is_grayscale else "RGB"
    white_levels: dict[str, int] = {}
    return lambda rows: transform([decode_image(row, directory, mode, white_levels) for row in rows])
