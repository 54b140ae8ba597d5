"""One call to an int8 ONNX file, beside the dense model under ONNX Runtime's own quantiser at its best settings."""

import json
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import data
import numpy as np
import torch
from onnxruntime import quantization as ort

import secateur
from secateur.calibration.reader import BatchReader
from secateur.core.batching import take_leading_batches
from secateur.export.program import ExportWrapper
from secateur.export.session import bind_inputs, open_session, run_session
from secateur.export.timing import measure_interleaved
from secateur.export.verified import export_model
from secateur.graph.output_comparison import suppress_warnings
from secateur.targets import onnx_int8

ROWS = ["resnet18:70%", "resnet50:1.7x", "mobilenet:70%", "vit:70%", "distilbert:2x", "distilbert:3.3x"]
"""A budget is the MACs kept, or the speed-up over the fastest int8 file of the dense model."""
_STATIC = {"per_channel": True, "reduce_range": True, "activation_type": ort.QuantType.QUInt8}
PEER_SETTINGS = {
    "static": {
        "defaults": {},
        "per channel": _STATIC,
        "per channel, averaged ranges": _STATIC | {"extra_options": {"CalibMovingAverage": True}},
    },
    "dynamic": {"defaults": {}, "per channel": {"per_channel": True, "reduce_range": True}},
}
_PEER_SAMPLES, _SELECTION_SAMPLES = 128, 64


class Workload:
    def __init__(self, name, data_directory, output_directory):
        self.title, load_model, _ = data.MODELS[name]
        self.model, self.data, evaluation = load_model(data_directory)
        reader, self.directory = BatchReader(self.model), output_directory
        self.calibration, self.evaluation = (list(reader.read_batches(split)) for split in (self.data, evaluation))
        self.build_feeds = ExportWrapper(self.model, self.calibration[0]).build_feeds
        self.mode = "static" if hasattr(self.model, "pretrained_cfg") else "dynamic"

    def compute_logits(self, path, batches):
        session = open_session(path)
        return torch.cat([run_session(session, self.build_feeds(batch))[0] for batch in batches])

    def score_file(self, path):
        labels = torch.cat([batch.class_labels for batch in self.evaluation])
        return round(100 * float((self.compute_logits(path, self.evaluation).argmax(1) == labels).double().mean()), 2)

    def time_files(self, paths, rounds=9):
        feeds = self.build_feeds(self.calibration[0])
        calls = [bind_inputs(open_session(path), feeds) for path in paths.values()]
        return dict(zip(paths, np.median(measure_interleaved(calls, torch.device("cpu"), 2, rounds), 0), strict=True))

    def export_float(self, model, name):
        export_model(model, self.calibration[0], path := self.directory / f"{name}.onnx")
        return path

    def prune_model(self, name, **budget):
        result = secateur.prune(self.model, self.data, runtime="onnxruntime", quantize="int8", progress=False, **budget)
        result.export(path := self.directory / f"{name}.onnx")
        return result, path

    def quantize_with_peer(self, source, setting):
        prepared, path = source.with_suffix(".prepared.onnx"), source.with_suffix(f".{setting}.onnx")
        options = PEER_SETTINGS[self.mode][setting]
        with suppress_warnings():
            if not prepared.exists():
                ort.quant_pre_process(source, prepared, skip_symbolic_shape=True)
            if self.mode == "dynamic":  # ConvInteger is slower than float
                ort.quantize_dynamic(prepared, path, op_types_to_quantize=["MatMul", "Gather"], **options)
                return path
            batches = take_leading_batches(self.calibration, _PEER_SAMPLES)
            feeds = ({name: tensor.numpy() for name, tensor in self.build_feeds(batch).items()} for batch in batches)
            ort.quantize_static(prepared, path, SimpleNamespace(get_next=partial(next, feeds, None)), **options)
        return path

    def select_peer_setting(self, source):
        """The setting, and its file, with the least divergence on calibration samples that it did not see."""
        batches = take_leading_batches(reversed(self.calibration), _SELECTION_SAMPLES)
        expected = self.compute_logits(source, batches)
        paths = {setting: self.quantize_with_peer(source, setting) for setting in PEER_SETTINGS[self.mode]}
        best = min(
            paths, key=lambda key: data.compute_kl_divergence(self.compute_logits(paths[key], batches), expected)
        )
        return best, paths[best]


@contextmanager
def time_stages():
    """The seconds that `prune` spends on verified exports, and on quantising and checking them."""
    seconds = Counter()

    def wrap_function(stage, function):
        def call_function(*args):
            start = time.perf_counter()
            result = function(*args)
            seconds[stage] += round(time.perf_counter() - start, 1)
            return result

        return call_function

    with ExitStack() as stack:
        for stage, name in ("export_seconds", "_export_model"), ("quantize_seconds", "_quantize_model"):
            wrapped = wrap_function(stage, getattr(onnx_int8.Int8Builder, name))
            stack.enter_context(patch.object(onnx_int8.Int8Builder, name, wrapped))
        yield seconds


def measure_baselines(workload):
    """The dense files, and their scores."""
    paths = {"float": workload.export_float(workload.model, "dense")}
    setting, paths["peer"] = workload.select_peer_setting(paths["float"])
    result, paths["int8"] = workload.prune_model("dense int8", max_macs=1.0)
    fields = {"peer_setting": setting, "int8_over_optimized_float": round(result.report.speed["speedup"], 3)}
    return paths, fields | {f"dense_{name}": workload.score_file(path) for name, path in paths.items()}


def measure_row(workload, budget, dense_paths, baselines, with_defaults):
    if budget.endswith("%"):
        keywords = {"max_macs": float(budget[:-1]) / 100}
    else:
        latencies = workload.time_files(dense_paths, rounds=5)
        peer_advantage = max(1, latencies["int8"] / latencies["peer"])
        keywords = {"min_speedup": float(budget[:-1]) * peer_advantage * baselines["int8_over_optimized_float"]}
    with time_stages() as seconds:
        result, path = workload.prune_model("result", **keywords)
    report = result.report
    # The report's dense model has the same graph optimisations as its int8 files, so it may be the fastest.
    over_float, over_int8 = (model.latency_ms / report.after.latency_ms for model in (report.before, report.quantized))
    latencies = workload.time_files(dense_paths | {"result": path}, rounds=15) if dense_paths else {}
    if latencies:
        over_float = min(over_float, latencies["float"] / latencies["result"])
        over_int8 = min(latencies["peer"], latencies["int8"]) / latencies["result"]
    float_path = workload.export_float(result.model, f"pruned {budget}")
    fields = {
        "macs": round(report.after.macs / report.before.macs, 3),
        "megabytes": [round(model.bytes / 1e6, 1) for model in (report.before, report.quantized, report.after)],
        "pruned_float": workload.score_file(float_path),
        "pruned_int8": workload.score_file(path),
        "milliseconds": {name: round(latency, 1) for name, latency in latencies.items()},
        "over_float": round(over_float, 2),
        "over_int8": round(over_int8, 2),
        "seconds": round(report.seconds, 1),
        "quantization": report.quantization,
    }
    if with_defaults:
        fields["pruned_defaults"] = workload.score_file(workload.quantize_with_peer(float_path, "defaults"))
    return keywords | fields | seconds


def main():
    parser = data.create_parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=ROWS, help="such as resnet50:60%% or distilbert:2x")
    parser.add_argument("--no-baselines", action="store_true", help="with a MAC budget, skip the dense files")
    arguments = parser.parse_args()
    print(data.describe_machine())
    for name, rows in groupby(arguments.rows, lambda row: row.partition(":")[0]):
        with tempfile.TemporaryDirectory() as directory:
            workload = Workload(name, arguments.data, Path(directory))
            paths, baselines = ({}, {}) if arguments.no_baselines else measure_baselines(workload)
            print(name, json.dumps(baselines), flush=True)
            for row in rows:
                fields = measure_row(workload, row.partition(":")[2], paths, baselines, workload.mode == "static")
                print(row, json.dumps(fields), flush=True)


if __name__ == "__main__":
    main()
