"""Pruning ratios from the sparsity curve of one run of equal-weight training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

from torch import nn

from secateur.core.errors import SecateurError, check_count
from secateur.core.models import copy_model
from secateur.core.schema import register_schema
from secateur.recovery.adam import DEFAULT_RATE, ScaledAdam
from secateur.recovery.penalties import EqualWeightPenalty
from secateur.search.monitor import CurveMonitor
from secateur.search.problem import Problem, Search, Solution


@dataclass(frozen=True)
class CurveTuning:
    total_update: float = 6.0
    """Learning rate times steps, up to `max_learning_rate`. It must be several times a weight, to reach zero."""
    max_learning_rate: float = 0.1
    decay_intervals: int = 10
    """However large `max_epochs` is, R* has to fall by more than `tolerance` between two curves."""


_TUNING = CurveTuning()


@register_schema("Curve", "max_epochs interval window tolerance")
@dataclass(frozen=True, kw_only=True)
class Curve(Search):
    """Train a copy under an equal-weight penalty, and record its cost against R every `interval` epochs.

    The original model is then trained to the resulting widths, and pruned.

    Args:
        max_epochs: The maximum length of equal-weight training.
        interval: Epochs between two curves. It may be a fraction.
        window, tolerance: Training ends once the last `window` values of R* each differ from the next by less
            than `tolerance`.
    """

    max_epochs: int = 10
    interval: float = 1.0
    window: int = 3
    tolerance: float = 0.01
    name: ClassVar[str] = "curve"
    is_slow: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("max_epochs", self.max_epochs)
        check_count("window", self.window, minimum=2)
        for setting, maximum in ("interval", self.max_epochs), ("tolerance", 1):
            if not isinstance(value := getattr(self, setting), Real) or not 0 < float(value) <= maximum:
                raise SecateurError(f"{setting}={value!r} must be above 0, and at most {maximum}.")

    def create_monitor(self, problems: Sequence[Problem]) -> CurveMonitor:
        return CurveMonitor(problems, self.window, self.tolerance)

    def solve_widths(self, problems: Sequence[Problem]) -> Solution:
        monitor = self.create_monitor(problems)
        trainer, probe = problems[0].trainer, copy_model(problems[0].graph.model)
        epoch_steps, limits = len(trainer.data), problems[0].budget.allowed
        steps = self.max_epochs * epoch_steps
        record_steps = math.ceil(self.interval * epoch_steps)
        decay_steps = min(steps, _TUNING.decay_intervals * record_steps)
        if not trainer.settings.optimizer:
            default_rate = min(_TUNING.max_learning_rate, max(DEFAULT_RATE, _TUNING.total_update / decay_steps))
            rate = trainer.settings.learning_rate or default_rate
            # Orthogonalised updates have equal size in every channel, and so hide which ones the penalty shrinks.
            adam = replace(trainer.settings, learning_rate=None, optimizer=lambda _: ScaledAdam(probe, rate, False))
            trainer = replace(trainer, settings=adam)
        penalty = _MonitoredPenalty(monitor, probe, decay_steps, steps, record_steps, epoch_steps)
        state = trainer.train_model(probe, steps, "equal-weight", penalty=penalty, plan=[self, limits])
        solution = monitor.get_solution()
        return replace(solution, details=solution.details | {"epochs": state.step / epoch_steps})


class _MonitoredPenalty(EqualWeightPenalty):
    """A penalty that also updates `monitor`, signals early stopping and includes the curves in `state_dict`."""

    def __init__(
        self, monitor: CurveMonitor, model: nn.Module, steps: int, last_step: int, record_steps: int, epoch_steps: int
    ) -> None:
        super().__init__(monitor.problems[0].graph, model, steps, monitor.compute_r_star)
        self.monitor, self.last_step = monitor, last_step
        self.record_steps, self.epoch_steps = record_steps, epoch_steps

    def step(self) -> None:
        super().step()
        if self.step_count % self.record_steps == 0 or self.step_count == self.last_step:
            self.finished = self.monitor.record(self.model, self.step_count / self.epoch_steps)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"history": self.monitor.history, "energies": self.monitor.energies}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.monitor.history, self.monitor.energies = state["history"], state["energies"]
        self.finished = self.monitor.has_converged
