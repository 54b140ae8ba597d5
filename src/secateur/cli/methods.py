"""Converting the command line's method flags to the keywords of `prune`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from secateur.cli.options import CalibrationOptions, MethodOptions
from secateur.config import PruneConfig
from secateur.core.errors import SecateurError, describe_error
from secateur.importance.minkowski import Minkowski
from secateur.importance.weight_metrics import NEED_LABELS
from secateur.recovery.settings import Training
from secateur.search.blocks import Blocks
from secateur.search.curve import Curve
from secateur.search.genetic import Genetic
from secateur.search.threshold import Threshold
from secateur.search.width_grids import Channels


def _parse_value(name: str, text: str) -> Any:
    if name == "sizes":
        return [[_parse_value("", side) for side in size.split("x")] for size in text.lower().split(",")]
    try:
        return json.loads(text.lower())
    except ValueError:
        return text.split(",") if "," in text else text


def _parse_settings(settings_class: Any, assignments: list[str] | None) -> Any:
    """Build `settings_class` from the NAME=VALUE `assignments` of the flag that has its name."""
    settings, names = {}, [field.name for field in dataclasses.fields(settings_class)]
    for assignment in assignments or ():
        name, _, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if name not in names:
            flag = f"--{settings_class.__name__.lower()}"
            raise SecateurError(f"{flag} {assignment} must be NAME=VALUE, with one of {', '.join(names)}.")
        settings[name] = _parse_value(name, text)
    return settings_class(**settings)


def _build_search(flags: MethodOptions) -> Any:
    search_flags = {"threshold": flags.threshold is not None, "genetic": flags.genetic, "curve": flags.curve}
    implied = [name for name, is_set in search_flags.items() if is_set]
    if len({*implied, *filter(None, [flags.search])}) > 1:
        raise SecateurError(f"--{implied[0]} belongs to --search {implied[0]}, and cannot go with another search.")
    if flags.threshold is not None:
        return Threshold(flags.threshold)
    if flags.genetic:
        return _parse_settings(Genetic, flags.genetic)
    return _parse_settings(Curve, flags.curve) if flags.curve else flags.search or "auto"


def _build_importance(metric: str | None, p: float | None) -> Minkowski | None:
    if metric is None and p is None:
        return None
    order = 2 if p is None else p
    if metric is None or Path(metric).suffix.lower() != ".safetensors":
        return Minkowski(metric or "magnitude", order)
    try:
        return Minkowski(load_file(metric), order)
    except (OSError, SafetensorError) as error:
        raise SecateurError(f"Cannot read the masks in '{metric}': {describe_error(error)}") from error


def split_structures(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",")]


def _build_structure(flags: MethodOptions, text: str) -> list[Any]:
    channels, blocks = (
        Channels(align=flags.align, stock_config=flags.stock_config),
        _parse_settings(Blocks, flags.blocks),
    )
    options: dict[str, list[Any]] = {"channels": [channels], "blocks": [blocks], "mixed": [channels, blocks]}
    items = [item for name in split_structures(text) for item in options.get(name, [name])]
    # What the other structures leave of a transformers model always has a stock config.
    sets_widths = flags.align or (flags.stock_config and blocks in items)
    if (flags.blocks and blocks not in items) or (sets_widths and channels not in items):
        flag = "--blocks" if flags.blocks and blocks not in items else "--align or --stock-config"
        raise SecateurError(f"{flag} does nothing with --structure {text}.")
    return items


def build_keywords(calibration: CalibrationOptions, flags: MethodOptions) -> dict[str, Any]:
    passthrough_names = "metric", "recover", "epochs", "keep", "workdir"
    return {
        **vars(calibration),
        **{name: getattr(flags, name) for name in passthrough_names},
        "structure": _build_structure(flags, calibration.structure),
        "search": _build_search(flags),
        "importance": _build_importance(flags.importance, flags.p),
        "training": _parse_settings(Training, flags.training) if flags.training else None,
    }


def reads_labels(config: PruneConfig) -> bool:
    """Whether `config` uses calibration labels. Otherwise they are not read, so invalid ones cause no error."""
    by_fitness = isinstance(config.search, Genetic) and config.search.fitness != "divergence"
    by_training = config.trains and (config.training or Training()).task > 0
    return by_fitness or by_training or (config.importance is not None and config.importance.metric in NEED_LABELS)
