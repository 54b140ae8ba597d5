"""The keywords of a call as one frozen config, which is validated before the model or data is read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import torch

from secateur.core.batch import Forward, UserMetric
from secateur.core.errors import BudgetError, SecateurError, check_count
from secateur.core.files import PathLike
from secateur.cost.budget import SpeedLimit, check_budgets, check_speeds
from secateur.importance.minkowski import Minkowski
from secateur.recovery.settings import Training
from secateur.search.auto import Auto
from secateur.search.blocks import Blocks
from secateur.search.curve import Curve
from secateur.search.genetic import Genetic
from secateur.search.problem import Search
from secateur.search.threshold import Threshold
from secateur.search.uniform import Uniform
from secateur.search.width_grids import Channels
from secateur.targets.protocol import Target
from secateur.targets.registry import resolve_target
from secateur.tasks.metrics import METRICS

type StructureItem = Literal["channels", "blocks", "mixed", "depth", "experts", "vocabulary"] | Channels | Blocks
type Structure = StructureItem | Sequence[StructureItem]
type SpeedBudget = float | Mapping[str, float] | None

BUDGET_NAMES = "max_macs", "max_params", "max_bytes", "min_speedup", "max_latency_ms", "max_drop"
_SEARCHES = {search.name: search for search in (Auto(), Uniform(), Threshold(), Genetic(), Curve())}
_STRUCTURES: dict[str, tuple[Channels | Blocks, ...]] = {
    "channels": (Channels(),),
    "blocks": (Blocks(),),
    "mixed": (Channels(), Blocks()),
}
_REDUCTION_NAMES = "depth", "experts", "vocabulary"
_CURVE_EPOCHS = 10


@dataclass(frozen=True)
class Budgets:
    sizes: Mapping[str, float]
    speeds: Mapping[str, SpeedLimit]
    """Like `sizes`, by the name of the cost."""
    max_drop: float | None
    keywords: dict[str, Any]
    """The budget keywords as the caller passed them."""


@dataclass(frozen=True, kw_only=True)
class PruneConfig:
    """`prune` documents the fields. Names are replaced by the objects that they select."""

    budgets: Budgets
    target: Target
    structures: tuple[Channels | Blocks, ...]
    reductions: tuple[str, ...]
    """The structures that are removed in levels."""
    search: Search
    importance: Minkowski | None
    epochs: int | None
    training: Training | None
    keep: list[str]
    metric: str | UserMetric | None
    samples: int
    forward: Forward | None
    preprocessor: Any
    recover: str
    seed: int
    device: str | torch.device | None
    workdir: PathLike | None
    distributed: bool
    progress: bool

    def get_structure[Options](self, kind: type[Options]) -> Options | None:
        return next((options for options in self.structures if isinstance(options, kind)), None)

    @property
    def trains(self) -> bool:
        return bool(self.epochs) or isinstance(self.search, Curve)

    @property
    def prunes_gradually(self) -> bool:
        """Whether training is variable-weight, and so precedes the removal of channels."""
        return isinstance(self.search, Curve) or bool(self.training and self.training.sparsity)

    @property
    def prunes_only_channels(self) -> bool:
        """Whether the narrowest widths give the lowest costs."""
        return not self.reductions and not self.get_structure(Blocks)

    @property
    def can_stream(self) -> bool:
        """Whether no stage needs the whole model in memory, as exporting it, timing it or retraining it dense does."""
        is_timed = self.target.is_eager and bool(self.budgets.speeds)
        has_dense_stage = self.get_structure(Blocks) or self.importance or self.search.is_slow or self.prunes_gradually
        return self.target.can_stream and not is_timed and not has_dense_stage

    @property
    def selects_on_validation(self) -> bool:
        return bool(self.epochs or self.search.validation_samples) or self.budgets.max_drop is not None

    def require_budget(self) -> None:
        if isinstance(self.search, Threshold) and self.search.value is not None:
            if self.budgets.speeds or self.budgets.max_drop is not None:
                raise SecateurError("A Threshold with a value cannot meet a speed or a drop. Use search='threshold'.")
        elif not self.budgets.keywords:
            raise BudgetError(f"No budget was given. Set one of {', '.join(BUDGET_NAMES)}, as in max_macs=0.5.")

    def __post_init__(self) -> None:
        check_count("samples", self.samples)
        check_count("seed", self.seed, minimum=0)
        check_choice("recover", self.recover, ["repair", "bn", "none"])
        if self.metric is not None and not callable(self.metric):
            check_choice("metric", self.metric, list(METRICS))
        if not all(isinstance(pattern, str) for pattern in self.keep):
            raise SecateurError("`keep` takes the names of modules, or globs such as 'layer4.*', not modules.")
        if self.importance is not None and not isinstance(self.importance, Minkowski):
            raise SecateurError(f"importance={self.importance!r} must be None or a Minkowski(...).")
        if self.training is not None and not isinstance(self.training, Training):
            raise SecateurError(f"training={self.training!r} must be None or a Training(...).")
        if self.preprocessor is not None and not hasattr(self.preprocessor, "save_pretrained"):
            raise SecateurError(
                f"preprocessor must be a transformers tokenizer or processor, not {type(self.preprocessor).__name__}."
            )
        if self.epochs is not None:
            check_count("epochs", self.epochs, minimum=0)
        elif self.training is not None:
            raise SecateurError("`training` says how to train, and `epochs` how long. Set `epochs` too.")
        self._check_combinations()

    def _check_combinations(self) -> None:
        has_blocks = self.get_structure(Blocks) is not None
        if (has_blocks and not self.target.is_eager) or (
            "decode" in self.budgets.speeds and not self.target.can_decode
        ):
            feature = "block-sparse kernels" if has_blocks else "a key-value cache, so decoding cannot be timed"
            raise SecateurError(f"A model runs in {self.target.name} without {feature}. Use runtime='torch'.")
        if (has_blocks or self.reductions) and self.prunes_gradually:
            raise SecateurError("Sparsity training zeroes channels, so it needs structure='channels'.")
        if not self.get_structure(Channels) and not isinstance(self.search, Auto):
            advice = (
                "Blocks have their own search: set it with Blocks(...)"
                if has_blocks
                else "Add 'channels' to `structure`"
            )
            raise SecateurError(f"`search` chooses widths. {advice}.")
        if self.reductions and isinstance(self.search, Threshold) and self.search.value is not None:
            raise SecateurError(f"A Threshold with a value sets no budget for structure={self.reductions[0]!r}.")


def check_choice(keyword: str, value: Any, names: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in names:
        raise SecateurError(f"{keyword}={value!r} is not one of {', '.join(map(repr, names))}.")


def _resolve_search(search: Any) -> Search:
    if type(search) in map(type, _SEARCHES.values()):
        return search
    check_choice("search", search, list(_SEARCHES))
    return _SEARCHES[search]


def _resolve_structures(structure: Any) -> tuple[tuple[Channels | Blocks, ...], tuple[str, ...]]:
    """The options of the structures that have any, channels first, and the names of the others."""
    options, names = list[Channels | Blocks](), list[str]()
    for item in structure if isinstance(structure, list | tuple) and structure else [structure]:
        if isinstance(item, Channels | Blocks):
            options.append(item)
        else:
            check_choice("structure", item, [*_STRUCTURES, *_REDUCTION_NAMES])
            options += _STRUCTURES.get(item, ())
            names += [item] if item in _REDUCTION_NAMES else []
    if len({*map(type, options), *names}) < len(options) + len(names):
        raise SecateurError(f"structure={structure!r} names one structure twice.")
    if names and any(isinstance(item, Blocks) for item in options):
        raise SecateurError(f"structure={names[0]!r} cannot be combined with blocks. Prune in two runs, blocks last.")
    return tuple(sorted(options, key=lambda item: isinstance(item, Blocks))), tuple(sorted(names))


def parse_config(
    *,
    max_macs: float | None = None,
    max_params: float | None = None,
    max_bytes: float | None = None,
    min_speedup: SpeedBudget = None,
    max_latency_ms: SpeedBudget = None,
    runtime: PathLike = "torch",
    quantize: str | None = None,
    max_drop: float | None = None,
    metric: str | UserMetric | None = None,
    samples: int = 1024,
    forward: Forward | None = None,
    preprocessor: Any = None,
    structure: Structure = "channels",
    search: str | Search = "auto",
    importance: Minkowski | None = None,
    recover: str = "repair",
    epochs: int | None = None,
    training: Training | None = None,
    keep: str | Sequence[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    workdir: PathLike | None = None,
    distributed: bool = True,
    progress: bool = True,
) -> PruneConfig:
    """Convert the keywords of `prune`. This needs neither the model nor the data."""
    search, (structures, reductions) = _resolve_search(search), _resolve_structures(structure)
    sizes = check_budgets(macs=max_macs, params=max_params, bytes=max_bytes)
    speeds = check_speeds(min_speedup=min_speedup, max_latency_ms=max_latency_ms)
    is_number = isinstance(max_drop, Real) and not isinstance(max_drop, bool)
    if max_drop is not None and not (is_number and 0 <= max_drop < math.inf):
        raise BudgetError(f"max_drop={max_drop!r} must be a number, 0 or more. For accuracy, 0.01 is one point.")
    values = max_macs, max_params, max_bytes, min_speedup, max_latency_ms, max_drop
    keywords = {
        name: dict(value) if isinstance(value, Mapping) else float(value)
        for name, value in zip(BUDGET_NAMES, values, strict=True)
        if value is not None and value != {}
    }
    return PruneConfig(
        budgets=Budgets(sizes, speeds, max_drop, keywords),
        target=resolve_target(runtime).configure(quantize, device),
        structures=structures,
        reductions=reductions,
        search=search,
        importance=Minkowski() if importance is None and isinstance(search, Threshold) else importance,
        epochs=_CURVE_EPOCHS if epochs is None and isinstance(search, Curve) else epochs,
        training=training,
        keep=[keep] if isinstance(keep, str) else list(keep or ()),
        metric=metric,
        samples=samples,
        forward=forward,
        preprocessor=preprocessor,
        recover=recover,
        seed=seed,
        device=device,
        workdir=workdir,
        distributed=distributed,
        progress=progress,
    )
