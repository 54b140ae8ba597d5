"""The default optimizer, whose learning rates are relative to each weight's scale and so need no tuning."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secateur.core.shards import gather_tensor, is_sharded, shard_like
from secateur.sparse.blocks import get_block_rows
from secateur.sparse.layers import BlockSparse

DEFAULT_RATE = 0.005
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
"""The Newton-Schulz iteration of Muon (Jordan et al., 2024)."""


@dataclass(frozen=True)
class ScaledAdamTuning:
    betas: tuple[float, float] = 0.9, 0.99
    """The second moment has a shorter memory than Adam's default, since runs are short."""
    min_scale: float = 1e-2
    """Steps are relative to a tensor's magnitude, so without a floor a zero tensor could not train."""
    full_rate_fan_in: int = 256
    """A larger fan-in lowers the rate: a step changes all of an output's weights, and their effects add up."""
    min_row_ratio: float = 0.4
    """Rows are damped below this ratio to the mean: weight decay leaves some near zero, which BatchNorm amplifies."""


_TUNING = ScaledAdamTuning()


def _compute_row_rms(module: nn.Module, parameter: Tensor) -> tuple[Tensor, float]:
    """The root mean square of each output's weights, shaped to broadcast, and the fan-in."""
    squares = gather_tensor(parameter.detach()).square()
    if isinstance(module, BlockSparse) and parameter is module.values:
        block_rows, height = get_block_rows(module.columns, module.offsets), module.block[0]
        means = squares.new_zeros(len(module.offsets) - 1, height)
        means.index_add_(0, block_rows, squares.mean(2) / module.offsets.diff()[block_rows, None])
        return means[block_rows, :, None].sqrt(), parameter.numel() / module.shape[0]
    if parameter.ndim < 2:
        return squares.mean().sqrt(), 1
    return squares.mean(list(range(1, parameter.ndim)), keepdim=True).sqrt(), parameter[0].numel()


def _orthogonalize_update(update: Tensor) -> Tensor:
    """Return `update` with approximately equal singular values, and a root mean square of about 1."""
    matrix = update.flatten(1) / (update.norm() + 1e-20)
    is_tall = len(matrix) > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.T
        wide = wide.addmm(gram.addmm(gram, gram, beta=b, alpha=c), wide, beta=a)
    return (wide.T if is_tall else wide).reshape(update.shape) * max(matrix.shape) ** 0.5


def _is_conv_kernel(module: nn.Module, parameter: Tensor) -> bool:
    return parameter.ndim > 2 and min(parameter.shape[:2]) > 1 and not isinstance(module, BlockSparse)


class ScaledAdam(torch.optim.Adam):
    """With `orthogonal`, convolutions use Muon, since Adam's updates are mostly along the mean of their inputs."""

    def __init__(self, model: nn.Module, rate: float, orthogonal: bool = True) -> None:
        groups = defaultdict(list)
        self._row_damping: dict[Tensor, Tensor] = {}
        modules = {p: module for module in model.modules() for p in module.parameters(recurse=False)}
        for parameter, module in modules.items():
            if parameter.requires_grad and parameter.numel():
                row_rms, fan_in = _compute_row_rms(module, parameter)
                scale = max(float(row_rms.square().mean().sqrt()), _TUNING.min_scale)
                use_muon = orthogonal and not is_sharded(parameter) and _is_conv_kernel(module, parameter)
                scale *= min(1, _TUNING.full_rate_fan_in / fan_in) ** (1 if use_muon else 0.5)
                groups[round(2 * math.log2(scale)), use_muon].append(parameter)
                if row_rms.min() < _TUNING.min_row_ratio * row_rms.mean():
                    self._row_damping[parameter] = shard_like(parameter, (row_rms / row_rms.mean()).clamp(max=1))
        param_groups = [
            {"params": parameters, "lr": rate * 2 ** (level / 2), "orthogonal": use_muon}
            for (level, use_muon), parameters in groups.items()
        ]
        super().__init__(param_groups, betas=_TUNING.betas, fused=True)
        # Otherwise GradScaler would leave unscaling and the overflow check to the fused step, which Muon bypasses.
        self._step_supports_amp_scaling = False

    def _apply_muon_step(self, parameter: Tensor, gradient: Tensor, rate: float) -> None:
        state = self.state[parameter]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(parameter))
        momentum = state["exp_avg"].lerp_(gradient, 1 - _TUNING.betas[0])
        parameter.sub_(_orthogonalize_update(gradient.lerp(momentum, _TUNING.betas[0])), alpha=rate)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        previous = {parameter: parameter.clone() for parameter in self._row_damping}
        for group in self.param_groups:
            for parameter in group["params"]:
                if group["orthogonal"] and parameter.grad is not None:
                    self._apply_muon_step(parameter, parameter.grad, group["lr"])
                    parameter.grad = None  # so that Adam skips it
        super().step()
        for parameter, fraction in self._row_damping.items():
            parameter.lerp_(previous[parameter], 1 - fraction)
