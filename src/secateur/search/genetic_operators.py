"""The genetic operators on vectors of pruning ratios."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from secateur.cost.counts import FloatArray
from secateur.search.problem import Problem
from secateur.search.rescale import MAX_BUDGET_SLACK, rescale_widths

type Widths = tuple[int, ...]


@dataclass(frozen=True)
class GeneticTuning:
    gamma_shape: float = 4.0
    """The ratios then vary by half their mean, which keeps individuals near the uniform one."""
    diverse_gamma_shape: float = 1.5
    """For fitness selection, where similar individuals would differ mostly by the noise of training."""
    max_ratio: float = 0.95
    """The Gamma distribution is unbounded, and a pruning ratio must be below 1."""
    min_relative_ratio: float = 0.1
    """Of the target ratio. Mutation multiplies, so it could never change a ratio of zero."""
    attempts_per_individual: int = 8
    """A small search space may have no unseen individual left."""


_TUNING = GeneticTuning()


def select_problem(problems: Sequence[Problem]) -> Problem:
    """The coarsest alignment at which a typical step is small enough for individuals to differ within a budget."""
    for problem in problems:
        next_widths = np.array([[levels[max(len(levels) - 2, 0)]] for levels in problem.width_grid])
        dense, limits = problem.dense_widths, problem.budget.limits
        steps = [-limit.cost.compute_marginal_costs(dense, next_widths) / limit.dense for limit in limits]
        if np.median(np.max(steps, 0)) <= MAX_BUDGET_SLACK:
            break
    return problem


class GeneticOperators:
    """Draws, crosses and mutates vectors of pruning ratios, and rescales each to the budget."""

    def __init__(self, problem: Problem, mutation: float, seed: Sequence[int]) -> None:
        self.problem, self.mutation, self.generator = problem, mutation, np.random.default_rng(seed)
        self.sizes = problem.dense_widths
        self.slack = max(MAX_BUDGET_SLACK, problem.compute_slack(rescale_widths(problem, np.ones(len(self.sizes)))))
        self.target_ratio = max(1e-3, *(1 - limit.allowed / limit.dense for limit in problem.budget.limits))

    def _compute_ratios(self, widths: Widths) -> FloatArray:
        return (1 - np.array(widths) / self.sizes).clip(min=_TUNING.min_relative_ratio * self.target_ratio)

    def _draw_gaussian(self) -> FloatArray:
        return self.generator.normal(0.5, 0.25, len(self.sizes)).clip(1e-3, 1 - 1e-3)

    def draw_individual(self, shape: float = _TUNING.gamma_shape) -> FloatArray:
        return self.generator.gamma(shape, self.target_ratio / shape, len(self.sizes))

    def draw_diverse_individual(self) -> FloatArray:
        return self.draw_individual(_TUNING.diverse_gamma_shape)

    def cross_individuals(self, first: Widths, second: Widths) -> FloatArray:
        a, b = self._draw_gaussian(), self._draw_gaussian()
        return (a * self._compute_ratios(first) + b * self._compute_ratios(second)) / (a + b)

    def mutate_individual(self, parent: Widths) -> FloatArray:
        return self._compute_ratios(parent) * (1 + self.mutation * (2 * self._draw_gaussian() - 1))

    def draw_unseen(self, draw_ratios: Callable[[], FloatArray], count: int, seen: set[Widths]) -> list[Widths]:
        """Up to `count` individuals that are not in `seen`. They are added to `seen`."""
        individuals: list[Widths] = []
        for _ in range(count * _TUNING.attempts_per_individual):
            rescaled = rescale_widths(self.problem, draw_ratios().clip(max=_TUNING.max_ratio))
            if (widths := tuple(rescaled.tolist())) not in seen and self.problem.compute_slack(rescaled) <= self.slack:
                seen.add(widths)
                individuals.append(widths)
            if len(individuals) == count:
                break
        return individuals

    def create_offspring(self, parents: Sequence[Widths], count: int, seen: set[Widths]) -> list[Widths]:
        def draw_parents(size: int) -> list[Widths]:
            return [parents[i] for i in self.generator.choice(len(parents), size, replace=size > len(parents))]

        crossed = self.draw_unseen(lambda: self.cross_individuals(*draw_parents(2)), count, seen)
        return crossed + self.draw_unseen(lambda: self.mutate_individual(*draw_parents(1)), count, seen)
