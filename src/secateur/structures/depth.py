"""Removing whole layers."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from torch import nn

from secateur.checkpoint.history import apply_cuts
from secateur.core.errors import ModelError
from secateur.cost.counts import Shrinkage
from secateur.graph.layer_cuts import LayerCut, find_config_entries
from secateur.graph.removable_layers import bypass_blocks, find_removable_blocks
from secateur.graph.stacks import has_prefix
from secateur.structures.protocol import Candidate, extend_section
from secateur.structures.trials import Trials


def _restore_name(old_names: Sequence[dict[str, str]], name: str) -> str:
    for names in old_names:
        child = next((child for child in names if f"{name}.".startswith(f"{child}.")), None)
        name = name if child is None else names[child] + name.removeprefix(child)
    return name


class DepthReduction:
    """Each level removes the block that adds the least divergence to those removed before it.

    An earlier measurement counts as a lower bound, so only the most promising blocks are measured again.
    """

    def __init__(self, trials: Trials) -> None:
        self._trials, self._dense, context = trials, trials.dense, trials.context
        blocks = find_removable_blocks(context.graph)
        if not blocks:
            raise ModelError(
                "structure='depth' needs a list of repeated blocks, each of which adds to its input, and this "
                f"{type(self._dense).__name__} has none."
            )
        self._queue = sorted(
            (-math.inf, -1, block) for block in blocks if not has_prefix(context.kept_tensor_names, [block])
        )
        """Each block's increase in the loss, and the level at which that was measured."""
        self._removed: list[str] = []
        self._losses = [0.0]
        self._find_entries = cache(partial(find_config_entries, self._dense))

    def _create_cuts(self, blocks: Sequence[str]) -> list[LayerCut]:
        cuts = []
        for stack in sorted({block.rpartition(".")[0] for block in blocks}, key=lambda name: (-len(name), name)):
            keys = list(self._dense.get_submodule(stack)._modules)
            kept = [index for index, key in enumerate(keys) if f"{stack}.{key}".removeprefix(".") not in blocks]
            cuts.append(LayerCut(stack, len(keys), kept, self._find_entries(stack)))
        return cuts

    def _remove_blocks(self, blocks: Sequence[str]) -> nn.Module | None:
        model = self._dense
        for cut in self._create_cuts(blocks):
            if not cut.kept:
                return None
            model = cut.apply_to(model)
        return model

    def _add_level(self) -> None:
        level, deferred = len(self._removed), list[tuple[float, int, str]]()
        while self._queue:
            increase, measured_level, block = heapq.heappop(self._queue)
            if (model := self._remove_blocks(blocks := [*self._removed, block])) is None:
                continue
            if measured_level < level:
                if (loss := self._trials.measure_divergence(model)) < math.inf:
                    heapq.heappush(self._queue, (loss - self._losses[-1], level, block))
            elif self._trials.verify_model(model, bypass_blocks(self._dense, blocks)):
                self._removed, self._losses = blocks, [*self._losses, self._losses[-1] + increase]
                self._queue = sorted(self._queue + deferred)
                return
            else:  # it may become removable, as the last of a repeating pattern of layers does
                deferred.append((increase, level, block))

    def measure_loss(self, level: int) -> float | None:
        while len(self._losses) <= level and self._queue:
            self._add_level()
        return max(self._losses[: level + 1]) if level < len(self._losses) else None

    def get_shrinkage(self, level: int) -> Shrinkage:
        return Shrinkage(self._removed[:level])

    def apply_level(self, candidate: Candidate, level: int) -> Candidate:
        blocks, model, old_names = self._removed[:level], candidate.model, list[dict[str, str]]()
        for cut in self._create_cuts(blocks):
            old_names.insert(0, {new: old for old, new in cut.map_children(model).items() if new})
            model = apply_cuts(model, [cut])
        removals = replace(candidate.removals, modules=blocks, rename=partial(_restore_name, old_names))
        widths = candidate.widths.copy()
        widths[self._trials.context.graph.find_inner_groups(blocks)] = 0
        names = [name for name, _ in self._dense.named_modules() if name in blocks]
        sections = extend_section(candidate, "removed", layers=names)
        return replace(candidate, model=model, removals=removals, widths=widths, sections=sections)
