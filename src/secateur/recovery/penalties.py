"""Group-sparsity penalties, λ·Σ‖w_c‖₂, whose strength λ adapts to the sparsity that training reaches."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from secateur.core.errors import check_count
from secateur.core.models import get_device, get_state
from secateur.cost.counts import FloatArray
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.narrowing import NarrowedNorms
from secateur.graph.units import BoolArray, IntArray
from secateur.recovery.groups import UnitWeights


@dataclass(frozen=True)
class PenaltyTuning:
    initial_value: float = 0.3
    """The penalty at the first step, in nats."""
    strength_range: float = 1e4
    """The factor by which λ can grow in half of a run."""
    max_growth: float = 2.0
    """Per update of λ, so that a short run does not overshoot."""
    refresh_count: int = 64
    max_refresh_interval: int = 16
    """In steps. The norms change slowly, so they are cached, and a step costs one product."""
    target_fraction: float = 0.03
    target_duration: float = 0.6
    """R* must fall to `target_fraction` of its initial value within this fraction of the steps."""
    collapse_fraction: float = 0.25
    """Of the initial energy, below which λ falls: too large a λ shrinks all units equally and does not lower R*."""
    selection_shrinkage: float = 0.9
    """The fraction of their norm that the units to prune should lose before the keep mask is fixed."""
    decay_interval: tuple[float, float] = 0.25, 0.4
    """The fractions of the steps at which the keep mask is fixed, and at which the pruned units reach zero."""


_TUNING = PenaltyTuning()


class _GroupPenalty:
    _STATE: ClassVar = {"done": "step_count", "strength": "strength", "pull": "coefficients", "value": "value"}
    """The attribute for each key of `state_dict`. The keys are stored, so they never change."""

    def __init__(self, graph: DependencyGraph, model: nn.Module, steps: int) -> None:
        check_count("steps", steps)
        self.graph, self.model, self.steps, self.step_count = graph, model, steps, 0
        self.weights = UnitWeights(graph, model)
        self.initial_norms = np.sqrt(self.weights.compute_energies())
        self.prunable = graph.units.group_of >= 0
        self.interval = int(np.clip(steps // _TUNING.refresh_count, 1, _TUNING.max_refresh_interval))
        self.growth = min(_TUNING.max_growth, math.exp(math.log(_TUNING.strength_range) * 2 * self.interval / steps))
        self.strength = _TUNING.initial_value / (self.initial_norms[self.prunable].sum() + 1e-30)

    def _update_coefficients(self, penalized: BoolArray, norms: FloatArray) -> None:
        min_norm = 1e-4 * self.initial_norms[self.prunable].mean() if self.prunable.any() else 1
        self.coefficients = self.strength * penalized / np.maximum(norms, min_norm + 1e-30)
        self.value = float(self.strength * norms[penalized].sum())
        self._cache: tuple[Tensor, list[Tensor]] | None = None

    def __call__(self) -> Tensor:
        """The term to add to the loss."""
        device = get_device(self.model)  # a trainer may move the model after the penalty is made
        if self._cache is None or self._cache[0].device != device:
            coefficients = self.weights.broadcast_to_weights(self.coefficients)
            self._cache = torch.tensor(self.value, device=device), coefficients
        return self.weights.compute_quadratic(*self._cache) if self.value else self._cache[0]

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in self._STATE.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[key] for key, name in self._STATE.items()}, _cache=None)


class EqualWeightPenalty(_GroupPenalty):
    """One λ for all units. It rises while R*, from `compute_r_star(energies)`, is above an exponential schedule.

    A fixed λ that is too small for the model would leave R* at its initial value, which would look like convergence.
    """

    ready = finished = False

    def __init__(
        self, graph: DependencyGraph, model: nn.Module, steps: int, compute_r_star: Callable[[FloatArray], float]
    ) -> None:
        super().__init__(graph, model, steps)
        self.compute_r_star, self.initial_r_star = compute_r_star, compute_r_star(self.initial_norms**2)
        self._update_coefficients(self.prunable, self.initial_norms)

    def _compute_target(self, speed: float) -> float:
        progress = min(1, speed * self.step_count / (_TUNING.target_duration * self.steps))
        return self.initial_r_star * _TUNING.target_fraction**progress

    def step(self) -> None:
        self.step_count += 1
        if self.step_count % self.interval:
            return
        norms = np.sqrt(self.weights.compute_energies())
        r_star = self.compute_r_star(norms**2)
        min_energy = _TUNING.collapse_fraction * np.square(self.initial_norms[self.prunable]).sum()
        is_collapsing = np.square(norms[self.prunable]).sum() < min_energy
        self.strength *= self.growth if r_star > self._compute_target(1) and not is_collapsing else self.growth**-0.5
        if r_star > self._compute_target(0.5):
            norms *= self._apply_proximal_step(norms, self._compute_target(0.5))
        self._update_coefficients(self.prunable, norms)

    def _apply_proximal_step(self, norms: FloatArray, target: float) -> FloatArray:
        """Apply the proximal step that lowers R* to `target`, since gradient steps are too slow in a short run.

        Return the factor applied to each unit. The largest unit of each group keeps its norm.
        """
        maxima, groups = np.zeros(len(self.graph.units.groups) + 1), self.graph.units.group_of
        np.maximum.at(maxima, groups, norms)
        ratios = (maxima[groups] + 1e-30) / (norms + 1e-30)

        def compute_factors(threshold: float) -> FloatArray:
            return np.where(self.prunable, (1 - threshold * ratios).clip(min=0) / (1 - threshold), 1)

        thresholds = np.linspace(0, 0.95, 64)
        index = bisect_left(
            thresholds[:-1], True, key=lambda t: self.compute_r_star((norms * compute_factors(t)) ** 2) <= target
        )
        factors = compute_factors(thresholds[index])
        self.weights.scale_weights(self.weights.broadcast_to_weights(factors))
        return factors


class VariableWeightPenalty(_GroupPenalty):
    """Drives the least important units of each group to exactly zero, leaving `widths`.

    At first they are reselected periodically. Then they are fixed and decay to zero, while the other weights move by
    `compute_shift(model, keep_mask)` and normalization layers are narrowed to the kept channels.
    """

    _STATE = _GroupPenalty._STATE | {"alive": "keep_mask", "shift": "shift"}
    finished = False

    def __init__(
        self,
        graph: DependencyGraph,
        model: nn.Module,
        steps: int,
        widths: IntArray,
        scores: FloatArray,
        compute_shift: Callable[[nn.Module, BoolArray], dict[str, Tensor]] | None = None,
        on_select: Callable[[BoolArray], None] | None = None,
    ) -> None:
        super().__init__(graph, model, steps)
        self.widths, self.compute_shift, self.on_select = widths, compute_shift, on_select or (lambda _: None)
        self.freeze_step = max(1, math.floor(_TUNING.decay_interval[0] * steps))
        self.zero_step = max(self.freeze_step, math.floor(_TUNING.decay_interval[1] * steps))
        # Only the rank of a score is used, so a unit that retains its norm can outrank units of similar score.
        self.importance = np.ones(len(scores))
        for lane in (lane for group in graph.units.groups for lane in group.subgroups):
            self.importance[lane] += scores[lane].argsort(kind="stable").argsort() / len(lane)
        self.shift: dict[str, Tensor] = {}
        self.norms: NarrowedNorms | None = None
        self._decay_factors: list[Tensor] = []
        self._select_units(self.initial_norms)

    @property
    def ready(self) -> bool:
        return self.step_count >= self.zero_step

    @property
    def _prune_mask(self) -> BoolArray:
        return np.bincount(self.graph.units.of_label, ~self.keep_mask, len(self.prunable)) > 0

    def _select_units(self, norms: FloatArray) -> None:
        retained = (norms + 1e-30) / (self.initial_norms + 1e-30)
        self.keep_mask = self.graph.units.compute_keep_mask(self.widths, self.importance * retained)
        self.on_select(self.keep_mask)
        prune_mask = self._prune_mask
        target_fraction = 1 - _TUNING.selection_shrinkage * self.step_count / self.freeze_step
        if norms[prune_mask].sum() > self.initial_norms[prune_mask].sum() * target_fraction:
            self.strength *= self.growth
        self._update_coefficients(prune_mask, norms)

    def step(self) -> None:
        self.step_count += 1
        if self.step_count <= self.freeze_step and self.step_count % self.interval == 0:
            self._select_units(np.sqrt(self.weights.compute_energies()))
        if self.step_count == self.freeze_step:
            self.value, self._cache = 0.0, None
            self.shift = self.compute_shift(self.model, self.keep_mask) if self.compute_shift else {}
        if self.step_count >= self.freeze_step:
            self._decay_pruned_units()

    @torch.no_grad()
    def _decay_pruned_units(self) -> None:
        decay_steps, remaining_steps = self.zero_step - self.freeze_step + 1, self.zero_step - self.step_count
        self._narrow_norms()
        if self.shift:
            for name, tensor in get_state(self.model).items():
                if name in self.shift:
                    tensor.add_(self.shift[name].to(tensor), alpha=1 / decay_steps)
        if remaining_steps >= 0 or not self._decay_factors:
            factor = max(remaining_steps, 0) / (max(remaining_steps, 0) + 1)
            self._decay_factors = self.weights.broadcast_to_weights(np.where(self._prune_mask, factor, 1))
        self.weights.scale_weights(self._decay_factors)
        if remaining_steps <= 0:
            self.shift = {}

    def _narrow_norms(self) -> None:
        self.norms = self.norms or NarrowedNorms(self.graph, self.model, self.keep_mask)
        self.norms.blend_fraction = min(
            1, (self.step_count - self.freeze_step + 1) / (self.zero_step - self.freeze_step + 1)
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.on_select(self.keep_mask)
        if self.step_count >= self.freeze_step:
            self._narrow_norms()
