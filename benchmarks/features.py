"""The time of every feature, through Python and through the command line, on a tiny model and a large one."""

import csv
import json
import subprocess
import sys
import tempfile
from functools import partial
from itertools import count, islice
from pathlib import Path

import data
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import secateur
from secateur.cli.inputs import InputOptions

HALF_MACS = {"max_macs": 0.5}
CASES = {
    "defaults": HALF_MACS,
    "uniform, `bn`": HALF_MACS | {"search": "uniform", "recover": "bn"},
    "threshold, `none`": HALF_MACS | {"search": "threshold", "recover": "none"},
    "genetic": HALF_MACS | {"search": "genetic"},
    "curve, 2 epochs": HALF_MACS | {"search": "curve", "epochs": 2},
    "2 epochs": HALF_MACS | {"epochs": 2},
    "`max_params`": {"max_params": 0.7},
    "`min_speedup`": {"min_speedup": 1.5},
    "`max_drop`": {"max_drop": 0.02},
    "blocks": HALF_MACS | {"structure": "blocks"},
    "mixed": HALF_MACS | {"structure": "mixed"},
}
SAMPLE_COUNT = 128


def _build_flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]


def _time_command(*arguments):
    command_line = [Path(sys.executable).with_name("secateur"), *map(str, arguments)]
    return data.time_call(subprocess.run, command_line, check=True, capture_output=True)[1]


def _prepare_models(data_directory, temp_directory):
    """How the command line names each model, its calibration file, and a smaller file to validate on."""
    images, texts = pq.read_table(data_directory / "cifar10/train.parquet"), data_directory / "sst2/train.tsv"
    pq.write_table(images.slice(0, 2048), temp_directory / "images.parquet")
    pq.write_table(images.slice(2048, SAMPLE_COUNT), temp_directory / "val.parquet")
    header, *lines = texts.read_text("utf-8").splitlines(keepends=True)
    (temp_directory / "texts.tsv").write_text("".join([header, *lines[SAMPLE_COUNT:]]), "utf-8")
    (temp_directory / "val.tsv").write_text("".join([header, *lines[:SAMPLE_COUNT]]), "utf-8")
    resnet_options = {
        "weights": str(data_directory / "cifar10/resnet20.safetensors"),
        "mean": "0.485,0.456,0.406",
        "std": "0.229,0.224,0.225",
    }
    return {
        "resnet20": (
            f"{Path(__file__).with_name('cifar.py')}:ResNet",
            resnet_options,
            temp_directory / "images.parquet",
            temp_directory / "val.parquet",
        ),
        "distilbert": (data.DISTILBERT, {}, temp_directory / "texts.tsv", temp_directory / "val.tsv"),
    }


def benchmark_features(data_directory, temp_directory, arguments):
    output_paths = (temp_directory / str(number) for number in count())
    data.print_header("Model", "Feature", "Python, s", "Command line, s")
    for title in arguments.models:
        name, reader_options, source, val_file = _prepare_models(data_directory, temp_directory)[title]
        loader = InputOptions(name=name, **reader_options).open_loader()
        loader.model.to(arguments.device)
        device = {"device": arguments.device}
        model_arguments = [name, *_build_flags(reader_options | device)]

        def time_feature(feature, call, *command_line, title=title):
            result, seconds = data.time_call(call)
            command = f"{_time_command(*command_line):.1f}" if command_line and not arguments.python_only else ""
            data.print_row(title, feature, f"{seconds:.2f}", command)
            return result

        for feature in arguments.cases:
            # An epoch reads the entire file, so training gets the small one.
            case = CASES[feature] | {"samples": SAMPLE_COUNT}
            data_file = val_file if "epochs" in case else source
            val_options = {"val_data": val_file} if "max_drop" in case else {}
            batches = loader.load_shuffled(data_file, SAMPLE_COUNT, 0, labelled="epochs" in case)
            val_batches = {key: loader.load_in_order(val_file) for key in val_options}
            call = partial(secateur.prune, loader.model, batches, **case, **val_batches)
            flags = _build_flags(case | val_options | {"data": data_file, "out": next(output_paths)})
            time_feature(feature, call, "prune", *model_arguments, *flags)
        batches = loader.load_shuffled(source, SAMPLE_COUNT, 0)
        call = partial(secateur.inspect, loader.model, batches)
        time_feature("`inspect`", call, "inspect", *model_arguments, "--data", val_file)
        result = secateur.prune(loader.model, batches, **HALF_MACS, recover="none", samples=32)
        checkpoint = next(output_paths)
        time_feature("save", partial(result.save, checkpoint))
        pruned_arguments = [name, *_build_flags(reader_options | device | {"weights": checkpoint, "data": val_file})]
        call = partial(secateur.load, checkpoint, loader.model if reader_options else None)
        time_feature("load, or `evaluate`", call, "evaluate", *pruned_arguments)
        for suffix in ".onnx", ".pt2":
            python_path, command_path = (next(output_paths).with_suffix(suffix) for _ in "12")
            call = partial(result.export, python_path)
            time_feature(f"export `{suffix}`", call, "export", *pruned_arguments, "--out", command_path)


def _read_batches(loader, path):
    return list(islice(loader.load_shuffled(path, 1024, 0), 32))


def benchmark_readers(data_directory, temp_directory, _):
    """From opening a file to holding 1,024 samples as batches."""
    texts = [
        {"text": row["text"], "label": int(row["label"])} for row in data.open_table(data_directory / "sst2/train.tsv")
    ]
    with (temp_directory / "texts.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text", "label"], *(row.values() for row in texts)])
    (temp_directory / "texts.jsonl").write_text("\n".join(map(json.dumps, texts)))
    pq.write_table(pa.Table.from_pylist(texts), temp_directory / "texts.parquet")
    images = pq.read_table(data_directory / "cifar10/train.parquet").to_pylist()
    for index, row in enumerate(images):
        (class_directory := temp_directory / "images" / str(row["label"])).mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index}.png").write_bytes(row["image"]["bytes"])
    np.savez(temp_directory / "arrays.npz", x=np.zeros((len(images), 3, 32, 32), np.float32))
    files = {
        "distilbert": [
            data_directory / "sst2/train.tsv",
            *(temp_directory / f"texts.{suffix}" for suffix in ("csv", "jsonl", "parquet")),
        ],
        "resnet20": [
            data_directory / "cifar10/train.parquet",
            temp_directory / "images",
            temp_directory / "arrays.npz",
        ],
    }
    data.print_header("Source", "Rows", "Seconds")
    for title, (name, reader_options, *_) in _prepare_models(data_directory, temp_directory).items():
        loader = InputOptions(name=name, **reader_options).open_loader()
        for file in files[title]:
            seconds = data.time_call(_read_batches, loader, file)[1]
            data.print_row(
                file.suffix or "directory", len(texts if title == "distilbert" else images), f"{seconds:.2f}"
            )


def main():
    parser = data.create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=["features", "readers"], default=["features", "readers"])
    parser.add_argument("--models", nargs="+", choices=["resnet20", "distilbert"], default=["resnet20", "distilbert"])
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--python-only", action="store_true", help="skip the command line")
    arguments = parser.parse_args()
    print(data.describe_machine())
    for part, run_benchmark in {"features": benchmark_features, "readers": benchmark_readers}.items():
        if part in arguments.parts:
            with tempfile.TemporaryDirectory() as temp_directory:
                run_benchmark(arguments.data.resolve(), Path(temp_directory), arguments)


if __name__ == "__main__":
    main()
