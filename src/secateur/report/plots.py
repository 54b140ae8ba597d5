"""Building a report's charts from `report.to_dict()`."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from secateur.report.charts import Chart, Point, Series, build_chart, extract_points, format_number, format_percent
from secateur.report.terminal import format_quantity

type Data = Mapping[str, Any]

_COST_TITLES = {"macs": "MACs", "params": "Parameters", "bytes": "Size", "latency": "Latency"}
_MAX_CURVES, _MIN_RATIOS = 12, 8


def _extract_columns(rows: Sequence[Data], x: str, y: str) -> list[Point]:
    return extract_points((row.get(x) for row in rows), (row.get(y) for row in rows))


def build_front_charts(front: Sequence[Data], metric: str) -> list[Chart]:
    x = "latency_ms" if any(row.get("latency_ms") for row in front) else "macs"
    y = "score" if any(row.get("score") is not None for row in front) else "params"
    series = [
        Series("", sorted(_extract_columns(front, x, y))),
        Series("this model", _extract_columns([row for row in front if row.get("chosen")], x, y), color=1),
    ]
    return build_chart(
        metric.capitalize() if y == "score" else "Parameters",
        "MACs" if x == "macs" else "Latency, ms",
        series,
        format_quantity if x == "macs" else format_number,
        format_quantity if y == "params" else format_percent if metric == "accuracy" else format_number,
    )


def _build_curve_charts(history: Sequence[Data], budget: Data) -> list[Chart]:
    """The budgeted costs against R. Earlier curves have lower opacity."""
    names = [name for name in history[-1]["costs"] if f"max_{name}" in budget] or list(history[-1]["costs"])
    shown = history[:: -(len(history) // _MAX_CURVES + 1)][::-1]
    # Only the range near R* is relevant, and R* is often tiny.
    max_ratio = 3 * max(entry["r_star"] for entry in history[len(history) // 2 :])
    point_count = max(_MIN_RATIOS, bisect(history[-1]["ratios"], max_ratio))
    charts = []
    for name in names:
        series = [
            Series(
                f"epoch {entry['epoch']:.3g}" if entry in (shown[0], shown[-1]) else "",
                extract_points(entry["ratios"], entry["costs"][name])[:point_count],
                show_markers=False,
                opacity=1.0 if entry is shown[-1] else 0.2 + 0.4 * index / len(shown),
            )
            for index, entry in enumerate(shown)
        ]
        marker = extract_points([history[-1]["r_star"]] * 2, [0.0, 1.0])
        series.append(Series("last R*", marker, color=1, show_markers=False))
        charts += build_chart(f"{_COST_TITLES.get(name, name)} kept", "R", series, y_format=format_percent)
    r_star = Series("", _extract_columns(history, "epoch", "r_star"))
    return charts + build_chart("R*, where the curve meets the budget", "Epoch", [r_star])


def build_search_charts(search: Data, budget: Data) -> list[Chart]:
    history = search.get("history") or []
    if any("r_star" in entry for entry in history):
        return _build_curve_charts(history, budget)
    best = _extract_columns(history, "generation", "best")
    if search.get("name") == "blocks":
        latency = Series("", _extract_columns(history, "generation", "latency_ms"))
        loss_charts = build_chart("Estimated loss of the best candidate", "Generation", [Series("", best)])
        return loss_charts + build_chart("Its latency, ms", "Generation", [latency])
    series = [Series("best", best), Series("mean", _extract_columns(history, "generation", "mean"), color=1)]
    return build_chart("Fitness, higher is better", "Generation", series)


def build_selection_charts(selection: Data) -> list[Chart]:
    charts = []
    for name, metric in selection["metrics"].items():
        series = Series("", extract_points(metric["scores"], selection["reference_scores"]), show_line=False)
        charts += build_chart(f"Trained score ({selection['reference']})", f"Proxy score ({name})", [series])
    return charts


def build_training_charts(training: Data) -> list[Chart]:
    history = training.get("history") or []
    phases: dict[str, list[Data]] = {}
    for entry in history:
        phases.setdefault(entry["phase"], []).append(entry)
    charts = []
    for key, title in ("loss", "Training loss"), ("val", "Score on val_data"):
        points = {phase: _extract_columns(entries, "epoch", key) for phase, entries in phases.items()}
        series = [Series(phase, points[phase], color) for color, phase in enumerate(phases)]
        charts += build_chart(title, "Epoch", series)
    return charts
