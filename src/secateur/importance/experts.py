"""The importance of an expert: how far a mixture's output moves when its tokens are routed elsewhere."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward
from secateur.core.nested import list_tensors
from secateur.core.progress import track_progress
from secateur.graph.mixtures import Mixture, RoutingMask


def _measure_errors(mixture: Mixture, batch: Batch, module: nn.Module, args: Any, kwargs: Any) -> Tensor:
    def run_without(removed: list[int], inputs: Any) -> tuple[Tensor, Tensor]:
        with RoutingMask(mixture, removed) as mask:
            output = list_tensors(module.forward(*inputs, **kwargs))[0]
        return output.flatten(0, -2).float(), mask.selected

    (expected, selected), errors = run_without([], args), torch.zeros(mixture.expert_count)
    is_token = batch.get_row_mask(len(expected))
    # A mixture that reads nothing but the tokens can be run on those of one expert.
    is_tokenwise = len(args) == 1 and not list_tensors(kwargs) and args[0].shape[:-1].numel() == len(selected)
    for expert in selected.unique().tolist():
        rows = (selected == expert).any(1) if len(selected) == len(expected) else expected.new_ones(len(expected)) > 0
        rows = rows if is_token is None else rows & is_token.to(rows.device)
        if not rows.any():
            continue
        if is_tokenwise:
            tokens = args[0].flatten(0, -2)[rows]
            actual = run_without([expert], [tokens.view(*[1] * (args[0].ndim - 2), *tokens.shape)])[0]
        else:
            actual = run_without([expert], args)[0][rows]
        errors[expert] = (actual - expected[rows]).square().sum()
    return errors


def measure_expert_importances(
    model: nn.Module, mixtures: Sequence[Mixture], batches: Sequence[Batch]
) -> dict[Mixture, Tensor]:
    totals = {mixture: torch.zeros(mixture.expert_count) for mixture in mixtures}

    def add_errors(mixture: Mixture, batch: Batch, module: nn.Module, args: Any, kwargs: Any) -> None:
        totals[mixture] += _measure_errors(mixture, batch, module, args, kwargs)

    for batch in track_progress(batches, "Ranking experts"):
        with ExitStack() as hooks:
            for mixture in mixtures:
                module, hook = model.get_submodule(mixture.module), partial(add_errors, mixture, batch)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            run_forward(model, batch)
    return totals
