"""The choices that determine the operators of a quantised graph, and so its speed."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel


class Recipe(BaseModel, frozen=True):
    mode: Literal["dynamic", "static"] = "dynamic"
    """Whether matrix products measure the range of their input at run time. Convolutions are always static."""
    float_layers: tuple[str, ...] = ()
    scaled_tensors: tuple[str, ...] = ()
    """The tensors whose equalisation is worth an added Mul."""

    @classmethod
    def from_details(cls, details: Mapping[str, Any]) -> Recipe:
        return cls.model_validate(details)

    @property
    def is_dynamic(self) -> bool:
        return self.mode == "dynamic"
