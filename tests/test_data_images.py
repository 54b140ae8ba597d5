"""Images and arrays, and class labels from directory names."""

import io
import struct
import zlib

import datasets
import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import secateur
from secateur.data import images
from secateur.data.loader import DatasetLoader
from secateur.data.models import LoadedModel
from secateur.data.options import ReaderOptions

PIXELS = np.random.default_rng(0).integers(0, 255, (6, 8, 10, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def build_classifier(classes=3, channels=3):
    return nn.Sequential(nn.Conv2d(channels, classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def read_batch(source, model=None, **flags):
    reader_options = ReaderOptions(**{"mean": "0", "std": "1"} | flags)
    (batch,) = DatasetLoader(LoadedModel(model or build_classifier()), reader_options).load_in_order(source)
    return batch


def write_class_directories(root, classes):
    for name, pixels in zip(classes, PIXELS, strict=False):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name / "a.png")
    return root


def test_images_of_every_format_and_mode(tmp_path, caplog):
    colour, grey = Image.new("RGB", (10, 8), (200, 100, 50)), Image.new("L", (10, 8), 100)
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate 90 degrees clockwise
    Image.fromarray(np.rot90(PIXELS[0])).save(tmp_path / "0.PNG", exif=exif)
    colour.convert("CMYK").save(tmp_path / "1.JPeG", quality=100)
    colour.convert("RGBA").save(tmp_path / "2.webp", lossless=True)
    colour.quantize().save(tmp_path / "3.gif", transparency=5)
    grey.save(tmp_path / "4.bmp")
    Image.fromarray(np.full((8, 10), 100 * 257, np.uint16)).save(tmp_path / "5.tiff")
    for name in "notes.txt", ".DS_Store", "._0.png", "Thumbs.db":
        (tmp_path / name).write_text("not an image")
    batch = read_batch(tmp_path)
    torch.testing.assert_close(batch[0], EXPECTED[0])
    flat = torch.tensor([[200, 100, 50]] * 3 + [[100] * 3] * 2)[..., None, None].expand(5, 3, 8, 10)
    torch.testing.assert_close(batch[1:], flat / 255, atol=0.01, rtol=0)
    assert "Skipped 1 of the files" in caplog.text
    assert "notes.txt" in caplog.text


GRADIENT = np.linspace(0, 1, 80).reshape(8, 10)


@pytest.mark.parametrize(
    ("suffix", "dtype", "white_level"),
    [
        ("tiff", np.float32, 1),
        ("tiff", np.float32, 255),
        ("tiff", np.int32, 255),
        ("tiff", np.int32, 65535),
        ("tiff", ">u2", 16383),
        ("png", np.uint16, 1023),
        ("png", np.uint16, 4095),
        ("png", np.uint16, 65535),
    ],
)
def test_high_bit_depths_are_scaled_by_the_range_of_the_dataset(tmp_path, suffix, dtype, white_level):
    expected = np.stack([GRADIENT / 50, GRADIENT * 0.9])  # alone, the dark image suggests fewer bits
    for index, samples in enumerate(expected):
        Image.fromarray((samples * white_level).astype(dtype)).save(tmp_path / f"{index}.{suffix}")
    Image.new("L", (10, 8), 255).save(tmp_path / "2.png")
    batch = read_batch(tmp_path, build_classifier(channels=1))
    np.testing.assert_allclose(batch[:, 0], [*expected, np.ones((8, 10))], atol=1 / 255)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (GRADIENT * 2 - 1, r"a\.tiff' has values from -1 to 1"),
        (GRADIENT * 1e6, "from 0 to 1e.06"),
        (GRADIENT * np.nan, "nan"),
        (GRADIENT * 1.5, "is 1.5, so the value of white is ambiguous"),
    ],
)
def test_ambiguous_sample_ranges_are_refused(tmp_path, samples, message):
    Image.fromarray(samples.astype(np.float32)).save(tmp_path / "a.tiff")
    with pytest.raises(secateur.DataError, match=message):
        read_batch(tmp_path)


def write_rgb16_png(path, samples):
    """Pillow cannot write 16-bit colour."""
    height, width, _ = samples.shape
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)),
        b"IEND",
    )
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def test_16_bit_colour_is_refused_if_only_12_bits_are_used(tmp_path):
    write_rgb16_png(tmp_path / "a.png", PIXELS[0].astype(int) * 257)
    torch.testing.assert_close(read_batch(tmp_path), EXPECTED[:1])
    write_rgb16_png(tmp_path / "a.png", PIXELS[0].astype(int) * 16)
    with pytest.raises(secateur.DataError, match="at most 12 bits"):
        read_batch(tmp_path)


def pack_exif(*entries):
    """Each entry is a tag, a type, a count and a value of four bytes."""
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
@pytest.mark.parametrize(
    ("exif", "rotation_count"),
    [
        (b"Exif\0\0not a TIFF header", 0),
        (b"Exif\0\0II*\0\x08", 0),
        (pack_exif((0x0112, 3, 1, b"\6"), (0x011A, 2, 4, b"abc")), 1),  # XResolution is a string
        (pack_exif((0x0112, 3, 1, b"\6"), (0x8769, 4, 1, b"\xff\xff")), 1),  # an offset past the end
    ],
)
def test_malformed_exif_does_not_prevent_decoding(tmp_path, suffix, exif, rotation_count):
    Image.fromarray(PIXELS[0]).save(tmp_path / f"a.{suffix}", exif=exif)
    Image.fromarray(PIXELS[0]).save(buffer := io.BytesIO(), Image.registered_extensions()[f".{suffix}"])
    expected = np.rot90(np.asarray(Image.open(buffer)), -rotation_count) / 255
    np.testing.assert_allclose(read_batch(tmp_path)[0].permute(1, 2, 0), expected, atol=1e-6)


def test_flags_describe_the_preprocessing(tmp_path):
    write_class_directories(tmp_path, [""])
    mean, std = torch.tensor([0.1, 0.2, 0.3])[:, None, None], 0.5
    batch = read_batch(tmp_path, mean="0.1,0.2,0.3", std="0.5", image_size="8x4")
    torch.testing.assert_close(batch[0], (EXPECTED[0, :, :, 3:7] - mean) / std)
    assert read_batch(tmp_path, build_classifier(channels=1), image_size="5").shape == (1, 1, 5, 5)
    for flags, message in [
        ({"mean": None, "std": None}, "--mean and --std"),
        ({"mean": "124,116,104"}, "from 0 to 1"),
        ({"std": "0"}, "--std 0"),
        ({"image_size": "big"}, "HEIGHTxWIDTH"),
    ]:
        with pytest.raises(secateur.SecateurError, match=message):
            read_batch(tmp_path, **flags)


def test_invalid_images_are_named(tmp_path, monkeypatch):
    image_path = write_class_directories(tmp_path, [""]) / "a.png"
    for content in image_path.read_bytes()[:100], b"text":
        (tmp_path / "b.png").write_bytes(content)
        with pytest.raises(secateur.DataError, match=r"b\.png' cannot be decoded"):
            read_batch(tmp_path)
    monkeypatch.setattr(images, "MAX_PIXELS", 79)
    with pytest.raises(secateur.DataError, match=r"a\.png' is over the limit of 79 pixels"):
        read_batch(tmp_path)


@pytest.mark.parametrize(
    ("directories", "classes", "expected"),
    [
        (["Cat", "sea_lion"], "sea lion,dog,cat", [2, 0]),
        (["cafe\u0301"], "bar,café,pub", [1]),
        (["0", "2"], None, [0, 2]),
        (["0", "1"], None, [0, 1]),
        (["1", "3"], "1,2,3", [0, 2]),
        (["a/deeper", "b", "c"], None, [0, 1, 2]),
    ],
)
def test_directories_map_through_the_class_names(tmp_path, caplog, directories, classes, expected):
    assert read_batch(write_class_directories(tmp_path, directories), classes=classes)[1].tolist() == expected
    assert ("taken to be in this order" in caplog.text) == ("b" in directories)
    assert ("only the labels 0 to 1" in caplog.text) == (directories == ["0", "1"])


@pytest.mark.parametrize(
    ("directories", "classes", "message"),
    [
        (["cat", "dog"], None, "have no names"),
        (["cat", "dog", "hen"], "dog,cat,bird", "'hen' cannot be mapped"),
        (["1", "3"], None, "'3' cannot be mapped"),
        (["cat", ""], "dog,cat,bird", "outside the class directories"),
        (["cat"], "dog,cat", "2 class names"),
        (["train/cat", "test/cat", "val/cat"], None, "holds the splits"),
    ],
)
def test_directories_that_do_not_fit_are_refused(tmp_path, directories, classes, message):
    with pytest.raises(secateur.DataError, match=message):
        read_batch(write_class_directories(tmp_path, directories), classes=classes)


def test_labels_that_are_not_needed_are_not_checked(tmp_path):
    torch.testing.assert_close(read_batch(write_class_directories(tmp_path, ["x", "y"]), labels=False), EXPECTED[:2])


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_some_imagenet_classes_by_wordnet_id_or_name(tmp_path, library):
    if library == "timm":
        loaded = LoadedModel(timm.create_model("test_resnet"))
    else:
        loaded = LoadedModel(torchvision.models.squeezenet1_1(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT)
    loader = DatasetLoader(loaded, ReaderOptions())
    ((_, labels),) = loader.load_in_order(
        write_class_directories(tmp_path / "a", ["English_springer", "n03000684", "tench"])
    )
    assert labels.tolist() == [217, 491, 0]
    if library == "timm":
        with pytest.raises(secateur.DataError, match="'crane' cannot be mapped"):  # a bird, and a machine
            loader.load_in_order(write_class_directories(tmp_path / "b", ["crane", "tench"]))


def test_a_table_of_paths_and_a_saved_dataset(tmp_path):
    write_class_directories(tmp_path, ["x", "y"])
    (tmp_path / "metadata.csv").write_text("file_name,label\nx/a.png,2\ny/a.png,0\n")
    opened_images = [Image.open(io.BytesIO((tmp_path / name / "a.png").read_bytes())) for name in "xy"]
    datasets.Dataset.from_dict({"img": opened_images, "label": [2, 0]}).save_to_disk(tmp_path / "saved")
    for source in "metadata.csv", "saved":
        torch.testing.assert_close(read_batch(tmp_path / source), (EXPECTED[:2], torch.tensor([2, 0])))


@pytest.mark.parametrize(
    ("arrays", "flags"),
    [
        ({"X": EXPECTED.numpy(), "y": np.arange(6) % 3}, {}),
        ({"photos": np.asfortranarray(EXPECTED.numpy().astype(">f4")), "labels": np.arange(6.0) % 3}, {}),
        ({"images": PIXELS, "labels": (np.arange(6) % 3)[:, None]}, {}),
        ({"x": PIXELS.transpose(0, 3, 1, 2), "y": np.array(list("abcabc"))}, {"classes": "a,b,c"}),
        (
            {"x_test": PIXELS, "y_test": np.arange(6) % 3, "x_train": np.zeros(9)},
            {"input_column": "x_test", "label_column": "y_test"},
        ),
    ],
)
def test_arrays(tmp_path, arrays, flags):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    torch.testing.assert_close(read_batch(tmp_path / "a.npz", **flags), (EXPECTED, torch.arange(6) % 3))


def test_arrays_named_after_parameters_are_keyword_arguments(tmp_path):
    np.savez(tmp_path / "a.npz", input2=np.ones((4, 3), np.float32), input1=np.zeros((4, 2), np.int32))
    batch = read_batch(tmp_path / "a.npz", nn.Bilinear(2, 3, 5))
    torch.testing.assert_close(batch, {"input1": torch.zeros(4, 2).long(), "input2": torch.ones(4, 3)})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS, "y": np.zeros(5)}, r"6 samples, but its 'y' has the shape \(5,\)"),
        ({"a": PIXELS, "b": PIXELS}, "has 'a', 'b'. Choose with --input-column"),
        ({"x": np.array([{}, {}])}, "Python objects"),
        ({"x": PIXELS, "y": np.full(6, 0.5)}, "label '0.5' on row 1"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(secateur.DataError, match=message):
        read_batch(tmp_path / "a.npz")
