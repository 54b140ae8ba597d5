"""The `weight` of a block-sparse layer, for model code that reads it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from secateur.core.errors import SecateurError

_PROPERTIES = {"dtype", "device", "shape", "ndim", "is_cuda", "is_cpu", "requires_grad"}
_METADATA_ACCESSORS = _PROPERTIES | {"size", "dim", "numel", "__len__", "is_floating_point"}
_MUTATING_METHODS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class LazyWeight(Tensor):
    """Stores its shape, dtype and device, and unpacks the layer's current blocks for any other use.

    Models such as T5 read `weight.dtype` in every call, which must not allocate a dense matrix.
    """

    unpack: Callable[[], Tensor]
    linear: Callable[..., Tensor] | None = None
    """Replaces `F.linear`, in models that apply a layer's weight without calling the layer."""

    @staticmethod
    def __new__(cls: Any, unpack: Callable[[], Tensor], shape: Sequence[int], template: Tensor) -> Any:
        weight: Any = Tensor._make_wrapper_subclass(
            cls, shape, dtype=template.dtype, device=template.device, requires_grad=template.requires_grad
        )
        weight.unpack = unpack
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__, kwargs or {}
        if name in _METADATA_ACCESSORS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in ("data", "detach"):
            template = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            return cls(lambda: args[0].unpack().detach(), args[0].shape, template)
        if func is F.linear:
            arguments = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            x, weight, bias = arguments["input"], arguments["weight"], arguments.get("bias")
            if isinstance(weight, cls) and weight.linear and (bias is None or bias.shape == weight.shape[:1]):
                return weight.linear(x, bias)
        is_in_place = name in _MUTATING_METHODS or (name.endswith("_") and not name.endswith("__"))
        mutated = tree_leaves([(args or list(kwargs.values()))[:1] if is_in_place else [], kwargs.get("out")])
        if any(isinstance(tensor, cls) for tensor in mutated):
            raise SecateurError("A block-sparse layer's weight is read-only. Change its `values`, or densify it.")
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.unpack(), (args, kwargs or {}))
        return func(*args, **kwargs)
