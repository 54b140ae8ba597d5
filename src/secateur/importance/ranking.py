"""The result of an importance method."""

from dataclasses import dataclass

from secateur.core.schema import register_schema
from secateur.cost.counts import FloatArray


@register_schema("Ranking", "scores curves distances")
@dataclass(frozen=True, eq=False)
class Ranking:
    scores: FloatArray
    """By unit. Within a lane, the units of lowest score are pruned first."""
    curves: list[FloatArray] | None = None
    """For each group, the predicted loss at every width from 0 to its size, on a scale common to all groups."""
    distances: FloatArray | None = None
    """By unit, the raw Minkowski distance. With it, `scores` are also comparable between groups."""
