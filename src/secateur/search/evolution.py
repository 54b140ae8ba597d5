"""An elitist evolutionary loop, over any kind of individual."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Generation[Individual: Hashable]:
    survivors: list[Individual]
    """Best first."""
    fitness: list[float]
    evaluations: int


def evolve_population[Individual: Hashable](
    population: Sequence[Individual],
    create_offspring: Callable[[Sequence[Individual], set[Individual]], Sequence[Individual]],
    score: Callable[[Sequence[Individual]], Sequence[float]],
    survivors: int,
) -> Iterator[Generation[Individual]]:
    """Yield the survivors of `population`, then those of each generation of survivors and their offspring.

    `create_offspring` gets the survivors and every individual scored so far. The older individual wins a tie.
    """
    fitness: dict[Individual, float] = {}
    while True:
        unscored = [individual for individual in dict.fromkeys(population) if individual not in fitness]
        fitness.update(zip(unscored, score(unscored), strict=True))
        best = sorted(dict.fromkeys(population), key=lambda individual: -fitness[individual])[:survivors]
        yield Generation(best, [fitness[individual] for individual in best], len(fitness))
        population = [*best, *create_offspring(best, set(fitness))]
