"""Sparsity training in the user's own trainer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import nn

from secateur.config import parse_config
from secateur.core.errors import ModelError, SecateurError
from secateur.core.model_validation import unwrap_model
from secateur.core.models import get_device, get_state
from secateur.pipeline.artifacts import finish_candidate
from secateur.pipeline.isolation import isolate_global_state
from secateur.pipeline.latency_search import LatencySearch
from secateur.pipeline.stages import build_context, build_result, check_context
from secateur.pipeline.training import create_penalty, remove_zeroed_channels
from secateur.recovery.penalties import EqualWeightPenalty, VariableWeightPenalty
from secateur.result import Result
from secateur.search.blocks import Blocks
from secateur.search.curve import Curve
from secateur.search.monitor import CurveMonitor
from secateur.search.problem import Problem, Search, Solution
from secateur.structures.channels import ChannelPruner
from secateur.structures.protocol import extend_section


@dataclass(frozen=True)
class _RecordedSearch(Search):
    """A search whose solution is what a monitor has recorded."""

    monitor: CurveMonitor
    name: ClassVar[str] = Curve.name
    is_slow: ClassVar[bool] = True

    def solve_widths(self, problems: Sequence[Problem]) -> Solution:
        self.monitor.problems = problems
        return self.monitor.get_solution()


class SparsityTraining:
    """The penalties and the curve monitor for one model and budget.

    Add `penalty()` to the loss, and call `penalty.step()` after each step of the optimiser.

    Args:
        model, data, test_data: As for `prune`.
        **keywords: Those of `prune`, except `epochs`, `training`, `val_data`, `workdir` and `max_drop`.
    """

    def __init__(
        self, model: nn.Module, data: Iterable[Any], *, test_data: Iterable[Any] | None = None, **keywords: Any
    ) -> None:
        if unsupported := keywords.keys() & {"epochs", "training", "val_data", "workdir", "max_drop"}:
            raise SecateurError(f"`{min(unsupported)}` is for your own trainer to handle, not SparsityTraining.")
        config = parse_config(**keywords)
        config.require_budget()
        if config.get_structure(Blocks):
            raise SecateurError("Sparsity training zeroes channels, so it needs structure='channels'.")
        curve = config.search if isinstance(config.search, Curve) else Curve()
        with isolate_global_state(config.seed, config.progress):
            self._context = context = build_context(model, data, config, test_data=test_data)
            check_context(context)
            self._pruner = ChannelPruner.from_context(context)
            limits = LatencySearch(context, self._pruner).convert_budgets(config.budgets)
            self.monitor = curve.create_monitor(self._pruner.create_problems(limits))

    def _check_copy(self, model: nn.Module) -> nn.Module:
        inner = unwrap_model(model)
        shapes = [{name: t.shape for name, t in get_state(m).items()} for m in (self._context.dense_model, inner)]
        if shapes[0] != shapes[1]:
            raise ModelError("A penalty needs a copy of the dense model that SparsityTraining was given.")
        return inner

    def equal_weight(self, model: nn.Module, steps: int) -> EqualWeightPenalty:
        """The penalty under which `monitor.record(model)` measures curves.

        Args:
            model, steps: A temporary copy of the dense model, and the number of optimiser steps planned for it.
        """
        return EqualWeightPenalty(self._context.graph, self._check_copy(model), steps, self.monitor.compute_r_star)

    def variable_weight(self, model: nn.Module, steps: int) -> VariableWeightPenalty:
        """The penalty that prunes gradually to the monitor's widths or, if it has no curve, to those of `search`.

        Args:
            model, steps: A copy of the dense model, and the number of optimiser steps planned for it.
        """
        config, pruner = self._context.config, self._pruner
        if self.monitor.history or isinstance(config.search, Curve):
            pruner = replace(pruner, search=_RecordedSearch(self.monitor))
        with isolate_global_state(config.seed, config.progress):
            self._candidate = LatencySearch(self._context, pruner).meet_budgets(config.budgets)
            return create_penalty(self._context, self._check_copy(model), self._candidate.widths, steps)

    def cut(self, penalty: VariableWeightPenalty) -> Result[Any]:
        """Return a copy of the trained model without its zeroed channels.

        Args:
            penalty: The result of `variable_weight`, after training.
        """
        if not isinstance(penalty, VariableWeightPenalty):
            raise SecateurError("cut() takes the penalty that variable_weight() gave.")
        if not penalty.ready:
            raise SecateurError(
                f"The channels are not zero yet: the penalty is at step {penalty.step_count} of {penalty.steps}."
            )
        context = self._context
        with isolate_global_state(context.config.seed, context.config.progress):
            model, divergence = remove_zeroed_channels(context, penalty)
            sections = extend_section(self._candidate, "training", cut_divergence=divergence)
            model = model.to(get_device(context.dense_model))
            candidate = replace(self._candidate, model=model, sections=sections, artifact=None)
            candidate = finish_candidate(context, candidate, self._candidate.artifact)
            return build_result(context, self._pruner, candidate, context.config.budgets)
