"""The recovery that `recover=` selects, for any structure."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import nn

from secateur.context import PruningContext
from secateur.core.arithmetic import use_fast_matmul
from secateur.core.batch import Batch
from secateur.core.batching import take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.graph.layers import LayerKey
from secateur.graph.tape_cache import TapeCache
from secateur.graph.units import BoolArray
from secateur.recovery.batchnorm import adapt_batchnorm
from secateur.recovery.regression import Sparsifier
from secateur.recovery.repair import NO_REMOVALS, Removals, repair_model

_QUICK_DIVISOR, _MIN_QUICK_SAMPLES = 6, 128


def _bind_repair(context: PruningContext) -> partial[None]:
    return partial(
        repair_model, context.graph, seed=context.config.seed, position_weights=lambda: context.position_weights
    )


@use_fast_matmul()
def recover_model(
    context: PruningContext,
    model: nn.Module,
    keep_mask: BoolArray,
    quick: bool = False,
    removals: Removals = NO_REMOVALS,
    sparsifiers: Mapping[LayerKey, Sparsifier] | None = None,
    batches: Sequence[Batch] = (),
) -> None:
    """Recover `model` in place, by default on all of the calibration data."""
    batches = batches or context.calibration.batches
    if quick:
        batches = take_leading_batches(batches, max(_MIN_QUICK_SAMPLES, sum(map(len, batches)) // _QUICK_DIVISOR))
    if context.config.recover == "repair":
        repair = _bind_repair(context)
        journal = None if quick else context.journal
        repair(context.tapes, model, keep_mask, batches, removals=removals, sparsifiers=sparsifiers, journal=journal)
    elif context.config.recover == "bn":
        adapt_batchnorm(model, batches)
        get_distributed_context().broadcast_model_state(model)


@use_fast_matmul()
def repair_from_trained(context: PruningContext, trained: nn.Module, pruned: nn.Module, keep_mask: BoolArray) -> None:
    """Repair `pruned`, which was sliced from `trained`, a trained copy of the dense model."""
    _bind_repair(context)(TapeCache(trained), pruned, keep_mask, context.calibration.batches)
