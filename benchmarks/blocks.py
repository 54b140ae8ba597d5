"""Block pruning end to end: speed, accuracy, the table's error, and searched against single block sizes."""

import os
import tempfile
from collections import Counter
from unittest.mock import patch

import data

import secateur
from secateur.config import parse_config
from secateur.pipeline.isolation import isolate_global_state
from secateur.pipeline.stages import build_context
from secateur.structures.blocks import build_block_cost_model

MODELS = {
    "distilbert": (lambda root: data.load_sst2(root, 512), [2.5]),
    "vit": (lambda root: data.load_vit(root, 96, 320), [3]),
    "resnet50": (lambda root: data.load_timm_classifier(root, "resnet50.a1_in1k", 384, 640, 8), [1.3]),
    "smollm2": (lambda root: data.load_wikitext(root, "HuggingFaceTB/SmolLM2-135M", 48, 32), [1.8]),
}


def _summarize_report(report):
    block_counts = Counter("x".join(map(str, row["block"])) for row in report.blocks if row["block"])
    return f"{report.after.macs / report.before.macs:.0%}", " ".join(size for size, _ in block_counts.most_common())


def benchmark_offline_stage(data_directory):
    model, calibration, _ = data.load_sst2(data_directory, 32)
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, SECATEUR_CACHE=cache), isolate_global_state():
        contexts = (build_context(model, calibration, parse_config(structure="blocks")) for _ in range(2))
        cold_seconds, cached_seconds = (data.time_call(build_block_cost_model, context)[1] for context in contexts)
    print(f"The offline stage for DistilBERT takes {cold_seconds:.0f} s, and {cached_seconds:.3f} s once cached.")


def benchmark_end_to_end(data_directory, names):
    columns = "Dense", "Pruned", "Dense ms", "Pruned ms", "Speed-up", "Table's error", "Dense ONNX Runtime ms"
    data.print_header("Model", "min_speedup", "MACs kept", "Blocks", *columns, "Seconds")
    for name in names:
        model, calibration, evaluation = MODELS[name][0](data_directory)
        dense_score = data.compute_score(model, evaluation)
        for speedup in MODELS[name][1]:
            result = secateur.prune(model, calibration, structure="blocks", min_speedup=speedup)
            runs = (model, "torch"), (result.model, "torch"), (model, "onnxruntime")
            dense_ms, pruned_ms, onnx_ms = data.measure_latencies(calibration[0], runs, rounds=7)
            scores = f"{dense_score:.1f}", f"{data.compute_score(result.model, evaluation):.1f}"
            error = f"{result.report.speed['table_ms'] / pruned_ms - 1:+.0%}"
            times = f"{dense_ms:.0f}", f"{pruned_ms:.0f}", f"{dense_ms / pruned_ms:.2f}", error, f"{onnx_ms:.0f}"
            data.print_row(
                name, speedup, *_summarize_report(result.report), *scores, *times, f"{result.report.seconds:.0f}"
            )


def benchmark_block_sizes(data_directory):
    model, calibration, evaluation = data.load_sst2(data_directory, 256)
    dense_logits = data.compute_logits(model, evaluation)
    data.print_header("Sizes allowed", "MACs kept", "Blocks", "Speed-up", "Accuracy", "KL from dense")
    for block_sizes in None, [(2, 1)], [(4, 1)], [(8, 1)]:
        result = secateur.prune(model, calibration, structure=secateur.Blocks(sizes=block_sizes), min_speedup=6)
        scores = (
            f"{data.compute_score(result.model, evaluation):.1f}",
            f"{data.compute_kl_divergence(data.compute_logits(result.model, evaluation), dense_logits):.4f}",
        )
        data.print_row(
            block_sizes or "all", *_summarize_report(result.report), f"{result.report.speed['speedup']:.2f}", *scores
        )


def main():
    parser = data.create_parser(__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=["offline", "sizes", *MODELS], default=["offline", "sizes", *MODELS]
    )
    arguments = parser.parse_args()
    print(data.describe_machine())
    for part, run_benchmark in {"offline": benchmark_offline_stage, "sizes": benchmark_block_sizes}.items():
        if part in arguments.parts:
            run_benchmark(arguments.data)
    if names := [name for name in arguments.parts if name in MODELS]:
        benchmark_end_to_end(arguments.data, names)


if __name__ == "__main__":
    main()
