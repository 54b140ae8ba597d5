"""The ridge regression for least-squares reconstruction."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from secateur.core.statistics import Moments, mirror_lower_triangle, split_rows

type Sparsifier = Callable[[Tensor, Tensor], Tensor]
"""Maps a matrix and the Gram matrix of its features to a sparse matrix."""


@dataclass(frozen=True)
class RidgeTuning:
    strength: float = 4.0
    """Per feature per row. It would be 1 for independent rows, but those of one sample are strongly correlated."""
    min_strength: float = 1e-3
    """Keeps the system well conditioned where there is no noise."""
    max_noise_ratio: float = 8
    """The ratio is unbounded where the fit explains nothing."""
    accepted_noise_range: tuple[float, float] = 0.7, 1.4
    """A noise ratio in this range barely changes the strength, so the first fit is kept."""
    max_gain: float = 2.0
    """Regression shrinks its predictions. Restoring their power also amplifies their error, so it is limited."""


_TUNING = RidgeTuning()


def is_finite(matrix: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    return bool(torch.stack(torch.aminmax(matrix)).to(dtype).isfinite().all())


class _RidgeSolver:
    """Solves for one chunk of targets at a time, since a language model's output layer has one per token."""

    def __init__(self, gram: Tensor, rhs: Tensor, ridge: Tensor, variance: Tensor) -> None:
        gram.diagonal(dim1=1, dim2=2).copy_(variance + ridge)
        self.factor, self.failed = torch.linalg.cholesky_ex(gram)
        self.rhs, self.ridge = rhs, ridge
        self.cached: tuple[slice, Tensor] | None = None

    def solve_rows(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Return the update to `rows` of the matrix, and that update times the Gram matrix."""
        rhs = self.rhs[:, rows]
        if self.cached is None or self.cached[0] != rows:
            update = torch.cholesky_solve(rhs.mT, self.factor).mT
            self.cached = rows, update.masked_fill_(self.failed[:, None, None] > 0, 0)
        return self.cached[1], rhs - self.cached[1] * self.ridge[:, None]


def refit_matrix(
    moments: Moments, initial: Tensor, centred: bool, restore_variance: bool, sparsifier: Sparsifier | None = None
) -> Tensor | None:
    """The matrix that best maps features to targets, or None if the data does not determine one.

    The ridge penalty is centred on `initial`, the kept weights, so directions that the data lacks are unchanged.
    """
    gram, power = mirror_lower_triangle(moments.compute_gram(centred)), moments.compute_target_power(centred)
    variance = gram.diagonal(dim1=1, dim2=2).clone()
    scale = (variance + variance.mean(1, keepdim=True)) / 2 + 1e-4 * moments.mean.square().mean() + 1e-20
    chunks = split_rows(initial.shape[1], len(initial) * moments.width)
    rhs, predicted_power, initial_error = gram.new_empty(initial.shape), torch.empty_like(power), power.new_zeros(())
    for rows in chunks:
        weights, cross = initial[:, rows].float(), moments.compute_cross_moments(centred, rows)
        product = weights @ gram
        rhs[:, rows], predicted_power[:, rows] = cross - product, (weights * product).sum(2)
        initial_error += (power[:, rows] - (weights * (cross + rhs[:, rows])).sum(2)).clamp(min=0).sum()

    # Empirical Bayes: the less of the error a first fit explains, the more of that fit is noise.
    strength = _TUNING.strength * moments.width / moments.count
    solver = _RidgeSolver(gram, rhs, (strength + _TUNING.min_strength) * scale, variance)
    explained = power.new_zeros(())
    for rows in chunks:
        update, gram_update = solver.solve_rows(rows)
        explained += (update * (2 * rhs[:, rows] - gram_update)).sum()
    noise = float(((initial_error - explained) / (explained + 1e-30)).clamp(0, _TUNING.max_noise_ratio))
    low, high = _TUNING.accepted_noise_range
    if not low < noise < high and moments.count > moments.width:
        del solver
        solver = _RidgeSolver(gram, rhs, (strength * noise + _TUNING.min_strength) * scale, variance)
    matrix = rhs  # each chunk is overwritten once it is solved
    for rows in chunks:
        weights, (update, gram_update) = initial[:, rows].float(), solver.solve_rows(rows)
        predicted_power[:, rows] += ((2 * weights + update) * gram_update).sum(2)
        matrix[:, rows] = weights + update
    if sparsifier is not None and is_finite(matrix):
        matrix = sparsifier(matrix[0], gram[0].clone())[None]
        gram.diagonal(dim1=1, dim2=2).copy_(variance)
        predicted_power = (matrix @ gram).mul_(matrix).sum(2)
    if restore_variance:
        # Least squares shrinks its predictions, and a ReLU turns that into a loss of signal that compounds.
        matrix *= (power / predicted_power.clamp(min=1e-30)).sqrt().clamp(1, _TUNING.max_gain)[..., None]
    return matrix if is_finite(matrix) else None
