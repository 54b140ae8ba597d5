"""Gradient statistics at a layer's output: the sensitivity to each direction and position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from secateur.core.batch import Batch
from secateur.core.distributed import get_distributed_context
from secateur.graph.precision import to_float64


@dataclass(frozen=True)
class GradientCovarianceTuning:
    rows_per_sample: int = 32
    min_rows: int = 256
    """The rows of one sample are correlated, so a subset of them saves time and loses little."""
    max_off_diagonal_weight: float = 0.9
    """Off-diagonal entries are shrunk by their noise between batches, and at least to this fraction."""
    damping: float = 1e-3
    """Keeps the covariance positive definite where an output has no gradient."""


_TUNING = GradientCovarianceTuning()


def _sum_off_diagonal_squares(matrix: Tensor) -> Tensor:
    matrix = to_float64(matrix)
    return torch.linalg.vector_norm(matrix).square() - matrix.diagonal().square().sum()


def _sample_rows(rows: Tensor, energies: Tensor, count: int) -> Tensor:
    """Sample about `count` rows with nearly the same Gram matrix, systematically and in proportion to `energies`."""
    probabilities = (to_float64(energies) * (count / (to_float64(energies.sum()) + 1e-300))).clamp(max=1)
    cumulative_counts = (probabilities.cumsum(0) + 0.5).floor()
    indices = cumulative_counts.diff(prepend=cumulative_counts.new_zeros(1)).nonzero()[:, 0]
    return rows[indices.to(rows.device)] * probabilities[indices, None].rsqrt().float().to(rows.device)


class OutputGradients:
    """Sums of squared gradients. With `jointly`, the products between output channels are accumulated too."""

    def __init__(self, outputs: int, device: torch.device, full_covariance: bool) -> None:
        self.energy = torch.zeros(outputs, device=device)
        """The squared gradient at each output channel."""
        self.positions: dict[Batch, Tensor] = {}
        """The same at each of the (samples, tokens) of this rank's batches, with NaN for padding."""
        self._products = torch.zeros(outputs, outputs, device=device) if full_covariance else None
        self._pooled_energy, self._noise = to_float64(torch.zeros(2, 1, device=device))

    def add_gradients(self, batch: Batch, gradient: Tensor, are_tokens: bool, held_out: Tensor) -> None:
        """`gradient` is (samples, positions, outputs). The `held_out` samples count only in `positions`."""
        if gradient.shape[2] != len(self.energy):
            return
        gradient = gradient.nan_to_num(0, 0, 0)
        squares = gradient.square()
        energies = squares.sum(2)
        included = ~held_out[:, None].to(gradient.device)
        self.energy += (squares.sum(1) * included).sum(0)
        self._pooled_energy += to_float64((gradient.sum(1) * included).square().sum())
        if self._products is not None:
            count = max(_TUNING.min_rows, _TUNING.rows_per_sample * len(batch))
            rows = _sample_rows(gradient.flatten(0, 1), (energies * included).flatten(), count)
            self._products += (products := rows.T @ rows)
            self._noise += _sum_off_diagonal_squares(products)
        if are_tokens and len(gradient) == len(batch):
            if (mask := batch.get_row_mask(energies.numel())) is not None:
                energies = energies.where(mask.view_as(energies).to(energies.device), torch.nan)
            self.positions[batch] = energies.cpu()

    def reduce_across_ranks(self) -> None:
        sums = [self.energy, self._pooled_energy, self._noise, self._products]
        get_distributed_context().all_reduce_sum(*(total for total in sums if total is not None))

    @property
    def coherence(self) -> float:
        """The relative extra cost of an error that is equal at all positions of a sample, as it is before pooling."""
        return max(float(self._pooled_energy / (to_float64(self.energy).sum() + 1e-300)) - 1, 0.0)

    def compute_weighting(self) -> Tensor:
        """R such that |R δ|² is proportional to the cost of an error δ in the outputs. A vector means a diagonal R.

        This overwrites and releases the accumulated products, so it can be called only once.
        """
        mean, products, self._products = self.energy.mean() + 1e-30, self._products, None
        diagonal = self.energy / mean + _TUNING.damping
        if products is None:
            return diagonal.sqrt()
        signal_fraction = 1 - self._noise / (_sum_off_diagonal_squares(products) + 1e-300)
        weight = float(signal_fraction.clamp(0, _TUNING.max_off_diagonal_weight))
        products.mul_(weight).div_(mean).diagonal().copy_(diagonal)
        factor, failed = torch.linalg.cholesky_ex(products, upper=True)
        return diagonal.sqrt() if failed else factor
