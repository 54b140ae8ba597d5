"""Stores the results of versus.py, and writes them into the docs as tables and a plot."""

import json
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/versus.json"
TOOL_NAMES = {"secateur": "Secateur", "torch-pruning": "Torch-Pruning", "fastnas": "FastNAS"}
TOOL_COLORS = {"secateur": "#1b7f4b", "torch-pruning": "#8c8c8c", "fastnas": "#d9a441"}


def _load_results():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def record_result(row_key, result, order):
    results = _load_results()
    results[row_key] = results.get(row_key, {}) | result
    RESULTS.write_text(json.dumps({key: results[key] for key in order if key in results}, indent=1) + "\n")


def _format_table(header, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])


def _format_score(result):
    return "not run" if result is None else "fails" if "failed" in result else f"{result['score']:.1f}"


def _compute_losses(row):
    """Points of accuracy, or the rise in perplexity."""
    sign = -1 if row["metric"] == "perplexity" else 1
    return {tool: sign * (row["dense"] - row[tool]["score"]) for tool in TOOL_NAMES if "score" in row.get(tool, {})}


def _format_loss_ratio(row):
    losses = _compute_losses(row)
    secateur_loss = losses.pop("secateur", None)
    peer_loss = min(losses.values(), default=0)
    return "" if secateur_loss is None or peer_loss <= 0 else f"{max(secateur_loss, 0) / peer_loss:.2f}"


def _format_title(row):
    return row["model"] + (", perplexity" if row["metric"] == "perplexity" else "")


def format_scores_table(rows):
    header = ["Model", "MACs kept", "Dense", *TOOL_NAMES.values(), "Our loss ÷ best peer's"]
    return _format_table(
        header,
        [
            [
                _format_title(row),
                f"{row['percent']}%",
                f"{row['dense']:.1f}",
                *(_format_score(row.get(tool)) for tool in TOOL_NAMES),
                _format_loss_ratio(row),
            ]
            for row in rows
        ],
    )


def format_details_table(rows):
    def format_cells(result):
        if "failed" in result:
            return [f"`{result['failed'].replace('`', '').replace('|', '/')}`", "", "", "", ""]
        duration = f"{result['seconds']:.0f}", f"{result['seconds'] / result['sweep']:.1f}"
        return [result["setting"], f"{result['macs']:.1%}", f"{result['speedup']:.2f}", *duration]

    return _format_table(
        ["Model", "Tool", "Setting", "MACs kept", "Speed-up", "Seconds", "Forward passes", "Processor"],
        [
            [f"{row['model']}, {row['percent']}%", TOOL_NAMES[tool], *format_cells(row[tool]), row[tool]["processor"]]
            for row in rows
            for tool in TOOL_NAMES
            if tool in row
        ],
    )


def write_plot(rows, path):
    rows = [row for row in rows if row["metric"] == "accuracy"]
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for tool_index, (tool, name) in enumerate(TOOL_NAMES.items()):
        bars = {
            row_index + (tool_index - 1) * 0.28: _compute_losses(row)[tool]
            for row_index, row in enumerate(rows)
            if tool in _compute_losses(row)
        }
        axes.bar_label(
            axes.bar([*bars], [*bars.values()], 0.28, label=name, color=TOOL_COLORS[tool]), fmt="%.0f", fontsize=7
        )
    axes.set_xticks(
        range(len(rows)), [f"{row['model'].removesuffix('-small')}\n{row['percent']}%" for row in rows], fontsize=8
    )
    axes.set(ylabel="Accuracy lost, points", xlabel="Model, and fraction of MACs kept")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(TOOL_NAMES), frameon=False)
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def write_docs():
    rows = list(_load_results().values())
    write_plot(rows, ROOT / "docs/peers.svg")
    text = (page := ROOT / "docs/benchmarks.md").read_text("utf-8")
    for marker, format_table in {"scores": format_scores_table, "details": format_details_table}.items():
        start, end = f"<!-- {marker} -->", "<!-- end -->"
        block = f"{start}\n{format_table(rows)}\n{end}"
        text = re.sub(f"{start}.*?{end}", lambda _, block=block: block, text, flags=re.S)
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    write_docs()
