"""Removing experts from every mixture, with their rows in its router."""

from collections import Counter
from dataclasses import replace
from functools import cached_property, reduce
from math import ceil

from torch import Tensor

from secateur.checkpoint.history import apply_cuts
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import ModelError, SecateurError
from secateur.core.models import get_state
from secateur.cost.counts import Shrinkage
from secateur.graph.mixtures import Mixture, create_expert_cuts, find_mixtures, mask_experts
from secateur.graph.stacks import has_prefix
from secateur.importance.experts import measure_expert_importances
from secateur.structures.protocol import Candidate, extend_section
from secateur.structures.trials import Trials, take_tokens

_MAX_LEVELS = 16
_RANKED_TOKENS, _RANKED_SAMPLES = 2**14, 512


class ExpertReduction:
    """Every mixture keeps equally many experts, as configs and runtimes require, and chooses its own."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._dense, context = trials, trials.dense, trials.context
        if not (mixtures := find_mixtures(self._dense, context.graph.trace.tape)):
            raise ModelError(
                f"structure='experts' needs a router that selects among experts, and this {type(self._dense).__name__} "
                "has none."
            )
        ((count, _),) = Counter(mixture.expert_count for mixture in mixtures).most_common(1)
        self._mixtures = [mixture for mixture in mixtures if mixture.expert_count == count]
        if has_prefix(context.kept_tensor_names, [mixture.module for mixture in self._mixtures]):
            raise SecateurError("`keep` names part of a mixture, and structure='experts' must prune all of them alike.")
        group_count, top_k = self._mixtures[0].group_count, max(mixture.top_k for mixture in self._mixtures)
        step = group_count * ceil(count / group_count / _MAX_LEVELS)
        self._counts, self._losses = list(range(count, top_k - 1, -step)), [0.0]

    @cached_property
    def _importances(self) -> list[Tensor]:
        batches = take_tokens(self._trials.context.calibration.batches, _RANKED_TOKENS, _RANKED_SAMPLES)
        return get_distributed_context().run_on_main_rank(
            lambda: list(measure_expert_importances(self._dense, self._mixtures, batches).values())
        )

    def _select_experts(self, level: int) -> dict[Mixture, list[int]]:
        kept = {}
        for mixture, importances in zip(self._mixtures, self._importances, strict=True):
            ranks = importances.view(mixture.group_count, -1).argsort(descending=True, stable=True).argsort()
            kept[mixture] = (ranks.flatten() < self._counts[level] // mixture.group_count).nonzero()[:, 0].tolist()
        return kept

    def measure_loss(self, level: int) -> float | None:
        while len(self._losses) <= level < len(self._counts):
            kept = self._select_experts(len(self._losses))
            model = reduce(lambda model, cut: cut.apply_to(model), create_expert_cuts(self._dense, kept), self._dense)
            if self._trials.verify_model(model, mask_experts(self._dense, kept)):
                self._losses.append(max(self._trials.measure_divergence(model), self._losses[-1]))
            else:
                del self._counts[len(self._losses) :]
        return self._losses[level] if level < len(self._losses) else None

    def get_shrinkage(self, level: int) -> Shrinkage:
        if not level:
            return Shrinkage()
        fractions: dict[str, float] = {}
        for mixture, experts in self._select_experts(level).items():
            fractions |= dict.fromkeys(mixture.tensors, len(experts) / mixture.expert_count)
            for stack in mixture.stacks:
                for index, (key, expert) in enumerate(self._dense.get_submodule(stack).named_children()):
                    fractions |= {f"{stack}.{key}.{name}": float(index in experts) for name in get_state(expert)}
        return Shrinkage(tensors=fractions)

    def apply_level(self, candidate: Candidate, level: int) -> Candidate:
        kept = self._select_experts(level)
        by_tensor = {name: experts for mixture, experts in kept.items() for name in mixture.tensors}
        return replace(
            candidate,
            model=apply_cuts(candidate.model, create_expert_cuts(candidate.model, kept)),
            removals=replace(candidate.removals, experts=by_tensor),
            sections=extend_section(
                candidate, "removed", experts={"before": self._counts[0], "after": self._counts[level]}
            ),
        )
