"""Streaming first and second moments."""

import torch
from torch import Tensor

from secateur.core.distributed import get_distributed_context

_FLUSH_ROWS = 2048
_STRIP_WIDTH = 384
_STRIP_ELEMENTS = 2**24


def split_rows(count: int, size: int) -> list[slice]:
    """Split `count` rows of `size` elements into chunks whose temporaries take negligible memory."""
    step = max(1, _STRIP_ELEMENTS // max(size, 1))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class Moments:
    """The mean and Gram matrix of (groups, rows, width) features, and their products with targets."""

    def __init__(self) -> None:
        self.count = 0.0
        self._pending_weights: list[Tensor] = []
        self._pending_rows: list[Tensor] = []
        self._origin: Tensor | None = None

    def add_rows(self, features: Tensor, targets: Tensor | None = None, weights: Tensor | None = None) -> None:
        """Accumulate rows. `weights` are frequency weights, 1 by default."""
        self.width = features.shape[2]
        weights = torch.ones(features.shape[1], device=features.device) if weights is None else weights
        self._pending_weights.append(weights)
        self.count += float(weights.sum())
        self._pending_rows.append(features.float() if targets is None else torch.cat([features, targets], 2).float())
        row_count = sum(rows.shape[1] for rows in self._pending_rows)
        if row_count >= _FLUSH_ROWS or sum(map(Tensor.numel, self._pending_rows)) >= 2 * _STRIP_ELEMENTS:
            self._flush_rows()

    def _flush_rows(self) -> None:
        if not self._pending_rows:
            return
        rows, self._pending_rows = torch.cat(self._pending_rows, 1), []
        if self._origin is None:
            # Summing about a point near the mean keeps float32 accurate where the mean far exceeds the std.
            self._origin = rows.mean(1).nan_to_num(0)
            self._sum, self._squares = torch.zeros_like(self._origin), torch.zeros_like(self._origin)
            self._products = rows.new_zeros(len(rows), rows.shape[2], self.width)
        rows -= self._origin[:, None]
        weights, self._pending_weights = torch.cat(self._pending_weights), []
        self._sum += weights @ rows
        rows *= weights.sqrt()[:, None]
        self._squares[:, self.width :] += rows[:, :, self.width :].square().sum(1)
        # The Gram matrix is symmetric, so only the strips on and below its diagonal are computed.
        rows = rows.squeeze(0)  # a batched product would copy each strip first
        for start in range(0, self.width, _STRIP_WIDTH):
            stop = min(start + _STRIP_WIDTH, self.width)
            self._products[:, start:, start:stop] += rows[..., start:].mT @ rows[..., start:stop]

    def reduce_across_ranks(self) -> None:
        """Sum the moments of all ranks."""
        distributed = get_distributed_context()
        if distributed.size == 1:
            return
        self._flush_rows()
        assert self._origin is not None
        local_count, self.count = self.count, sum(distributed.all_gather_status(self.count))
        mean = local_count * self._origin + self._sum
        distributed.all_reduce_sum(mean)
        mean /= max(self.count, 1)
        # Sums about this rank's origin become sums about the common mean.
        shift, columns = self._origin - mean, slice(self.width)
        shifted_sum = self._sum + local_count * shift
        self._products.baddbmm_(shift[:, :, None], shifted_sum[:, None, columns])
        self._products.baddbmm_(self._sum[:, :, None], shift[:, None, columns])
        self._squares += shift * (shifted_sum + self._sum)
        self._origin, self._sum = mean, shifted_sum
        distributed.all_reduce_sum(self._sum, self._squares, self._products)

    def _compute_means(self) -> Tensor:
        self._flush_rows()
        assert self._origin is not None
        return self._origin + self._sum / self.count

    @property
    def mean(self) -> Tensor:
        return self._compute_means()[:, : self.width]

    @property
    def target_mean(self) -> Tensor:
        return self._compute_means()[:, self.width :]

    def compute_target_power(self, centred: bool) -> Tensor:
        """The variance of each target, or its mean square."""
        mean = self.target_mean
        variance = (self._squares / self.count - (self._sum / self.count).square())[:, self.width :]
        return variance if centred else variance + mean.square()

    def _compute_second_moments(self, rows: slice, centred: bool) -> Tensor:
        means, shift = self._compute_means(), self._sum / self.count
        moments = self._products[:, rows] / self.count
        moments.baddbmm_(shift[:, rows, None], shift[:, None, : self.width], alpha=-1)
        return moments if centred else moments.baddbmm_(means[:, rows, None], means[:, None, : self.width])

    def compute_gram(self, centred: bool) -> Tensor:
        """(groups, width, width). Only the lower triangle is valid, which is all that Cholesky reads."""
        return self._compute_second_moments(slice(self.width), centred)

    def compute_cross_moments(self, centred: bool, targets: slice) -> Tensor:
        """(groups, targets, width)"""
        return self._compute_second_moments(slice(self.width + targets.start, self.width + targets.stop), centred)


def mirror_lower_triangle(lower: Tensor) -> Tensor:
    """Return the symmetric matrix that has the lower triangle of `lower`."""
    return lower.tril().add_(lower.tril(-1).mT)
