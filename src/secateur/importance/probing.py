"""Random directions in output space whose gradients estimate the Fisher information, without labels."""

import torch
from torch import Tensor
from torch.nn import functional

from secateur.core.batch import Batch

_MAX_CLASSES = 1024
_ISOTROPIC_WEIGHT = 0.1


def _draw_signs(template: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, template.shape, generator=generator, dtype=torch.int8).to(template.device) * 2.0 - 1


def _draw_logit_direction(logits: Tensor, generator: torch.Generator) -> Tensor:
    # The tail of a vocabulary holds little probability, and would take most of the time.
    top_logits, classes = logits.topk(min(logits.shape[-1], _MAX_CLASSES), sorted=False)
    probabilities = top_logits.float().softmax(-1)
    fisher = probabilities.sqrt() * _draw_signs(top_logits, generator)
    fisher -= probabilities * fisher.sum(-1, keepdim=True)
    # Normalized per sample, or the few uncertain samples would dominate. The isotropic term covers outputs that are
    # misclassified as logits.
    direction = functional.normalize(fisher, dim=-1, eps=1e-6)
    direction += _ISOTROPIC_WEIGHT * _draw_signs(top_logits, generator) / top_logits.shape[-1] ** 0.5
    return torch.zeros_like(logits).scatter_(-1, classes, direction.to(logits.dtype))


def draw_output_direction(key: str, output: Tensor, batch: Batch, generator: torch.Generator) -> Tensor:
    """Draw a direction g for which the mean of (g·δ)² measures the cost of a change δ of `output`.

    For logits that cost is the KL divergence, and otherwise the relative squared error.
    """
    output = output.detach()
    if batch.task.is_logits(key, output):
        direction = _draw_logit_direction(output, generator)
    else:
        energy = output.float().nan_to_num(0, 0, 0).square().sum() / max(len(output) if output.ndim else 1, 1)
        direction = (_draw_signs(output, generator) / (energy.sqrt() + 1e-6)).to(output.dtype)
    mask = batch.get_position_mask(output)
    return direction if mask is None else direction.mul_(mask[..., None])
