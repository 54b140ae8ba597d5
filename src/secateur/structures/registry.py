"""The pruner for each value of `structure`."""

from collections.abc import Callable

from secateur.context import PruningContext
from secateur.search.blocks import Blocks
from secateur.search.width_grids import Channels
from secateur.structures.blocks import BlockPruner, build_block_cost_model
from secateur.structures.branches import BranchPruner
from secateur.structures.channels import ChannelPruner
from secateur.structures.composite import CompositePruner
from secateur.structures.depth import DepthReduction
from secateur.structures.experts import ExpertReduction
from secateur.structures.joint import JointPruner
from secateur.structures.protocol import Pruner, Reduction
from secateur.structures.trials import Trials
from secateur.structures.vocabulary import VocabularyReduction


def _create_mixed_pruner(context: PruningContext) -> Pruner:
    channels = ChannelPruner.from_context(context)
    floor_costs, cost_model = channels.space.compute_costs(channels.space.floor_widths), build_block_cost_model(context)
    return CompositePruner(context, BranchPruner(channels), floor_costs, cost_model)


PRUNERS: dict[tuple[type, ...], Callable[[PruningContext], Pruner]] = {
    (Channels,): ChannelPruner.from_context,
    (Blocks,): lambda context: BlockPruner(context, build_block_cost_model(context)),
    (Channels, Blocks): _create_mixed_pruner,
}


_REDUCTIONS: dict[str, Callable[[Trials], Reduction]] = {
    "experts": ExpertReduction,
    "vocabulary": VocabularyReduction,
    "depth": DepthReduction,
}
"""In the order in which they are applied. Removing layers renames modules, so it comes last."""


def create_pruner(context: PruningContext) -> Pruner:
    if not context.config.reductions:
        return PRUNERS[tuple(map(type, context.config.structures))](context)
    trials = Trials(context)
    reductions = [create(trials) for name, create in _REDUCTIONS.items() if name in context.config.reductions]
    return JointPruner(ChannelPruner.from_context(context), reductions, trials)
