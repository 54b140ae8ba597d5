"""The model of fewest MACs that is certified to lose no more than `max_drop`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from secateur.context import PruningContext
from secateur.core.errors import BudgetError, DataError
from secateur.core.models import copy_model
from secateur.cost.budget import SIZE_UNITS
from secateur.evaluation.confidence import compute_drop_bound, estimate_required_samples
from secateur.evaluation.scoring import compute_drop
from secateur.pipeline.artifacts import convert_sizes, finish_candidate, get_artifact
from secateur.pipeline.latency_search import LatencySearch
from secateur.pipeline.training import train_candidate
from secateur.search.width_grids import Channels
from secateur.structures.protocol import Candidate, Pruner, create_dense_candidate, extend_section
from secateur.tasks.metrics import Accuracy


@dataclass(frozen=True)
class AccuracySearchTuning:
    quick_trials: int = 4
    full_trials: int = 2
    """Together they cost about twice one call of `prune`."""
    resolution: float = 0.01
    """Of the dense MACs. A narrower bracket is finer than the steps between widths."""
    step_range: tuple[float, float] = 0.25, 0.75
    """The drop is noisy, so an interpolation stays away from both ends of the bracket."""
    retry_factor: float = 2.0
    """A quick trial that fails by less than this factor may pass with a full recovery."""
    wide_bracket: float = 0.1
    min_full_step: float = 0.93
    """In a wide bracket, a full trial keeps at least this fraction of the best MACs, since few are left."""


_TUNING = AccuracySearchTuning()


@dataclass(frozen=True)
class Trial:
    fraction: float
    bound: float
    """The upper confidence bound on the drop."""
    drop: float = 0.0
    required_samples: int | None = None
    """How many validation samples would certify a drop that is within the limit."""


class DropSearch:
    """Brackets the fraction of MACs at which the drop's bound reaches the limit, with quick recoveries first.

    The drop is noisy and need not be monotonic, so only a model that was scored is returned.
    """

    def __init__(self, context: PruningContext, pruner: Pruner, max_drop: float) -> None:
        self.context, self.pruner, self.max_drop = context, pruner, max_drop
        self.trials: list[Trial] = []
        config = context.config
        self.cost_name = "macs" if config.structures or "depth" in config.reductions else "params"
        """Removing experts or embeddings leaves the MACs as they are."""

    def get_fraction(self, candidate: Candidate) -> float:
        return candidate.costs[self.cost_name] / (self.pruner.dense_costs[self.cost_name] or 1)

    def score_candidate(self, candidate: Candidate) -> Trial:
        dense, pruned = self.context.evaluators["val"].score_artifacts(
            self.context.builder.original, get_artifact(candidate)
        )
        bound = compute_drop_bound(dense, pruned)
        required = estimate_required_samples(dense, pruned, self.max_drop) if bound > self.max_drop else None
        self.trials.append(Trial(self.get_fraction(candidate), bound, compute_drop(dense, pruned), required))
        return self.trials[-1]

    def is_certified(self, trial: Trial) -> bool:
        return trial.bound <= self.max_drop + 1e-12

    def _interpolate_fraction(self, failed: Trial, passed: Trial) -> float:
        """Where the limit should be crossed. The drop grows about as the square of what is removed."""
        low, high, limit = (math.sqrt(max(drop, 0)) for drop in (passed.bound, failed.bound, self.max_drop))
        step = (limit - low) / (high - low) if low < high < math.inf else 0.5
        step = min(max(step, _TUNING.step_range[0]), _TUNING.step_range[1])
        return passed.fraction + step * (failed.fraction - passed.fraction)

    def find_smallest(
        self, limits: Mapping[str, float], best: Candidate, passed: Trial, warm_start: Candidate | None, *failed: Trial
    ) -> Candidate:
        """A certified model that is no larger than `best`, whose trial is `passed`."""
        failures = [Trial(0.0, math.inf), *failed]
        for index in range(_TUNING.quick_trials + _TUNING.full_trials):
            quick, nearest = index < _TUNING.quick_trials, failures[-1]
            fraction = self._interpolate_fraction(nearest, passed)
            if index == _TUNING.quick_trials:
                if nearest.bound < _TUNING.retry_factor * self.max_drop:
                    fraction = failures.pop().fraction
            elif passed.fraction - nearest.fraction < _TUNING.resolution:
                continue
            elif not quick and nearest.fraction <= passed.fraction - _TUNING.wide_bracket:
                fraction = max(fraction, _TUNING.min_full_step * passed.fraction)
            try:
                warm_start = self.pruner.propose_candidate({**limits, self.cost_name: fraction + 1e-9}, warm_start)
            except BudgetError:
                failures.append(Trial(fraction, math.inf))
                continue
            candidate = finish_candidate(self.context, self.pruner.recover_candidate(warm_start, quick))
            if not self.is_certified(trial := self.score_candidate(candidate)):
                failures.append(trial)
            elif trial.fraction <= passed.fraction:
                best, passed = candidate, trial
            failures = [item for item in failures if item.fraction < passed.fraction] or [Trial(0.0, math.inf)]
        return best


def _check_quantization_drop(context: PruningContext, max_drop: float) -> None:
    dense, quantized = context.evaluators["val"].score_artifacts(context.builder.original, context.builder.unpruned)
    if (bound := compute_drop_bound(dense, quantized)) > max_drop + 1e-12:
        required = estimate_required_samples(dense, quantized, max_drop)
        remedy = f"give about {required:,} samples of `val_data`" if required else "omit `quantize`"
        raise BudgetError(
            f"quantize={context.config.target.quantize!r} alone breaks max_drop={max_drop:g}: with nothing pruned the "
            f"drop is {compute_drop(dense, quantized):.4g} and its confidence bound {bound:.4g}. Allow a larger drop, "
            f"or {remedy}."
        )


def check_drop_budget(context: PruningContext, max_drop: float) -> None:
    """Refuse a `max_drop` that even the dense model, quantised or not, could not be certified to meet."""
    evaluator = context.evaluators["val"]
    metric = evaluator.metric or evaluator.first_batch.task.create_metric(evaluator.first_batch)
    if metric.needs_dense_outputs and evaluator.metric is None:
        raise DataError("max_drop needs class labels in `val_data`, or else a `metric`, such as 'relative error'.")
    if type(metric) is Accuracy and max_drop >= 1:
        raise BudgetError(f"max_drop={max_drop!r} would allow any model. For accuracy, 0.01 is one point.")
    (dense,) = evaluator.score_artifacts(context.builder.original)
    if (bound := compute_drop_bound(dense, dense)) <= max_drop + 1e-12:
        return _check_quantization_drop(context, max_drop)
    if len(dense.statistics) < 2:
        raise DataError("max_drop needs at least 2 samples in `val_data`, or 2 batches for your own metric.")
    if (required := estimate_required_samples(dense, dense, max_drop)) is None:
        raise BudgetError(f"No amount of `val_data` can certify max_drop={max_drop:g}. Allow a larger drop.")
    raise DataError(
        f"`val_data` has {dense.sample_count:,} samples, too few to certify max_drop={max_drop:g} on fresh data. "
        f"That takes at least {required:,}, and several times as many allow a much smaller model. With "
        f"{dense.sample_count:,}, max_drop must exceed {bound:.3g}."
    )


def _train_within_drop(context: PruningContext, search: DropSearch, certified: Candidate) -> Candidate:
    """Training keeps the epoch with the best score, which need not have the lowest bound."""
    if not context.config.epochs:
        return certified
    trained = train_candidate(context, replace(certified, model=copy_model(certified.model)))
    if search.is_certified(search.score_candidate(trained)):
        return trained
    return replace(certified, sections=extend_section(trained, "training", kept_epoch=0))


def search_within_drop(context: PruningContext, pruner: Pruner, max_drop: float) -> Candidate:
    """The smallest model found that meets the other budgets too, trained if `epochs` asks for that."""
    config, budgets, latency_search = context.config, context.config.budgets, LatencySearch(context, pruner)
    search = DropSearch(context, pruner, max_drop)
    dense = replace(
        create_dense_candidate(context, pruner.dense_costs),
        model=copy_model(context.dense_model),
        artifact=context.builder.unpruned,
        graph=context.graph if config.get_structure(Channels) else None,
        sections={"search": {"name": config.search.name, "history": []}},
    )
    if not budgets.sizes and not budgets.speeds:
        best = _train_within_drop(context, search, search.find_smallest({}, dense, Trial(1.0, 0.0), None))
    elif search.is_certified(trial := search.score_candidate(largest := latency_search.meet_budgets(budgets))):
        latencies = {name: largest.costs[name] / pruner.dense_costs[name] for name in budgets.speeds}
        best = search.find_smallest({**convert_sizes(context, budgets.sizes), **latencies}, largest, trial, largest)
        best = (best is not largest and latency_search.confirm_budgets(best, budgets)) or largest
        best = _train_within_drop(context, search, best)
    else:
        best = train_candidate(context, largest)
        if not config.epochs or not search.is_certified(trial := search.score_candidate(best)):
            nearest = search.find_smallest({}, dense, Trial(1.0, 0.0), largest, trial)
            raise _describe_conflict(latency_search, trial, nearest)
    trials = [{search.cost_name: item.fraction, "drop": item.drop, "bound": item.bound} for item in search.trials]
    smaller = (item for item in search.trials if item.fraction < search.get_fraction(best))
    required = min(filter(None, (item.required_samples for item in smaller)), default=None)
    return replace(best, sections=extend_section(best, "search", trials=trials, required_samples=required))


def _describe_conflict(search: LatencySearch, trial: Trial, nearest: Candidate) -> BudgetError:
    budgets, dense_costs = search.context.config.budgets, search.pruner.dense_costs
    others = " and ".join(f"{name}={value}" for name, value in budgets.keywords.items() if name != "max_drop")
    kept = [
        f"{nearest.costs[name] / (dense_costs[name] or 1):.1%} of the {SIZE_UNITS[name]}" for name in ("macs", "params")
    ]
    if budgets.speeds:
        timing = search.time_candidate(nearest, next(iter(budgets.speeds)), 3)
        kept.append(f"at a speed-up of {timing.before_ms / timing.after_ms:.2f} ({timing.after_ms:.3g} ms)")
    message = (
        f"The budgets conflict: at {others} the drop is {trial.drop:.4g} and its confidence bound {trial.bound:.4g}, "
        f"over max_drop={budgets.max_drop:g}. The nearest model within that drop keeps {', '.join(kept)}."
    )
    if trial.required_samples:
        message += f" About {trial.required_samples:,} samples of `val_data` would certify the measured drop."
    return BudgetError(message)
