"""Evolutionary search over block sizes and sparsities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from secateur.core.errors import SecateurError, check_count
from secateur.core.schema import register_schema
from secateur.search.densities import Allocation, DensityAllocator
from secateur.search.evolution import evolve_population
from secateur.sparse.blocks import Block, Shape


@dataclass(frozen=True)
class BlockSearchTuning:
    latency_margin: float = 1.1
    """Smaller blocks lose less but run slower, so a size budget alone allows this multiple of the initial latency."""
    attempts_per_child: int = 8
    """A small search space may have no unseen individual left."""
    mutated_genes: float = 1.5
    step_probability: float = 0.6
    """A mutation changes `mutated_genes` shapes on average, each by a geometric number of sizes."""


_TUNING = BlockSearchTuning()


@register_schema("Blocks", "sizes max_area max_latency survivors offspring generations")
@dataclass(frozen=True, kw_only=True)
class Blocks:
    """Remove blocks of weights, with a block size for each shape of matrix and a sparsity for each matrix.

    Args:
        sizes: Block sizes, as (outputs, inputs). By default, all that the device has kernels for.
        max_area: Sizes of more weights than this are excluded.
        max_latency: Sizes that take over this fraction of the dense latency at 75% sparsity are excluded.
        survivors, offspring, generations: Individuals kept and added per generation, and the number of generations.
    """

    sizes: Sequence[tuple[int, int]] | None = None
    max_area: int | None = None
    max_latency: float = 1.0
    survivors: int = 4
    offspring: int = 8
    generations: int = 24

    def __post_init__(self) -> None:
        for setting, minimum in ("survivors", 1), ("offspring", 1), ("generations", 0):
            check_count(setting, getattr(self, setting), minimum)
        if self.max_area is not None:
            check_count("max_area", self.max_area)
        if not isinstance(self.max_latency, Real) or not 0 < float(self.max_latency) <= 1:
            raise SecateurError(f"max_latency={self.max_latency!r} must be a fraction of the dense latency, up to 1.")
        is_pair_list = isinstance(self.sizes, list | tuple) and all(
            np.shape(size) == (2,) and np.issubdtype(np.array(size).dtype, np.integer) for size in self.sizes
        )
        if self.sizes is not None and not (is_pair_list and self.sizes):
            raise SecateurError(f"sizes={self.sizes!r} must be a list of (outputs, inputs), such as [(4, 1)].")


class BlockSearch:
    """An individual is an index per shape into `candidates`, whose block sizes ascend in area and in speed."""

    def __init__(
        self,
        allocator: DensityAllocator,
        shapes: Sequence[Shape],
        candidates: Mapping[Shape, Sequence[Block]],
        limits: dict[str, float],
    ) -> None:
        self.allocator, self.shapes, self.candidates, self.limits = allocator, shapes, candidates, dict(limits)
        self.max_latency = np.inf
        self.get_allocation = cache(self._allocate_densities)

    def _allocate_densities(self, individual: tuple[int, ...]) -> Allocation:
        blocks = {shape: sizes[i] for (shape, sizes), i in zip(self.candidates.items(), individual, strict=True)}
        return self.allocator.allocate_densities([blocks[shape] for shape in self.shapes], self.limits)

    def _compute_fitness(self, individuals: Sequence[tuple[int, ...]]) -> list[float]:
        """Individuals over the budget rank last, in order of their excess."""
        allocations = map(self.get_allocation, individuals)
        excesses = ((max(item.excess, item.costs["latency"] / self.max_latency - 1), item.loss) for item in allocations)
        return [-excess if excess > 0 else 1 / (loss + 1e-30) for excess, loss in excesses]

    def solve_allocation(self, settings: Blocks, seed: int) -> tuple[Allocation, list[dict[str, Any]]]:
        generator = np.random.default_rng(seed)
        initial = tuple(len(blocks) - 1 for blocks in self.candidates.values())
        if not self.limits.keys() & {"latency", "decode"}:
            self.max_latency = _TUNING.latency_margin * self.get_allocation(initial).costs["latency"]

        def create_offspring(parents: Sequence[tuple[int, ...]], seen: set[tuple[int, ...]]) -> list[tuple[int, ...]]:
            children: dict[tuple[int, ...], None] = {}
            for _ in range(_TUNING.attempts_per_child * settings.offspring):
                parent = np.array(parents[int(generator.integers(len(parents)))])
                is_mutated = generator.random(len(parent)) < _TUNING.mutated_genes / len(parent)
                steps = is_mutated * generator.geometric(_TUNING.step_probability, len(parent))
                if (child := tuple((parent - steps).clip(min=0).tolist())) not in seen:
                    children[child] = None
            return list(children)[: settings.offspring]

        history = []
        generations = evolve_population([initial], create_offspring, self._compute_fitness, settings.survivors)
        for index, generation in enumerate(islice(generations, settings.generations + 1)):
            best = self.get_allocation(generation.survivors[0])
            entry = {"best": best.loss, "latency_ms": best.costs["latency"], "evaluations": generation.evaluations}
            history.append({"generation": index, **entry})
        return best, history
