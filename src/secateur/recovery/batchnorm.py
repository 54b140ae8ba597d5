"""Adaptive BatchNorm: running statistics re-estimated for the pruned network."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from secateur.core.batch import Batch
from secateur.core.models import preserve_model_state


class _BatchStatisticsMode(TorchFunctionMode):
    """Normalizes with batch statistics and records them, while all other operators stay in eval mode.

    Intercepting `functional.batch_norm` also covers frozen and subclassed BatchNorm layers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.records: dict[Tensor, tuple[Tensor, list[tuple[int, Tensor, Tensor]]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._run_batch_norm if func is functional.batch_norm else func)(*args, **(kwargs or {}))

    def _run_batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        count = input.numel() // input.shape[1]
        if running_mean is None or running_var is None or count < 2:
            return functional.batch_norm(input, running_mean, running_var, weight, bias, training, 0.0, eps)
        mean, variance = torch.zeros_like(running_mean), torch.zeros_like(running_var)
        output = functional.batch_norm(input, mean, variance, weight, bias, True, 1.0, eps)
        self.records.setdefault(running_mean, (running_var, []))[1].append((count, mean, variance))
        return output


@torch.no_grad()
def adapt_batchnorm(model: nn.Module, batches: Iterable[Batch]) -> int:
    """Re-estimate the running statistics in place, and return how many layers had any."""
    mode = _BatchStatisticsMode()
    with preserve_model_state(model), mode:
        for batch in batches:
            batch.run_model(model)
    for running_mean, (running_var, records) in mode.records.items():
        counts, means, variances = zip(*records, strict=True)
        fractions = torch.tensor(counts, device=running_mean.device) / sum(counts)
        running_mean.copy_(fractions @ torch.stack(means).float())
        running_var.copy_(fractions @ torch.stack(variances).float())
    return len(mode.records)
