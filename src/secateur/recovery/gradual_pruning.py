"""Slicing a model after variable-weight training has driven its least important channels to zero."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward, take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.core.models import get_state
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.surgery import restore_shape, slice_tensor
from secateur.graph.units import BoolArray
from secateur.recovery.penalties import VariableWeightPenalty
from secateur.tasks.metrics import compute_divergence

type Repair = Callable[[nn.Module, nn.Module, BoolArray], None]
"""`(dense, pruned, keep_mask)`: refits the pruned model in place."""
_CHECK_SAMPLE_COUNT = 64
_MAX_DIVERGENCE = 1e-3


def compute_repair_shift(
    graph: DependencyGraph, repair: Repair, model: nn.Module, keep_mask: BoolArray
) -> dict[str, Tensor]:
    """Return the change that `repair` would make to each tensor of `model`, if it were pruned to `keep_mask`."""
    cut = graph.create_cut(keep_mask)
    pruned, shifts = cut.apply_to(model), {}
    repair(model, pruned, keep_mask)
    for (name, dense), refitted in zip(get_state(model).items(), get_state(pruned).values(), strict=True):
        kept = cut.kept.get(name, {})
        if dense.is_floating_point() and (shift := (refitted - slice_tensor(dense, kept)).detach().nan_to_num(0)).any():
            shifts[name] = restore_shape(shift, tuple(dense.shape), kept)
    return shifts


def slice_zeroed_model(
    penalty: VariableWeightPenalty, batches: Sequence[Batch], repair: Repair
) -> tuple[nn.Module, float]:
    """Return the pruned model, and its divergence from `penalty.model`, whose pruned channels are zero."""
    graph, model, subset = penalty.graph, penalty.model, take_leading_batches(batches, _CHECK_SAMPLE_COUNT)
    suspend_hooks = penalty.norms.remove_hooks if penalty.norms else nullcontext
    with suspend_hooks():
        pruned = graph.create_cut(penalty.keep_mask).apply_to(model)
    dense_outputs = [run_forward(model, batch) for batch in subset]

    def measure_divergence() -> float:
        pairs = zip(subset, dense_outputs, strict=True)
        return max(float(compute_divergence(run_forward(pruned, batch), dense, batch)) for batch, dense in pairs)

    # A mean or norm computed inline in a larger module still counted the channels that were zero.
    if get_distributed_context().run_on_main_rank(measure_divergence) > _MAX_DIVERGENCE:
        with suspend_hooks():
            repair(model, pruned, penalty.keep_mask)
    return pruned, measure_divergence()
