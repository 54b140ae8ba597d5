"""Dropping whole residual branches, where that loses less than narrowing everything else would."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward, take_leading_batches
from secateur.core.nested import list_tensors
from secateur.cost.counts import Shrinkage
from secateur.graph.branches import drop_branch, find_branches
from secateur.graph.labels import Axis
from secateur.graph.stacks import has_prefix
from secateur.graph.stock import StockGraph
from secateur.graph.units import IntArray
from secateur.recovery.repair import Removals
from secateur.search.auto import Auto
from secateur.structures.channels import ChannelPruner
from secateur.structures.protocol import Candidate

_MAX_KEPT_FRACTION = 0.4
"""Only a branch that the search narrows to this fraction or less is a candidate for removal."""
_MEAN_SAMPLES = 128


class BranchPruner:
    """Prunes channels too, since a dropped branch leaves more of the budget to the others."""

    def __init__(self, channels: ChannelPruner) -> None:
        self.channels, self.context, self.graph = channels, channels.context, channels.context.graph
        self.dense_costs, self.recover_candidate = channels.dense_costs, channels.recover_candidate
        branches: list[Any] = [] if isinstance(self.graph, StockGraph) else find_branches(self.graph)
        self.last_layers = {name: layer for layer in self.graph.layers.values() for name in layer.op.scope}
        groups = {branch: self._find_inner_groups(branch) for branch in branches if branch in self.last_layers}
        self.inner_groups = {branch: indices for branch, indices in groups.items() if indices}

    def _find_inner_groups(self, branch: Any) -> list[int]:
        """None if `keep` names any tensor of `branch`."""
        is_kept = has_prefix(self.context.kept_tensor_names, branch.modules)
        return [] if is_kept else self.graph.find_inner_groups(branch.modules)

    def _create_pruner_without(self, branches: Sequence[Any]) -> ChannelPruner:
        modules = [module for branch in branches for module in branch.modules]
        constants = [self._get_output_axis(branch)[0] for branch in branches]
        return replace(self.channels, space=self.channels.space.shrink_model(Shrinkage(modules, constants)))

    def _solve_widths(self, branches: Sequence[Any], limits: Mapping[str, float]) -> tuple[float, IntArray]:
        """The predicted loss and the widths of the best model without `branches`."""
        widths = Auto().solve_widths(self._create_pruner_without(branches).create_problems(limits)).widths.copy()
        widths[[group for branch in branches for group in self.inner_groups[branch]]] = 0
        return sum(curve[width] for curve, width in zip(self.context.ranking.curves or [], widths, strict=True)), widths

    def _select_branches(self, limits: Mapping[str, float]) -> list[Any]:
        selected: list[Any] = []
        if self.inner_groups:
            loss, widths = self._solve_widths(selected, limits)
            dense_widths = self.context.space.dense_widths
            fractions = {branch: float(np.min(widths[g] / dense_widths[g])) for branch, g in self.inner_groups.items()}
            narrow_branches = [branch for branch in fractions if fractions[branch] <= _MAX_KEPT_FRACTION]
            for branch in sorted(narrow_branches, key=fractions.__getitem__):
                if (new_loss := self._solve_widths([*selected, branch], limits)[0]) < loss:
                    selected, loss = [*selected, branch], new_loss
        return selected

    def _get_output_axis(self, branch: str) -> tuple[Axis, int]:
        """The channel axis of the output of `branch`, and its negative dimension index."""
        layer = self.last_layers[branch]
        output, dim = layer.op.outputs[0], layer.output_dim or -1
        return self.graph.propagator.get_value_axes(output)[dim], dim % len(output.shape) - len(output.shape)

    def _measure_mean_outputs(self, branches: Sequence[Any]) -> dict[str, Tensor]:
        if not branches:
            return {}
        means: dict[str, list[Tensor]] = {branch: [] for branch in branches}

        def record_mean(branch: str, batch: Batch, _: nn.Module, __: Any, output: Any) -> None:
            rows = list_tensors(output)[0].movedim(self._get_output_axis(branch)[1], -1).flatten(0, -2).float()
            mask = batch.get_row_mask(len(rows))
            means[branch].append((rows if mask is None else rows[mask.to(rows.device)]).mean(0))

        for batch in take_leading_batches(self.context.calibration.batches, _MEAN_SAMPLES):
            with ExitStack() as hooks:
                for branch in branches:
                    module = self.graph.model.get_submodule(branch)
                    hooks.enter_context(module.register_forward_hook(partial(record_mean, branch, batch)))
                run_forward(self.graph.model, batch)
        return {branch: torch.stack(batch_means).mean(0) for branch, batch_means in means.items()}

    def propose_candidate(self, limits: Mapping[str, float], warm_start: Candidate | None = None) -> Candidate:
        """Channels pruned to `limits`, with each dropped branch replaced by its mean output."""
        branches = self._select_branches(limits)
        candidate = self._create_pruner_without(branches).propose_candidate(limits, warm_start)
        widths = candidate.widths.copy()
        for branch, mean in self._measure_mean_outputs(branches).items():
            axis, dim = self._get_output_axis(branch)
            kept = mean[torch.as_tensor(candidate.keep_mask[axis], device=mean.device)]
            dtype = next(candidate.model.get_submodule(branch).parameters()).dtype
            drop_branch(candidate.model, branch).constant = kept.view(-1, *[1] * (-dim - 1)).to(dtype)
            widths[self.inner_groups[branch]] = 0
        dropped = [str(module) for branch in branches for module in branch.modules]
        return replace(candidate, widths=widths, removals=Removals(dropped))
