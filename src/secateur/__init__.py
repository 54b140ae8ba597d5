"""Secateur prunes a PyTorch model to a budget in one call."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from secateur.api import inspect, profile, prune, sweep
    from secateur.checkpoint.io import load, save
    from secateur.core.errors import BudgetError, CheckpointError, DataError, ModelError, SecateurError
    from secateur.graph.rules import register_rule
    from secateur.importance.minkowski import Minkowski
    from secateur.pipeline.sparsity_training import SparsityTraining
    from secateur.pipeline.sweep import Sweep
    from secateur.recovery.settings import Training
    from secateur.report.records import Inspection, Report
    from secateur.result import Result
    from secateur.search.blocks import Blocks
    from secateur.search.curve import Curve
    from secateur.search.genetic import Genetic
    from secateur.search.threshold import Threshold
    from secateur.search.width_grids import Channels
    from secateur.sparse.layers import densify

# Imported on first use, so that `secateur --help` does not wait for PyTorch.
_EXPORTS_BY_MODULE = {
    "api": "inspect profile prune sweep",
    "checkpoint.io": "load save",
    "core.errors": "BudgetError CheckpointError DataError ModelError SecateurError",
    "graph.rules": "register_rule",
    "importance.minkowski": "Minkowski",
    "pipeline.sparsity_training": "SparsityTraining",
    "pipeline.sweep": "Sweep",
    "recovery.settings": "Training",
    "report.records": "Inspection Report",
    "result": "Result",
    "search.blocks": "Blocks",
    "search.curve": "Curve",
    "search.genetic": "Genetic",
    "search.width_grids": "Channels",
    "search.threshold": "Threshold",
    "sparse.layers": "densify",
}

__all__ = [
    "Blocks",
    "BudgetError",
    "Channels",
    "CheckpointError",
    "Curve",
    "DataError",
    "Genetic",
    "Inspection",
    "Minkowski",
    "ModelError",
    "Report",
    "Result",
    "SecateurError",
    "SparsityTraining",
    "Sweep",
    "Threshold",
    "Training",
    "densify",
    "inspect",
    "load",
    "profile",
    "prune",
    "register_rule",
    "save",
    "sweep",
]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names.split():
            return getattr(import_module(f"secateur.{module}"), name)
    raise AttributeError(f"module 'secateur' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
