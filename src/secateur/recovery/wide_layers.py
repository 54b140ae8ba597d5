"""The regression for a layer whose Gram matrix would not fit in memory."""

import torch
from torch import Tensor

from secateur.core.distributed import get_distributed_context
from secateur.core.statistics import Moments
from secateur.graph.layers import split_features
from secateur.recovery.regression import refit_matrix


class StoredRows:
    """Takes the place of `Moments`, and keeps the rows so that each chunk of features can be fitted in turn."""

    def __init__(self) -> None:
        self.count = 0.0
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []

    def add_rows(self, features: Tensor, targets: Tensor, weights: Tensor) -> None:
        self.count += float(weights.sum())
        self._parts.append((features, targets, weights))

    def reduce_across_ranks(self) -> None:
        self.count = sum(get_distributed_context().all_gather_status(self.count))

    def refit_matrix(self, initial: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
        """One sweep of block coordinate descent. Return the matrix and the mean error that remains."""
        matrix = initial.to(self._parts[0][0].device, torch.float32, copy=True)
        residuals = [targets - features.float() @ matrix.mT for features, targets, _ in self._parts]
        for chunk in split_features(matrix.shape[2]):
            moments, current = Moments(), matrix[..., chunk]
            for (features, _, weights), residual in zip(self._parts, residuals, strict=True):
                residual += features[..., chunk].float() @ current.mT
                moments.add_rows(features[..., chunk], residual, weights)
            moments.reduce_across_ranks()
            if (refitted := refit_matrix(moments, current, centred, restore_variance=False)) is not None:
                current.copy_(refitted)
            for (features, _, _), residual in zip(self._parts, residuals, strict=True):
                residual -= features[..., chunk].float() @ current.mT
        return matrix, moments.target_mean - (current @ moments.mean[..., None])[..., 0]
