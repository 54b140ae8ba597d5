"""Genetic search over width vectors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from secateur.calibration.dataset import CalibrationSet
from secateur.core.batch import Batch
from secateur.core.batching import split_off_scoring_batches, take_leading_batches
from secateur.core.errors import DataError, SecateurError, check_count
from secateur.core.progress import track_progress
from secateur.core.schema import register_schema
from secateur.graph.dependency_graph import DependencyGraph
from secateur.search.auto import Auto
from secateur.search.evolution import evolve_population
from secateur.search.fitness import NAMED_FITNESSES, Fitness, FitnessEvaluator, select_fitness
from secateur.search.genetic_operators import GeneticOperators, select_problem
from secateur.search.problem import Problem, Search, Solution
from secateur.search.subnetworks import SubnetworkRunner
from secateur.search.uniform import Uniform
from secateur.tasks.metrics import get_metric_name

_MAX_OUTPUT_ELEMENTS = 2**27
"""Outputs are stored for every scoring sample, and a language model's are large."""


@register_schema(
    "Genetic",
    "population survivors offspring generations mutation fitness random_start adapt_samples "
    "adapt_steps score_samples reference_lists reference_epochs",
)
@dataclass(frozen=True, kw_only=True)
class Genetic(Search):
    """Evolve width vectors, scoring each on the network itself after a fast recovery.

    Args:
        population, survivors, generations: Individuals at the start and after each selection, and how many selections.
        offspring, mutation: Each generation adds `offspring` crossovers, and as many mutations of strength `mutation`.
        fitness: "divergence", "loss", "accuracy" or `(outputs, labels) -> float` with higher for better. Given
            several, or "select" for all that apply, the one that best predicts the score after training is used.
        random_start: Whether to omit the "auto" and "uniform" solutions from the first population.
        adapt_samples, score_samples: How many samples adapt an individual, and how many others score it.
        adapt_steps: Training steps before the adaptation.
        reference_lists, reference_epochs: How many individuals are trained to select the fitness, and for how long.
    """

    population: int = 24
    survivors: int = 6
    offspring: int = 4
    generations: int = 9
    mutation: float = 0.4
    fitness: Fitness | Sequence[Fitness] = "divergence"
    random_start: bool = False
    adapt_samples: int = 256
    adapt_steps: int = 0
    score_samples: int = 512
    reference_lists: int = 24
    reference_epochs: float = 1.0
    name: ClassVar[str] = "genetic"
    is_slow: ClassVar[bool] = True

    def __post_init__(self) -> None:
        minima = {"population": 2, "survivors": 1, "offspring": 1, "generations": 0, "reference_lists": 3}
        for setting, minimum in (minima | {"adapt_samples": 1, "adapt_steps": 0, "score_samples": 1}).items():
            check_count(setting, getattr(self, setting), minimum)
        if self.survivors > self.population:
            raise SecateurError(f"survivors={self.survivors} cannot exceed population={self.population}.")
        for setting, maximum in ("mutation", 1), ("reference_epochs", 10**6):
            if not isinstance(value := getattr(self, setting), Real) or not 0 < float(value) <= maximum:
                raise SecateurError(f"{setting}={value!r} must be above 0, and at most {maximum}.")
        metrics = self._list_fitnesses(has_labels=True)
        for metric in metrics or [self.fitness]:
            if metric not in NAMED_FITNESSES and not callable(metric):
                raise SecateurError(f"fitness={metric!r} is not one of {NAMED_FITNESSES}, 'select' or a function.")
        if len(set(map(get_metric_name, metrics))) < len(metrics):
            raise SecateurError("The entries of `fitness` need different names. Use def rather than lambda.")

    @property
    def needs_curves(self) -> bool:
        return not self.random_start

    @property
    def validation_samples(self) -> int:
        return self.score_samples

    def check_data(self, graph: DependencyGraph, calibration: CalibrationSet) -> None:
        self.split_samples(graph, calibration)

    def _list_fitnesses(self, has_labels: bool) -> list[Any]:
        if self.fitness == "select":
            return [*NAMED_FITNESSES] if has_labels else ["divergence"]
        return [*self.fitness] if isinstance(self.fitness, list | tuple) else [self.fitness]

    def split_samples(
        self, graph: DependencyGraph, calibration: CalibrationSet
    ) -> tuple[list[Batch], list[Batch], list[Fitness]]:
        """The training batches, the scoring batches (`val_data`, or else held out of `data`) and the metrics."""
        training, scoring = calibration.batches, calibration.validation
        if not scoring:
            training, scoring = split_off_scoring_batches(training, self.score_samples)
        trace = graph.trace
        output_elements = sum(math.prod(value.shape) for _, value in trace.tape.results) / len(trace.batch)
        max_samples = int(_MAX_OUTPUT_ELEMENTS / max(output_elements, 1))
        scoring = take_leading_batches(scoring, min(self.score_samples, max_samples))
        has_labels = all(batch.class_labels is not None for batch in scoring)
        metrics = self._list_fitnesses(has_labels)
        if not has_labels and (supervised := set(metrics) & {"accuracy", "loss"}):
            raise DataError(f"fitness={min(supervised)!r} needs class labels, and the data has none. Use 'divergence'.")
        return training, scoring, metrics

    def create_evaluator(self, problem: Problem) -> FitnessEvaluator:
        training, scoring, metrics = self.split_samples(problem.graph, problem.calibration)
        adaptation, trainer = take_leading_batches(training, self.adapt_samples), problem.trainer
        runner = SubnetworkRunner(problem.graph, problem.ranking.scores, adaptation, scoring)
        return FitnessEvaluator(runner, metrics, trainer.journal, training, self.adapt_steps, trainer.seed)

    def solve_widths(self, problems: Sequence[Problem]) -> Solution:
        problem = select_problem(problems)
        evaluator = self.create_evaluator(problem)
        selection, search = (GeneticOperators(problem, self.mutation, [problem.trainer.seed, i]) for i in range(2))
        fitness, details = next(iter(evaluator.metrics)), {}
        if self.fitness == "select" or len(evaluator.metrics) > 1:
            references = selection.draw_unseen(selection.draw_diverse_individual, self.reference_lists, set())
            steps = math.ceil(self.reference_epochs * len(evaluator.training_batches))
            fitness, details["selection"] = select_fitness(evaluator, [np.array(row) for row in references], steps)

        baselines: list[Search] = [] if self.random_start else [Auto(), Uniform()]
        initial = [tuple(baseline.solve_widths(problems).widths.tolist()) for baseline in baselines]
        initial += search.draw_unseen(search.draw_individual, self.population - len(initial), set(initial))
        generations = evolve_population(
            initial or [tuple(Uniform().solve_widths(problems).widths.tolist())],
            lambda parents, seen: search.create_offspring(parents, self.offspring, seen),
            lambda rows: [scores[fitness] for scores in evaluator.score_adapted([np.array(row) for row in rows])],
            self.survivors,
        )
        count = self.generations + 1
        history = [
            {
                "generation": index,
                "best": generation.fitness[0],
                "mean": float(np.mean(generation.fitness)),
                "evaluations": generation.evaluations,
                "widths": list(generation.survivors[0]),
            }
            for index, generation in enumerate(track_progress(islice(generations, count), "Evolving widths", count))
        ]
        return Solution(np.array(history[-1]["widths"]), history, {"fitness": fitness, **details})
