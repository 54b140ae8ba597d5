"""Meeting the budgets that only the target can confirm: speed, and the size of a file.

Candidates come from the latency table, and are verified by timing the model.
"""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from secateur.config import Budgets
from secateur.context import PruningContext
from secateur.core.batch import Batch
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import BudgetError, ModelError
from secateur.core.streaming import get_streamer
from secateur.cost.budget import SIZE_UNITS
from secateur.export.timing import measure_latency
from secateur.pipeline.artifacts import convert_sizes, finish_candidate, get_file_limit
from secateur.structures.protocol import Candidate, Pruner, Timing
from secateur.targets.protocol import Artifact


@dataclass(frozen=True)
class LatencySearchTuning:
    target_fraction: float = 0.975
    """Of the latency allowed. The rest absorbs timing noise."""
    accepted_range: tuple[float, float] = 0.95, 0.99
    """A trial within these fractions of the limit ends the search: a closer one would be within the noise."""
    trial_count: int = 5
    trial_rounds: int = 5
    """A trial is only sliced and timed, so it is cheap, and its timing only guides the search."""
    check_count: int = 6
    check_rounds: int = 9
    """A check decides whether the budget holds, so it is timed for longer."""
    report_samples: int = 32
    """Where latency is only reported, a larger batch would cost time and change no decision."""


_TUNING = LatencySearchTuning()


@dataclass(frozen=True, eq=False)
class LatencySearch:
    context: PruningContext
    pruner: Pruner

    @property
    def is_local(self) -> bool:
        """False if latencies are predicted from another machine's table."""
        return self.context.workloads["latency"].table.is_local

    @property
    def _is_only_reported(self) -> bool:
        return self.context.config.target.is_eager and "latency" not in self.pruner.dense_costs

    def get_timed_batch(self, candidate: Candidate) -> Batch:
        """In the token ids of `candidate`, which the dense model accepts too."""
        calibration = candidate.get_context(self.context).calibration
        if self._is_only_reported and calibration.is_splittable:
            return calibration.first_batch.select_samples(slice(1 if get_streamer() else _TUNING.report_samples))
        return calibration.first_batch

    def _get_artifact(self, candidate: Candidate) -> Artifact:
        if candidate.artifact is not None:
            return candidate.artifact
        if all(candidate.costs[cost] == self.pruner.dense_costs[cost] for cost in SIZE_UNITS):
            return self.context.builder.unpruned
        return candidate.get_context(self.context).builder.build_draft(
            candidate.model, self.context.calibration.first_batch
        )

    def _get_original_ms(self, name: str) -> float:
        """The table's latency for the model as it was given."""
        return self.pruner.dense_costs[name] * self.context.workloads[name].quantization_speedup

    def time_candidate(self, candidate: Candidate, name: str, rounds: int, artifact: Artifact | None = None) -> Timing:
        """Interleaved with the dense model or, for another machine, predicted. `artifact` may be a draft of it."""
        builder, is_quantized = self.context.builder, self.context.config.target.quantize is not None
        if not self.is_local:
            quantized_ms = self.pruner.dense_costs[name] if is_quantized else None
            return Timing(self._get_original_ms(name), candidate.costs[name], quantized_ms)
        # An artifact that fills two roles is timed once, since any difference would be noise.
        roles = [builder.original, artifact or self._get_artifact(candidate)]
        roles += [builder.unpruned] if is_quantized and candidate.artifact else []
        workload, timed = (
            replace(self.context.workloads["latency"], decoding=name == "decode"),
            list(dict.fromkeys(roles)),
        )
        times = get_distributed_context().run_on_main_rank(lambda: workload.time_artifacts(timed, rounds))
        latencies = np.median(times[:, 0]) * np.median(times / times[:, :1], 0)
        return Timing(*(float(latencies[timed.index(role)]) for role in roles))

    def _measure_ratios(
        self, candidate: Candidate, budgets: Budgets, rounds: int
    ) -> tuple[dict[str, float], dict[str, Timing]]:
        """Each latency, and the file's size, as a multiple of its limit, and the timings."""
        speeds, file_limit = budgets.speeds, get_file_limit(self.context, budgets.sizes)
        artifact = self._get_artifact(candidate) if file_limit or (speeds and self.is_local) else None
        timings = {name: self.time_candidate(candidate, name, rounds, artifact) for name in speeds}
        ratios = {name: t.after_ms / speeds[name].compute_limit_ms(t.before_ms) for name, t in timings.items()}
        if file_limit and artifact and artifact.file:
            ratios["bytes"] = artifact.file.byte_count / file_limit
        return ratios, timings

    def _propose_corrected(
        self, candidate: Candidate, budgets: Budgets, ratios: Mapping[str, float], target_fraction: float
    ) -> Candidate:
        limits = {
            name: min(1.0, candidate.costs[name] / self.pruner.dense_costs[name] * target_fraction / ratio)
            for name, ratio in ratios.items()
        }
        return self.pruner.propose_candidate({**budgets.sizes, **limits}, candidate)

    def convert_budgets(self, budgets: Budgets) -> dict[str, float]:
        """The limits on sizes, and those on speed as fractions of the table's dense latencies."""
        limits = convert_sizes(self.context, budgets.sizes)
        for name, speed in budgets.speeds.items():
            fraction = speed.compute_limit_ms(self._get_original_ms(name)) / self.pruner.dense_costs[name]
            limits[name] = fraction * _TUNING.target_fraction if fraction < 1 else 1.0
        return limits

    def propose_candidate(self, budgets: Budgets) -> Candidate:
        """The least pruned of a few trials that was within the budgets, or else the last."""
        candidate = self.pruner.propose_candidate(self.convert_budgets(budgets))
        if not (budgets.speeds and self.is_local) and not get_file_limit(self.context, budgets.sizes):
            return candidate
        (low, high), best, best_cost = _TUNING.accepted_range, None, -np.inf
        for _ in range(_TUNING.trial_count):
            ratios = self._measure_ratios(candidate, budgets, _TUNING.trial_rounds)[0]
            # A size has no noise, so it may reach its limit.
            worst = max(ratio * high if name == "bytes" else ratio for name, ratio in ratios.items())
            cost = sum(candidate.costs[name] / self.pruner.dense_costs[name] for name in ratios)
            if worst <= high and cost > best_cost:
                best, best_cost = candidate, cost
            if low <= worst <= high or (worst > 1 and candidate.is_minimal):
                break
            previous = candidate
            candidate = self._propose_corrected(candidate, budgets, ratios, _TUNING.target_fraction)
            if candidate.costs == previous.costs:
                break
        return best or candidate

    def meet_budgets(self, budgets: Budgets, candidate: Candidate | None = None) -> Candidate:
        """Recover `candidate`, by default a new proposal, and prune further for as long as it is over budget."""
        candidate = candidate or self.propose_candidate(budgets)
        for attempt in range(_TUNING.check_count):
            recovered = finish_candidate(self.context, self.pruner.recover_candidate(candidate))
            ratios, timings = self._measure_ratios(recovered, budgets, _TUNING.check_rounds)
            if max(ratios.values(), default=0) <= 1:
                return replace(recovered, timings=timings)
            if candidate.is_minimal:
                break
            candidate = self._propose_corrected(candidate, budgets, ratios, _TUNING.target_fraction ** (1 + attempt**2))
        name = max(ratios, key=ratios.__getitem__)
        subject = "the smallest model" if recovered.is_minimal else "the last model tried"
        if name == "bytes":
            raise BudgetError(f"max_bytes is out of reach: the file of {subject} is {ratios[name] - 1:.1%} too large.")
        before, after = timings[name].before_ms, timings[name].after_ms
        raise BudgetError(
            f"{budgets.speeds[name]} is out of reach{' for decoding' if name == 'decode' else ''}: {subject} "
            f"{'takes' if self.is_local else 'is predicted to take'} {after:.3g} ms "
            f"against {before:.3g} ms, a speed-up of {before / after:.2f}."
        )

    def confirm_budgets(self, candidate: Candidate, budgets: Budgets) -> Candidate | None:
        ratios, timings = self._measure_ratios(candidate, budgets, _TUNING.check_rounds)
        return replace(candidate, timings=timings) if max(ratios.values(), default=0) <= 1 else None

    def _time_briefly(self, candidate: Candidate, models: list[nn.Module], decoding: bool = False) -> list[float]:
        def measure_models() -> list[float]:
            with suppress(ModelError) if decoding else nullcontext():  # most models do not decode
                return measure_latency(models, self.get_timed_batch(candidate), decoding=decoding)
            return []

        return get_distributed_context().run_on_main_rank(measure_models)

    def estimate_latency(self, candidate: Candidate) -> float:
        if self._is_only_reported:
            return self._time_briefly(candidate, [candidate.model])[0]
        return self.time_candidate(candidate, "latency", 2).after_ms

    def complete_timings(self, candidate: Candidate) -> dict[str, Timing]:
        """The candidate's timings, with those that no budget required."""
        models, timings = [self.context.dense_model, candidate.model], dict(candidate.timings)
        if "latency" not in timings and self._is_only_reported:
            timings["latency"] = Timing(*self._time_briefly(candidate, models))
        elif "latency" not in timings:
            timings["latency"] = self.time_candidate(candidate, "latency", _TUNING.trial_rounds)
        target = self.context.config.target
        if "decode" not in timings and self.is_local and target.can_decode:
            if not target.is_eager:
                timings["decode"] = self.time_candidate(candidate, "decode", _TUNING.trial_rounds)
            elif latencies := self._time_briefly(candidate, models, decoding=True):
                timings["decode"] = Timing(*latencies)
        return timings
