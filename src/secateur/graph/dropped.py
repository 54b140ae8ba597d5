"""The placeholder for a module of a dropped branch."""

from typing import Any

import torch
from torch import Tensor, nn


class Dropped(nn.Module):
    """Returns zeros in the shape of its first input, plus `constant` if that is set.

    `constant` broadcasts, so it is (channels,) for tokens and (channels, 1, 1) for images. With `items`, the
    result comes first in a tuple of that length, and the rest are None.
    """

    constant: Tensor | None

    def __init__(self, items: int = 0, constant: Tensor | None = None) -> None:
        super().__init__()
        self.items = items
        self.register_buffer("constant", constant)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = (item for item in (*args, *kwargs.values()) if isinstance(item, Tensor))
        result = torch.zeros_like(next(item for item in tensors if item.is_floating_point()))
        if self.constant is not None:
            result = result + self.constant
        return (result, *[None] * (self.items - 1)) if self.items else result


def replace_module(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Replace `old` by `new` under every name that it has in `model`."""
    new.training = old.training
    for parent in list(model.modules()):
        parent._modules.update({name: new for name, child in parent._modules.items() if child is old})
