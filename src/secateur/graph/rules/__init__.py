"""The label propagation rule of each operator family. Importing a module registers its rules."""

# ruff: noqa: F401
from secateur.graph.rules import attention, contract, elementwise, experts, indexing, recurrent, reduce, shape, split
from secateur.graph.rules.registry import get_rule, has_rule, register_rule

__all__ = ["get_rule", "has_rule", "register_rule"]
