"""The command line's arguments."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

_SUFFIX_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_budget(text: str) -> float:
    """Parse a fraction as `50%` or `0.5`, or a count as `900M` or `20MB`."""
    cleaned = text.strip().lower()
    number = cleaned.rstrip("%kmgtib ")
    suffix = cleaned.removeprefix(number).strip()
    try:
        if suffix == "%":
            if not 0 < float(number) <= 100:
                raise BadParameter(f"{text} is out of range: the fraction to keep is above 0% and up to 100%.")
            return float(number) / 100
        if suffix:
            return float(number) * _SUFFIX_MULTIPLIERS[suffix.removesuffix("b")]
        return int(number) if number.isdecimal() else float(number)
    except ValueError, KeyError:
        raise BadParameter(f"{text!r} is not a fraction such as 50% or 0.5, or a count such as 900M.") from None


def _make_budget_option(unit: str) -> Any:
    return Option(parser=parse_budget, metavar="BUDGET", help=f"{unit} to keep: a fraction (50%) or a count (900M).")


_DATA_HELP = (
    "A directory of images; a Parquet, CSV, TSV, JSON Lines, text or NumPy file; a Hugging Face data set, as "
    "NAME:SPLIT; or file.py:function."
)
Data = Annotated[str, Option(metavar="DATA", help=_DATA_HELP)]
OptionalData = Annotated[
    str | None, Option(metavar="DATA", help=f"{_DATA_HELP} Without it, a language model generates its own.")
]
Out = Annotated[Path, Option(help="A new or empty directory for the pruned model, or an .onnx or .gguf file.")]
Phase = Annotated[str, Option(help="The phase of a language model's speed budget: prefill or decode.")]
Align = Annotated[int | None, Option(min=1, help="Round widths to this multiple. By default 16 or 8, if feasible.")]
Keep = Annotated[list[str] | None, Option(help="A module name or glob whose parameters keep their shape. Repeatable.")]
Device = Annotated[str | None, Option(help="Where to run, such as cpu or cuda.")]
Progress = Annotated[bool, Option(help="Show progress bars.")]
KvCache = Annotated[bool, Option("--kv-cache", help="Give the .onnx file a key-value cache, for generation.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]


@dataclass(frozen=True)
class BudgetOptions:
    max_macs: Annotated[float | None, _make_budget_option("MACs")] = None
    max_params: Annotated[float | None, _make_budget_option("Parameters")] = None
    max_bytes: Annotated[float | None, _make_budget_option("Bytes")] = None
    min_speedup: Annotated[float | None, Option(help="The minimum measured speed-up over the dense model.")] = None
    max_latency_ms: Annotated[float | None, Option(help="The maximum measured latency per batch, in ms.")] = None
    max_drop: Annotated[
        float | None, Option(help="The maximum drop in --metric on --val-data. 0.01 is one point of accuracy.")
    ] = None


@dataclass(frozen=True)
class SweepBudgetOptions:
    max_macs: Annotated[list[float] | None, _make_budget_option("MACs")] = None
    max_params: Annotated[list[float] | None, _make_budget_option("Parameters")] = None
    max_bytes: Annotated[list[float] | None, _make_budget_option("Bytes")] = None
    min_speedup: Annotated[list[float] | None, Option(help="Speed-ups.")] = None
    max_latency_ms: Annotated[list[float] | None, Option(help="Latencies.")] = None


@dataclass(frozen=True)
class CalibrationOptions:
    """The options shared by `profile` and the commands that use its latency table."""

    structure: Annotated[
        str,
        Option(help="What to remove: channels, depth, experts, vocabulary, blocks or mixed. Several, with commas."),
    ] = "channels"
    runtime: Annotated[str, Option(help="torch, onnxruntime, llama.cpp, or a file from `profile`.")] = "torch"
    quantize: Annotated[str | None, Option(help="int8 for onnxruntime; q8_0, q4_0 or q4_k_m for llama.cpp.")] = None
    samples: Annotated[int, Option(min=1, help="The number of calibration samples.")] = 1024
    seed: Annotated[int, Option(min=0, help="The random seed.")] = 0
    device: Device = None
    progress: Progress = True


def _make_pair_option(method: str, example: str) -> Any:
    return Option(metavar="NAME=VALUE", help=f"A setting of {method}, such as {example}. Repeatable.")


@dataclass(frozen=True)
class MethodOptions:
    test_data: Annotated[str | None, Option(metavar="DATA", help="Scored for the report only.")] = None
    val_data: Annotated[str | None, Option(metavar="DATA", help="Scored for the report and model selection.")] = None
    metric: Annotated[str | None, Option(help="accuracy, perplexity or 'relative error'. By default, inferred.")] = None
    search: Annotated[
        str | None, Option(help="How to choose widths: auto (the default), uniform, threshold, genetic or curve.")
    ] = None
    importance: Annotated[
        str | None,
        Option(
            help="Rank by a Minkowski distance of this metric: magnitude, gradient, taylor, fisher or "
            "activation. Or a safetensors file of masks."
        ),
    ] = None
    p: Annotated[
        float | None, Option("--p", help="The order of that distance: 0, inf or any positive number. By default 2.")
    ] = None
    threshold: Annotated[float | None, Option(help="Remove channels up to this distance. Needs no budget.")] = None
    genetic: Annotated[list[str] | None, _make_pair_option("genetic search", "generations=20 or fitness=select")] = None
    curve: Annotated[list[str] | None, _make_pair_option("curve search", "max_epochs=20")] = None
    blocks: Annotated[list[str] | None, _make_pair_option("block pruning", "max_area=8 or sizes=4x1,8x1")] = None
    recover: Annotated[str, Option(help="repair, bn or none.")] = "repair"
    epochs: Annotated[int | None, Option(min=0, help="Training epochs over all of --data.")] = None
    training: Annotated[list[str] | None, _make_pair_option("training", "augment=false or sparsity=true")] = None
    align: Align = None
    stock_config: Annotated[
        bool, Option("--stock-config", help="Use only widths that unmodified transformers can load.")
    ] = False
    keep: Keep = None
    workdir: Annotated[Path | None, Option(help="Working directory, from which searches and training resume.")] = None
