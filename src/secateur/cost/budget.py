"""The user's budgets, as limits on costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from secateur.core.errors import BudgetError
from secateur.cost.counts import Cost, FloatArray
from secateur.graph.units import IntArray

SIZE_UNITS = {"macs": "MACs", "params": "parameters", "bytes": "bytes"}
LATENCY_COSTS = {"latency", "decode"}
"""The costs that are measured: a forward pass, and one step of a language model's decoding."""
_PHASES = {"prefill": "latency", "decode": "decode"}


def check_budgets(**requested: float | None) -> dict[str, float]:
    """The budgets that were given, by the name of their cost."""
    budgets = {name: value for name, value in requested.items() if value is not None}
    for name, value in budgets.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
            raise BudgetError(
                f"max_{name}={value!r} is out of range. Give the fraction to keep, above 0 and up to 1.0, "
                f"or a number of {SIZE_UNITS[name]}."
            )
        if isinstance(value, Integral) and value == 1:
            raise BudgetError(f"max_{name}=1 is ambiguous. Write 1.0 to keep everything.")
    return {name: float(value) for name, value in budgets.items()}


def to_absolute_limit(budget: float, dense: float) -> float:
    return budget * dense if budget <= 1 else budget


@dataclass(frozen=True)
class SpeedLimit:
    min_speedup: float | None = None
    max_latency_ms: float | None = None

    def compute_limit_ms(self, dense_ms: float) -> float:
        return min(dense_ms / self.min_speedup if self.min_speedup else math.inf, self.max_latency_ms or math.inf)

    def __str__(self) -> str:
        return " with ".join(f"{name}={value:g}" for name, value in vars(self).items() if value)


def check_speeds(**requested: float | Mapping[str, float] | None) -> dict[str, SpeedLimit]:
    """The budgets on speed, by the name of their cost. A plain number is for a forward pass, or prefill."""
    limits: dict[str, dict[str, float]] = {}
    for keyword, budget in requested.items():
        phases = budget if isinstance(budget, Mapping) else {} if budget is None else {"prefill": budget}
        for phase, value in phases.items():
            if phase not in _PHASES:
                raise BudgetError(f"{keyword} names the phase {phase!r}, which is neither 'prefill' nor 'decode'.")
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
                raise BudgetError(f"{keyword}={value!r} must be a number above 0.")
            if keyword == "min_speedup" and value < 1:
                raise BudgetError(f"min_speedup={value!r} is a slow-down. Write 2.0 for twice as fast.")
            limits.setdefault(_PHASES[phase], {})[keyword] = float(value)
    return {name: SpeedLimit(**keywords) for name, keywords in limits.items()}


@dataclass(frozen=True)
class Limit:
    name: str
    cost: Cost
    dense: float
    allowed: float


class Budget:
    def __init__(self, requested: Mapping[str, float], costs: Mapping[str, Cost], sizes: ArrayLike) -> None:
        self.limits = []
        for name, value in requested.items():
            cost = costs[name]
            dense = float(cost(sizes))
            self.limits.append(Limit(name, cost, dense or 1.0, to_absolute_limit(value, dense)))

    @property
    def allowed(self) -> dict[str, float]:
        return {limit.name: limit.allowed for limit in self.limits}

    def compute_excess(self, widths: ArrayLike) -> FloatArray:
        """The largest excess over a limit, as a fraction of its dense cost. Zero or less is within budget."""
        return np.stack([(limit.cost(widths) - limit.allowed) / limit.dense for limit in self.limits]).max(axis=0)

    def is_met(self, widths: ArrayLike) -> bool:
        return not self.limits or bool(self.compute_excess(widths) <= 0)

    def compute_marginal_costs(self, widths: IntArray, levels: IntArray) -> FloatArray:
        """The cost increase from moving each group to each of `levels`, with limits weighted by their excess."""
        excess = np.array([float(limit.cost(widths) - limit.allowed) / limit.dense for limit in self.limits])
        weights = excess.clip(min=0) if excess.max() > 0 else excess == excess.max()
        terms = [(w / limit.dense, limit.cost) for w, limit in zip(weights, self.limits, strict=True) if w]
        return np.sum([scale * cost.compute_marginal_costs(widths, levels) for scale, cost in terms], 0)
