"""Several candidates in one pass, for a GPU that one small network underutilises.

Candidates differ in shape, so they are stacked as zero-masked dense weights and run under `torch.vmap`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.models import preserve_model_state
from secateur.core.nested import list_tensors, map_tensors
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.reference import zero_removed_indices
from secateur.graph.units import BoolArray, IntArray
from secateur.recovery.batchnorm import adapt_batchnorm
from secateur.search.subnetworks import SubnetworkRunner


class _ScoringModule(nn.Module):
    def __init__(self, model: nn.Module, adaptation: Sequence[Batch], scoring: Sequence[Batch]) -> None:
        super().__init__()
        self.model, self.adaptation, self.scoring = model, adaptation, scoring

    def forward(self) -> list[Tensor]:
        adapt_batchnorm(self.model, self.adaptation)
        with preserve_model_state(self.model):
            return [tensor for batch in self.scoring for tensor in list_tensors(batch.run_model(self.model))]


def is_masking_exact(graph: DependencyGraph) -> bool:
    """Whether zeroed weights act as removed ones: no norm or mean spans a group, and no weight is derived."""
    for link in graph.trace.op_contexts:
        if link.op.family == "weight_norm":
            return False
        for fold in link.reductions:
            with_weights = link.macs and not all(value.from_input for value in link.op.inputs)
            if not with_weights and graph.units.can_cut(link.get_axes(fold.operand)[fold.dim]):
                return False
    return True


def compute_stacked_outputs(runner: SubnetworkRunner, population: Sequence[IntArray]) -> list[list[Any]]:
    """The result of `runner.compute_outputs` for each width vector in `population`."""
    graph = runner.graph
    keep_masks = [graph.units.compute_keep_mask(widths, runner.scores) for widths in population]

    def mask_tensor(name: str, tensor: Tensor, keep_mask: BoolArray) -> Tensor:
        axes = graph.propagator.state[name]
        return zero_removed_indices(tensor.clone(), axes, keep_mask) if isinstance(tensor, nn.Parameter) else tensor

    state = {
        f"model.{name}": torch.stack([mask_tensor(name, tensor, keep_mask) for keep_mask in keep_masks])
        for name, tensor in runner.dense.items()
    }
    module = _ScoringModule(graph.model, runner.adaptation_batches, runner.scoring_batches)
    stacks = torch.vmap(lambda tensors: torch.func.functional_call(module, tensors))(state)

    def select_outputs(index: int) -> list[Any]:
        parts = iter(stacks)
        return map_tensors(lambda _: next(parts)[index], runner.dense_outputs)

    return [select_outputs(index) for index in range(len(population))]
