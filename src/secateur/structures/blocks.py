"""Removing blocks of weights to meet a budget."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from secateur.context import PruningContext
from secateur.core.batching import run_forward
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import BudgetError, ModelError
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.models import copy_model
from secateur.core.schema import from_record, to_record
from secateur.cost.budget import LATENCY_COSTS, SIZE_UNITS, to_absolute_limit
from secateur.graph.matrices import Matrix, find_matrices
from secateur.graph.tape_cache import TapeCache
from secateur.importance.block_losses import MatrixLosses, compute_weight_scores, measure_losses
from secateur.importance.block_pruning import compute_block_means, compute_topk_mask
from secateur.recovery.block_sparsifier import BlockSparsifier
from secateur.search.block_costs import BlockCostModel
from secateur.search.blocks import Blocks, BlockSearch
from secateur.search.densities import Allocation, DensityAllocator
from secateur.search.screening import Screening
from secateur.sparse.layers import get_weight_matrix, sparsify_layer
from secateur.structures.protocol import Candidate, create_dense_candidate
from secateur.structures.recovery import recover_model

_TOLERANCE = 0.2
"""Half precision rounds differently in each kernel, and a deep model magnifies that."""


def _find_prunable_matrices(context: PruningContext, tapes: TapeCache) -> list[Matrix]:
    return [
        matrix
        for matrix in find_matrices(tapes.model, *tapes[context.graph.trace.batch])
        if f"{matrix.module}.weight" not in context.kept_tensor_names
        and get_weight_matrix(tapes.model.get_submodule(matrix.module)) is not None
    ]


def build_block_cost_model(context: PruningContext) -> BlockCostModel:
    """The offline stage: time and screen the block sizes of every prunable matrix."""
    matrices, options = _find_prunable_matrices(context, context.tapes), context.config.get_structure(Blocks)
    if not matrices:
        raise ModelError(
            "The model has no layer that can be block-sparse: a plain Linear, Conv1d or Conv2d module, "
            "without groups, that runs once, and is neither tied nor named by `keep`."
        )
    return BlockCostModel(Screening(options or Blocks(), context.workloads, matrices), context.workloads, matrices)


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockCandidate(Candidate):
    pruner: BlockPruner
    allocation: Allocation


class BlockPruner:
    def __init__(
        self,
        context: PruningContext,
        cost_model: BlockCostModel,
        base: Candidate | None = None,
        base_dense_costs: Mapping[str, float] | None = None,
    ) -> None:
        """Prunes the dense model, or `base` from another pruner whose dense costs are `base_dense_costs`."""
        self.context, self.cost_model = context, cost_model
        unpruned_costs = base_dense_costs or context.space.compute_costs(context.space.dense_widths)
        self.dense_costs = {**unpruned_costs, **cost_model.dense}
        self.base = base or create_dense_candidate(context, self.dense_costs)
        self.tapes = TapeCache(base.model) if base else context.tapes
        self.matrices = [m for m in _find_prunable_matrices(context, self.tapes) if m.module in cost_model.shapes]
        self.candidates = cost_model.screening.select_candidates()
        self.initial_costs = dict(self.base.costs)
        if base is not None:
            for name, dense in cost_model.dense.items():
                remaining = sum(cost_model.compute_matrix_latency(name, matrix) for matrix in self.matrices)
                saved = cost_model.compute_total_latency(name) - remaining
                fraction = name in self.initial_costs and self.initial_costs[name] / unpruned_costs[name]
                self.initial_costs[name] = dense * fraction if fraction else dense - saved

    @cached_property
    def _scores(self) -> dict[Matrix, Tensor]:
        """The weights' importances under the user's metric, if there is one."""
        importance, batches = self.context.importance, self.context.calibration.batches
        return compute_weight_scores(importance.metric, self.matrices, self.tapes, batches) if importance else {}

    @cached_property
    def losses(self) -> list[MatrixLosses]:
        blocks = {matrix: self.candidates[self.cost_model.shapes[matrix.module]] for matrix in self.matrices}
        reconstructs = self.context.config.recover == "repair"
        tag = compute_fingerprint(
            [self.base.keep_mask, self.base.removals.modules, list(blocks.values()), reconstructs]
        )
        if stored := self.context.journal.load_snapshot(f"blocks-{tag[:8]}", tag):
            return [from_record(MatrixLosses, record) for record in stored]
        batches, seed = self.context.calibration.batches, self.context.config.seed
        losses = measure_losses(self.tapes, batches, blocks, self._scores, reconstructs, seed)
        self.context.journal.save_snapshot(f"blocks-{tag[:8]}", tag, list(map(to_record, losses)))
        return losses

    def _run_search(self, limits: dict[str, float], may_be_slower: bool) -> tuple[Allocation, list[dict[str, Any]]]:
        config, list_options = self.context.config, self.cost_model.list_options
        options = [
            {block: list_options(matrix, block, curve, may_be_slower) for block, curve in measured.losses.items()}
            for matrix, measured in zip(self.matrices, self.losses, strict=True)
        ]
        shapes = [self.cost_model.shapes[matrix.module] for matrix in self.matrices]
        search = BlockSearch(DensityAllocator(options, self.initial_costs), shapes, self.candidates, limits)
        return search.solve_allocation(config.get_structure(Blocks) or Blocks(), config.seed)

    def _allocate_within_limits(self, budgets: Mapping[str, float]) -> tuple[Allocation, list[dict[str, Any]]]:
        allowed = {name: to_absolute_limit(value, self.dense_costs[name]) for name, value in budgets.items()}
        # A layer that would be slower stays dense, unless a budget on size cannot be met without it.
        for may_be_slower in False, True:
            allocation, generations = self._run_search(allowed, may_be_slower)
            exceeded = [name for name in allowed.keys() - LATENCY_COSTS if allocation.costs[name] > allowed[name]]
            if not exceeded:
                return allocation, generations
        name = min(exceeded)
        floor = self._run_search({name: 0.0}, True)[0].costs[name]
        raise BudgetError(
            f"max_{name}={budgets[name]:.10g} is out of reach with blocks: the floor is {floor:,.0f} "
            f"{SIZE_UNITS[name]}, {floor / self.dense_costs[name]:.2%} of the model's. Embeddings, attention "
            "and tied or grouped layers stay dense."
        )

    def _create_sparsifiers(self, allocation: Allocation) -> list[BlockSparsifier]:
        sparsifiers, scores = [], self._scores
        rows = zip(self.matrices, self.losses, allocation.blocks, allocation.kept, strict=True)
        for matrix, losses, block, kept_count in rows:
            if kept_count is not None:
                weights = matrix.to_rows(self.base.model.get_parameter(f"{matrix.module}.weight"))
                importance = scores[matrix] if matrix in scores else losses.compute_importance(weights)
                mask = compute_topk_mask(compute_block_means(importance, block), kept_count)
                sparsifiers.append(BlockSparsifier(matrix, block, losses.effects, mask, is_mask_final=matrix in scores))
        return sparsifiers

    def _install_sparse_layers(self, model: nn.Module, sparsifiers: list[BlockSparsifier]) -> nn.Module:
        """Replace the layers of `model` in place, with rank 0's masks, and return it."""
        masks = get_distributed_context().all_gather_object([sparsifier.mask for sparsifier in sparsifiers])[0]
        for sparsifier, mask in zip(sparsifiers, masks, strict=True):
            name = sparsifier.matrix.module
            model.set_submodule(name, sparsify_layer(model.get_submodule(name), sparsifier.block, mask))
        return model

    def propose_candidate(self, limits: Mapping[str, float], warm_start: Candidate | None = None) -> Candidate:
        allocation, generations = self._allocate_within_limits(limits)
        sparsifiers = self._create_sparsifiers(allocation)
        sparse = {sparsifier.matrix: sparsifier for sparsifier in sparsifiers}
        rows = [
            {
                "module": matrix.module,
                "shape": list(matrix.shape),
                "block": list(sparse[matrix].block) if matrix in sparse else None,
                "sparsity": 1 - float(sparse[matrix].mask.float().mean()) if matrix in sparse else 0.0,
            }
            for matrix in self.matrices
        ]
        search = {"name": "blocks", "history": generations, "space": self.cost_model.screening.space}
        if channels := self.base.sections.get("search"):
            search["channels"] = channels
        return BlockCandidate(
            model=self._install_sparse_layers(copy_model(self.base.model), sparsifiers),
            costs=allocation.costs,
            widths=self.base.widths,
            keep_mask=self.base.keep_mask,
            graph=self.base.graph,
            removals=self.base.removals,
            is_minimal=allocation.excess > 0,
            sections={"search": search, "blocks": rows},
            pruner=self,
            allocation=allocation,
        )

    def recover_candidate(self, candidate: Candidate, quick: bool = False) -> Candidate:
        assert isinstance(candidate, BlockCandidate)
        model, sparsifiers = copy_model(self.base.model), self._create_sparsifiers(candidate.allocation)
        recover = partial(recover_model, self.context, model, candidate.keep_mask, quick, candidate.removals)
        repairs = self.context.config.recover == "repair"
        if repairs:
            recover({sparsifier.matrix.key: sparsifier for sparsifier in sparsifiers})
        for sparsifier in sparsifiers:
            sparsifier.zero_pruned_blocks(model)
        if not repairs:
            recover()
        batch = self.context.graph.trace.batch
        expected = batch.select_output(run_forward(model, batch)).float().nan_to_num(0, 0, 0)
        self._install_sparse_layers(model, sparsifiers)
        actual = batch.select_output(run_forward(model, batch)).float().nan_to_num(0, 0, 0)
        if actual.shape == expected.shape and (actual - expected).norm() > _TOLERANCE * expected.norm() + 1e-3:
            raise ModelError("The block-sparse layers do not give the outputs of the dense layers with the same zeros.")
        return replace(candidate, model=model)
