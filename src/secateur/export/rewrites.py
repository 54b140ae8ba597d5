"""Equivalent forms of operators whose shape inference would add guards that the model does not need."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_or_false
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LAYOUT_SENSITIVE = {functional.linear, functional.conv1d, torch.matmul, Tensor.matmul, Tensor.__matmul__}


def _compute_max_pool_1d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`max_pool1d` specialises on the input's length, and `max_pool2d` does not."""
    options = dict(zip(["kernel_size", "stride", "padding", "dilation", "ceil_mode"], args, strict=False))
    options |= kwargs
    for name, height in {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}.items():
        if value := options.get(name):
            options[name] = height, value if isinstance(value, int) else value[0]
    return functional.max_pool2d(input.unsqueeze(-2), **options).squeeze(-2)


class GuardFreeOperators(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.max_pool1d:
            func = _compute_max_pool_1d
        elif func in _LAYOUT_SENSITIVE and args and not is_contiguous_or_false(args[0]):
            # They test whether `x[:, :n]` is contiguous, which would bound the length of `x` by n.
            args = args[0].clone(memory_format=torch.contiguous_format), *args[1:]
        return func(*args, **(kwargs or {}))
