"""Error-compensated rounding: each weight absorbs the error of those rounded before it (GPTQ, in its LDL form)."""

import torch
from torch import Tensor

from secateur.core.statistics import mirror_lower_triangle

_DAMPING = 0.02
"""Of the mean diagonal. Less would fit directions that the few calibration rows happen to lack."""
_BLOCK_SIZE = 64


def compute_scales(matrix: Tensor, limit: int) -> Tensor:
    """The step of each row of `matrix` on a symmetric grid from -`limit` to `limit`."""
    maxima = matrix.abs().amax(-1, keepdim=True)
    return torch.where(maxima > 1e-30, maxima / limit, 1.0)


def _compute_feedback(gram: Tensor) -> Tensor:
    """The unit upper triangular U for which `gram` is U D Uᵀ after damping, or else the identity."""
    identity = torch.eye(gram.shape[-1], device=gram.device)
    damping = _DAMPING * gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-30
    factor, failed = torch.linalg.cholesky_ex((gram + damping * identity).flip(1, 2))
    feedback = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2)
    is_valid = (failed == 0) & feedback.isfinite().all(2).all(1)
    return torch.where(is_valid[:, None, None], feedback, identity)


def round_with_compensation(values: Tensor, steps: Tensor, lower: Tensor, upper: Tensor, gram: Tensor) -> Tensor:
    """Integers from `lower` to `upper` that approximately minimise eᵀ `gram` e, for e = values - steps x integers.

    Args:
        values, steps, lower, upper: (groups, rows, width).
        gram: (groups, width, width). Only the lower triangle is read.

    >>> values, bound = torch.tensor([[[0.4, 0.4]]]), torch.full((1, 1, 2), 8.0)
    >>> round_with_compensation(values, bound / 8, -bound, bound, torch.ones(1, 2, 2))  # the features are equal
    tensor([[[0., 1.]]])
    """
    # The largest features come first, while most weights are still free to compensate.
    order = gram.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    gram = mirror_lower_triangle(gram).take_along_dim(order[:, None], 2).take_along_dim(order[..., None], 1)
    feedback = _compute_feedback(gram).mT.contiguous()
    values, steps, lower, upper = (
        part.mT.take_along_dim(order[..., None], 1).contiguous() for part in (values, steps, lower, upper)
    )
    errors, width = torch.zeros_like(values), values.shape[1]
    for start in range(0, width, _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, width)
        targets = values[:, start:stop] + feedback[:, start:stop, :start] @ errors[:, :start]
        for index in range(start, stop):
            column = slice(index, index + 1)
            target = targets[:, index - start, None].baddbmm(feedback[:, column, start:index], errors[:, start:index])
            integers = target.div_(step := steps[:, column]).round_().clamp_(lower[:, column], upper[:, column])
            errors[:, column] = values[:, column] - integers.mul_(step)
    return ((values - errors) / steps).round_().take_along_dim(order.argsort(1)[..., None], 1).mT
