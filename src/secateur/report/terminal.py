"""Reports as tables."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

_HEADER_RULE = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)
"""In ASCII, so that a report prints in any encoding."""


def format_quantity(number: float, unit: str = "") -> str:
    for power, prefix in (12, "T"), (9, "G"), (6, "M"), (3, "k"):
        if number >= 10**power:
            return f"{number / 10**power:.2f} {prefix}{unit}"
    return f"{number:.0f} {unit}".strip()


def format_score(metric: str, value: float) -> str:
    return f"{value:.2%}" if metric == "accuracy" else f"{value:.4g}"


def _build_table(*headers: str, rows: list[list[str]], is_numeric: bool = True) -> Table:
    table = Table(box=_HEADER_RULE)
    for index, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if index and is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, a module's name is never parsed as markup
    return table


def _build_cost_rows(before: Any, after: Any) -> list[list[str]]:
    rows = []
    for title, name, unit in ("MACs", "macs", ""), ("Parameters", "params", ""), ("Size", "bytes", "B"):
        old, new = getattr(before, name), getattr(after, name)
        rows.append([title, format_quantity(old, unit), format_quantity(new, unit), f"{new / (old or 1):.1%} kept"])
    return rows


def _build_summary_table(report: Any) -> Table:
    before, after = report.before, report.after
    rows = _build_cost_rows(before, after)
    speed = report.speed
    notes = [f"batch of {report.latency_batch}"]
    if speed["runtime"] != "torch":
        notes.append(speed["runtime"] + (" on CUDA" if speed.get("device") == "cuda" else ""))
    notes += [note for note in ("predicted", "streamed") if speed.get(note)]
    phases = speed["phases"] or {"latency": {"before_ms": before.latency_ms, "after_ms": after.latency_ms}}
    for phase, timing in phases.items():
        old, new = timing["before_ms"], timing["after_ms"]
        is_single = phase == "decode" and speed["runtime"] == "llama.cpp"  # whose server decodes one sequence
        title = ", ".join([phase.capitalize(), *notes[is_single:]])
        rows.append([title, f"{old:.2f} ms", f"{new:.2f} ms", f"{old / new:.2f}x speed"])
    for split, entry in report.metrics.items():
        metric, (old, new) = entry["name"], (getattr(model, f"{split}_score") for model in (before, after))
        change = f"{100 * (new - old):+.2f} points" if metric == "accuracy" else f"{new - old:+.4g}"
        title = f"{metric.capitalize()}, {entry['samples']} {split} samples"
        rows.append([title, format_score(metric, old), format_score(metric, new), change])
        if entry["used_for_selection"] and entry["interval"]:
            low, high = (format_score(metric, end) for end in entry["interval"])
            rows.append(["  used for selection; 95% interval of the drop", "", "", f"{low} to {high}"])
    return _build_table(report.model, "Before", "After", "", rows=rows)


def build_quantization_rows(report: Mapping[str, Any]) -> list[list[str]]:
    """A header, then the dense model, the dense model quantised and the result, which shows what pruning added."""
    dense, quantized, metrics = report["before"], report["quantized"], report["metrics"]
    titles, mode = (
        [f"{entry['name'].capitalize()} ({split})" for split, entry in metrics.items()],
        report["quantization"]["quantize"],
    )
    # A language model's speed is that of its decoding.
    decoding, models = report["speed"]["phases"].get("decode"), [dense, quantized, report["after"]]
    latencies = [model["latency_ms"] for model in models]
    latencies = [decoding[key] for key in ("before_ms", "quantized_ms", "after_ms")] if decoding else latencies
    rows = [["File", "Size", "Per token" if decoding else "Latency", "Speed-up", f"Over {mode}", *titles]]
    for title, model, latency in zip(["Dense", f"Dense {mode}", "Result"], models, latencies, strict=True):
        scores = ((entry["name"], model[f"{split}_score"]) for split, entry in metrics.items())
        cells = [
            format_quantity(model["bytes"], "B"),
            f"{latency:.2f} ms",
            *(f"{other / latency:.2f}x" for other in latencies[:2]),
        ]
        rows.append([title, *cells, *("" if value is None else format_score(name, value) for name, value in scores)])
    return rows


def describe_result(report: Mapping[str, Any]) -> Iterator[str]:
    """Sentences on agreement with the dense model, what was removed, quantisation and a `max_drop` search."""
    agreement, titles = report.get("agreement") or {}, {"top1": "top-1", "explained_variance": "explained variance"}
    statistics = [f"{title} {agreement[key]:.1%}" for key, title in titles.items() if agreement.get(key) is not None]
    if agreement.get("kl_divergence") is not None:
        statistics.append(f"KL divergence {agreement['kl_divergence']:.3g}")
    if statistics:
        origin = "held-out samples" if agreement["held_out"] else "samples that it was fitted on"
        yield f"Agreement with the dense model on {agreement['samples']} {origin}: {', '.join(statistics)}."
    removed = report.get("removed") or {}
    if layers := removed.get("layers"):
        yield f"Removed layers: {', '.join(layers)}."
    for key, title in ("experts", "Experts in each mixture"), ("vocabulary", "Tokens in the vocabulary"):
        if counts := removed.get(key):
            yield f"{title}: {counts['after']:,} of {counts['before']:,}."
    if agreement.get("collapsed"):
        yield (
            "The pruned model has COLLAPSED: its outputs no longer follow the dense model's. "
            "Do not deploy it. Prune less, calibrate on more data or train with `epochs`."
        )
    if quantization := report.get("quantization"):
        float_layers = f" Kept in float: {', '.join(names)}." if (names := quantization.get("float_layers")) else ""
        yield f"Quantisation moved the outputs by a divergence of {quantization['divergence']:.2g}.{float_layers}"
        if quantization["quantize"] == "int8" and report["quantized"]["latency_ms"] > report["before"]["latency_ms"]:
            yield "On this processor the dense model is slower in int8 than in float32, so `quantize` only saves bytes."
    if required := (report.get("search") or {}).get("required_samples"):
        yield (
            f"A smaller model was within max_drop on val_data, but could not be certified. That would take "
            f"about {required:,} samples."
        )


def render_record(record: Any, groups: bool = True) -> Iterator[RenderableType]:
    is_inspection = hasattr(record, "floor")
    if groups and record.groups:
        rows = [[group.name, *map(str, (group.unit_channels, group.before, group.after))] for group in record.groups]
        yield _build_table("Group", "Channels per unit", "Units", "Floor" if is_inspection else "Kept", rows=rows)
    if groups and not is_inspection and record.blocks:
        rows = []
        for layer in record.blocks:
            shape, block = ("x".join(map(str, layer[key] or ["dense"])) for key in ("shape", "block"))
            rows.append([layer["module"], shape, block, f"{layer['sparsity']:.0%}"])
        yield _build_table("Matrix", "Shape", "Block", "Sparsity", rows=rows)
    if not is_inspection and record.dropped:
        yield _build_table("Dropped branches", rows=[[name] for name in record.dropped])
    if record.frozen:
        reasons: dict[str, list[str]] = {}
        for item in record.frozen:
            reasons.setdefault(item.reason, []).append(item.module)
        rows = [
            [names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else ""), reason]
            for reason, names in reasons.items()
        ]
        yield _build_table("Not prunable", "Reason", rows=rows, is_numeric=False)
    if is_inspection:
        yield _build_table(record.model, "Dense", "Floor", "", rows=_build_cost_rows(record.dense, record.floor))
    else:
        yield _build_summary_table(record)
        report = record.to_dict()
        if record.quantized:
            headers, *rows = build_quantization_rows(report)
            yield _build_table(*headers, rows=rows)
        if record.generations:
            rows = [[ascii(text)[1:-1] for text in row.values()] for row in record.generations]
            yield _build_table("Prompt", "Before", "After", rows=rows, is_numeric=False)
        yield from map(Text, describe_result(report))


def build_front_table(front: list[dict[str, Any]]) -> Table:
    rows = [
        [
            str(index),
            ", ".join(f"{name}={value}" for name, value in point["budget"].items()),
            format_quantity(point["macs"]),
            format_quantity(point["params"]),
            f"{point['latency_ms']:.2f} ms",
            "" if point["score"] is None else f"{point['score']:.4g}{'' if point['built'] else ' (quick)'}",
        ]
        for index, point in enumerate(front)
    ]
    return _build_table("Point", "Budget", "MACs", "Parameters", "Latency", "Score", rows=rows)


def render_text(*tables: RenderableType) -> str:
    console = Console(width=100, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(*tables, sep="\n")
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
