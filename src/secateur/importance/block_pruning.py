"""Block pruning of one matrix, with the remaining weights compensating for the pruned ones."""

import torch
from torch import Tensor

from secateur.sparse.blocks import Block, split_into_blocks

_RHO = 1.0  # the ADMM penalty parameter
_PRUNING_FRACTION = 0.7
"""Of the rounds, in which the sparsity increases. The remaining rounds update only the weights."""


def compute_block_means(importance: Tensor, block: Block) -> Tensor:
    """The mean importance of each block's weights."""
    if block == (1, 1):
        return importance
    blocks = split_into_blocks(importance, block)
    if importance.shape[0] % block[0] == 0 == importance.shape[1] % block[1]:
        return blocks.mean((2, 3))
    return blocks.sum((2, 3)) / split_into_blocks(torch.ones_like(importance), block).sum((2, 3))


def compute_topk_mask(scores: Tensor, count: int) -> Tensor:
    """A mask of exactly `count` entries, those of highest score."""
    mask = torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device)
    if scores.is_cpu:  # several times as fast as topk
        indices = torch.from_numpy(scores.flatten().numpy().argpartition(-count)[scores.numel() - count :])
    else:
        indices = scores.flatten().topk(count, sorted=False).indices
    return mask.index_fill_(0, indices, True).view(scores.shape)


def expand_block_mask(mask: Tensor, block: Block, shape: tuple[int, ...]) -> Tensor:
    expanded = mask[:, None, :, None].expand(-1, block[0], -1, block[1])
    return expanded.reshape(len(mask) * block[0], -1)[: shape[0], : shape[1]]


class Reconstruction:
    """Minimises Σ sᵢ·(wᵢ - ŵᵢ)ᵀ H (wᵢ - ŵᵢ) over block-sparse Ŵ, by ADMM.

    H is the Gram matrix of the layer's inputs, and s is the sensitivity of each output.
    """

    def __init__(self, gram: Tensor) -> None:
        self.input_scale = gram.diagonal().clamp(min=1e-8 * float(gram.diagonal().mean()) + 1e-30).sqrt()
        self.correlation = (gram / self.input_scale / self.input_scale[:, None]).nan_to_num_(0).clamp_(-1, 1)
        identity = torch.eye(len(gram), device=gram.device)
        factor, failed = torch.linalg.cholesky_ex(self.correlation + _RHO * identity)
        self.scaled_inverse = identity * (_RHO / (1 + _RHO)) if failed else torch.cholesky_inverse(factor).mul_(_RHO)

    def solve_weights(
        self, matrix: Tensor, effects: Tensor, block: Block, kept: int | Tensor, rounds: int
    ) -> tuple[Tensor, Tensor]:
        """The sparse matrix and its mask of blocks. `kept` is that mask, or how many blocks to keep."""
        target = matrix * self.input_scale
        sparse, dual, ramp = target, torch.zeros_like(target), max(1, round(_PRUNING_FRACTION * rounds))
        if not isinstance(kept, int):
            mask, weight_mask = kept, expand_block_mask(kept, block, matrix.shape)
        for step in range(max(rounds, 1)):
            dense = target + dual
            if step:
                dense = dense.addmm_(sparse - dual - target, self.scaled_inverse)
            if isinstance(kept, int) and step < ramp:
                scores = compute_block_means(dense.square().mul_(effects[:, None]), block)
                mask = compute_topk_mask(scores, kept + int((scores.numel() - kept) * (1 - (step + 1) / ramp) ** 3))
                weight_mask = expand_block_mask(mask, block, matrix.shape)
            sparse = dense * weight_mask
            dual = dense.sub_(sparse)
        return sparse / self.input_scale, mask

    def compute_errors(self, difference: Tensor) -> Tensor:
        """The mean squared error that a change of the matrix causes in each output."""
        difference = difference * self.input_scale
        return (difference @ self.correlation * difference).sum(1).clamp(min=0)
