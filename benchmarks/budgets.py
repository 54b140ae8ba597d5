"""Budgets on speed and accuracy, mixed pruning, and sweeps. Nothing is trained."""

import data

import secateur

SINGLE_BATCH_LOADERS = {
    "resnet18": lambda root: data.load_timm_classifier(root, "resnet18.a1_in1k", 8, 1, 8),
    "resnet50": lambda root: data.load_timm_classifier(root, "resnet50.a1_in1k", 8, 1, 8),
    "vit": lambda root: data.load_vit(root, 2, 1, 2),
    "distilbert": lambda root: data.load_sst2(root, 32),
}
FULL_DATA_LOADERS = {
    "resnet18": lambda root: data.load_timm_classifier(root, "resnet18.a1_in1k", batch_size=16),
    "distilbert": data.load_sst2,
}


def _format_mac_fraction(report):
    return f"{report.after.macs / report.before.macs:.0%}"


def _measure_speedup(model, pruned, batch, runtime="torch"):
    dense_ms, pruned_ms = data.measure_latencies(batch, [(model, runtime), (pruned, runtime)])
    return dense_ms / pruned_ms, pruned_ms


def benchmark_speedup_budgets(data_directory, names):
    """Speed does not depend on the weights, so one batch and no recovery are enough."""
    data.print_header("Model", "Runtime", "Asked", "Measured", "MACs kept", "Table's error")
    for name in names:
        model, batches, _ = SINGLE_BATCH_LOADERS[name](data_directory)
        for runtime in "torch", "onnxruntime":
            for result in secateur.sweep(model, batches, min_speedup=[1.5, 2], runtime=runtime, recover="none"):
                report, (speedup, pruned_ms) = result.report, _measure_speedup(model, result.model, batches[0], runtime)
                error = f"{report.speed['table_ms'] / pruned_ms - 1:+.0%}"
                data.print_row(
                    name, runtime, report.budget["min_speedup"], f"{speedup:.2f}", _format_mac_fraction(report), error
                )


def compare_with_mac_budget(data_directory, names):
    data.print_header("Model", "Budget", "MACs kept", "Speed-up", "Accuracy")
    for name in FULL_DATA_LOADERS.keys() & names:
        model, calibration, evaluation = FULL_DATA_LOADERS[name](data_directory)
        by_macs = secateur.prune(model, calibration, max_macs=0.5)
        speedup = round(_measure_speedup(model, by_macs.model, calibration[0])[0], 2)
        # The pruner targets slightly more than `min_speedup`, and the two models should be equally fast.
        for result in by_macs, secateur.prune(model, calibration, min_speedup=round(0.98 * speedup, 2)):
            measured = f"{_measure_speedup(model, result.model, calibration[0])[0]:.2f}"
            score = f"{data.compute_score(result.model, evaluation):.1f}"
            data.print_row(name, result.report.budget, _format_mac_fraction(result.report), measured, score)


def benchmark_mixed_pruning(data_directory, _):
    model, calibration, evaluation = data.load_sst2(data_directory)
    data.print_header("Structure", "Asked", "Measured", "MACs kept", "Dropped", "Accuracy", "Seconds")
    for structure, min_speedup in ("channels", 2), ("mixed", 4):
        result = secateur.prune(model, calibration, min_speedup=min_speedup, structure=structure)
        report, measured = result.report, f"{_measure_speedup(model, result.model, calibration[0])[0]:.2f}"
        score = f"{data.compute_score(result.model, evaluation):.1f}"
        data.print_row(
            structure,
            min_speedup,
            measured,
            _format_mac_fraction(report),
            report.dropped,
            score,
            f"{report.seconds:.0f}",
        )


def benchmark_sweep(data_directory, _):
    """Validation sentences come from the training file, and are disjoint from the calibration sentences."""
    model, batches, evaluation = data.load_sst2(data_directory, 1024 + 512)
    calibration, options = batches[:32], {"val_data": batches[32:]}
    data.print_header("Call", "Seconds", "Times one budget", "MACs kept", "Validation drop", "Test accuracy")
    baseline_seconds = None
    for budget in {"max_macs": 0.5}, {"max_drop": 0.01}:
        result, seconds = data.time_call(secateur.prune, model, calibration, **budget, **options)
        baseline_seconds, drop = baseline_seconds or seconds, f"{100 * result.report.metrics['val']['drop']:.2f}"
        score = f"{data.compute_score(result.model, evaluation):.1f}"
        data.print_row(
            budget,
            f"{seconds:.0f}",
            f"{seconds / baseline_seconds:.1f}",
            _format_mac_fraction(result.report),
            drop,
            score,
        )
    budgets = [0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]
    sweep, seconds = data.time_call(secateur.sweep, model, calibration, max_macs=budgets, **options)
    data.print_row("sweep of 8", f"{seconds:.0f}", f"{seconds / baseline_seconds:.1f}", "", "", "")
    print(sweep)
    seconds = data.time_call(sweep.__getitem__, 3)[1]
    data.print_row("building one point", f"{seconds:.0f}", f"{seconds / baseline_seconds:.1f}", "", "", "")


def main():
    parts = {
        "promise": benchmark_speedup_budgets,
        "against_macs": compare_with_mac_budget,
        "mixed": benchmark_mixed_pruning,
        "many": benchmark_sweep,
    }
    parser = data.create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=SINGLE_BATCH_LOADERS, default=list(SINGLE_BATCH_LOADERS))
    arguments = parser.parse_args()
    print(data.describe_machine())
    for part in arguments.parts:
        parts[part](arguments.data, arguments.models)


if __name__ == "__main__":
    main()
