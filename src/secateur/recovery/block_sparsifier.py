"""Making one layer block-sparse during least-squares reconstruction."""

from dataclasses import dataclass

from torch import Tensor, nn

from secateur.graph.matrices import Matrix
from secateur.importance.block_pruning import Reconstruction, expand_block_mask
from secateur.sparse.blocks import Block

_ADMM_ROUNDS = 24


@dataclass(eq=False)
class BlockSparsifier:
    matrix: Matrix
    block: Block
    effects: Tensor
    mask: Tensor
    is_mask_final: bool
    """Whether `mask` is final. Otherwise only its count is, and reconstruction picks the blocks."""

    def __call__(self, refitted: Tensor, gram: Tensor) -> Tensor:
        """Return the sparse matrix closest to `refitted`. Both, and `gram`, are in feature order."""
        kept = self.mask if self.is_mask_final else int(self.mask.sum())
        solver, effects = Reconstruction(self.matrix.reorder_gram(gram)), self.effects.to(gram.device)
        rows = self.matrix.from_features(refitted)
        sparse, self.mask = solver.solve_weights(rows, effects, self.block, kept, _ADMM_ROUNDS)
        return self.matrix.to_features(sparse)

    def zero_pruned_blocks(self, model: nn.Module) -> None:
        weight = model.get_parameter(f"{self.matrix.module}.weight")
        kept = self.matrix.to_features(expand_block_mask(self.mask, self.block, self.matrix.shape))
        weight.data.mul_(self.matrix.layer.to_weight(kept[None]))
