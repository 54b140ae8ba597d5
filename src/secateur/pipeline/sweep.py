"""One calibration, many budgets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np
from torch import nn

from secateur.config import BUDGET_NAMES, Budgets, PruneConfig, parse_config
from secateur.context import PruningContext
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import BudgetError
from secateur.pipeline.artifacts import convert_sizes
from secateur.pipeline.isolation import isolate_global_state
from secateur.pipeline.latency_search import LatencySearch
from secateur.pipeline.stages import Data, build_context, build_result, check_context
from secateur.pipeline.training import train_candidate
from secateur.report.terminal import build_front_table, render_text
from secateur.result import Result
from secateur.structures.protocol import Candidate
from secateur.structures.registry import create_pruner


def parse_sweep_configs(keywords: dict[str, Any]) -> list[PruneConfig]:
    """One for each budget in the lists, which are zipped."""
    lists = {name: list(value) for name in BUDGET_NAMES if np.ndim(value := keywords.get(name, 0)) == 1}
    if keywords.get("max_drop") is not None:
        raise BudgetError("A sweep shows the drop at each budget, so it takes no max_drop.")
    if len(set(map(len, lists.values()))) != 1 or not all(lists.values()):
        raise BudgetError(
            "A sweep needs a list of budgets, as in max_macs=[0.7, 0.5]. Several lists must be equally long."
        )
    return [parse_config(**keywords | dict(zip(lists, row, strict=True))) for row in zip(*lists.values(), strict=True)]


def run_sweep(
    model: nn.Module,
    data: Data,
    configs: Sequence[PruneConfig],
    val_data: Data | None = None,
    test_data: Data | None = None,
) -> Sweep:
    for config in configs:
        config.require_budget()
    points = [config.budgets for config in configs]
    # the shared context must price every cost that any point limits
    sizes = {name: limit for point in reversed(points) for name, limit in point.sizes.items()}
    speeds = {name: limit for point in reversed(points) for name, limit in point.speeds.items()}
    config = replace(configs[0], budgets=replace(points[0], sizes=sizes, speeds=speeds))
    with isolate_global_state(config.seed, config.progress, config.distributed):
        context = build_context(model, data, config, val_data, test_data, is_sweep=True)
        check_context(context)
        return Sweep(context, points)


class Sweep(Sequence[Result[Any]]):
    """`front` has each budget's costs, latency and score. `sweep[i]` builds that point, as `prune` would.

    Until a point is built its score comes from a quick recovery, which usually loses a little more.
    """

    def __init__(self, context: PruningContext, budgets: Sequence[Budgets]) -> None:
        if context.config.prunes_only_channels:
            for point in budgets:
                context.space.create_budget(convert_sizes(context, point.sizes))  # raises now if a budget is infeasible
        self._search, self._budgets = LatencySearch(context, create_pruner(context)), budgets
        self.is_main_rank = get_distributed_context().is_main_rank
        self._results: dict[int, Result[Any]] = {}
        self._candidates = list(map(self._search.propose_candidate, budgets))
        self.front = list(map(self._preview_point, budgets, self._candidates, strict=True))

    def _preview_point(self, budgets: Budgets, candidate: Candidate) -> dict[str, Any]:
        search, score = self._search, None
        if evaluator := next(iter(candidate.get_context(search.context).evaluators.values()), None):
            score = evaluator.score_in_pytorch(search.pruner.recover_candidate(candidate, quick=True).model).value
        sizes = {name: round(candidate.costs[name]) for name in ("macs", "params")}
        latency_ms = search.estimate_latency(candidate)
        return {"budget": budgets.keywords, **sizes, "latency_ms": latency_ms, "score": score, "built": False}

    def __len__(self) -> int:
        return len(self._budgets)

    @overload
    def __getitem__(self, index: int) -> Result[Any]: ...

    @overload
    def __getitem__(self, index: slice) -> list[Result[Any]]: ...

    def __getitem__(self, index: int | slice) -> Any:
        resolved = range(len(self))[index]
        if isinstance(resolved, range):
            return [self[i] for i in resolved]
        if resolved not in self._results:
            self._results[resolved] = self._build_result(resolved)
        return self._results[resolved]

    def _build_result(self, index: int) -> Result[Any]:
        search, budgets, config = self._search, self._budgets[index], self._search.context.config
        with isolate_global_state(config.seed, config.progress, config.distributed):
            candidate = train_candidate(search.context, search.meet_budgets(budgets, self._candidates[index]))
            result = build_result(search.context, search.pruner, candidate, budgets)
        after = result.report.after
        score = after.test_score if after.val_score is None else after.val_score
        self.front[index] |= {"macs": after.macs, "params": after.params, "score": score, "built": True}
        front = [point | {"chosen": i == index} for i, point in enumerate(self.front)]
        return replace(result, report=replace(result.report, front=front))

    def __repr__(self) -> str:
        return render_text(build_front_table(self.front))
