"""Early rejection of models that cannot be pruned, and handling of model wrappers."""

import copy
from typing import Any

import torch
from torch import nn

from secateur.core.errors import ModelError
from secateur.core.models import get_state

_WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel or torch.compile."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    inner = model.module if isinstance(model, _WRAPPERS) else model._modules.get("_orig_mod")
    return model if inner is None else unwrap_model(inner)


def rewrap_model(wrapped: Any, inner: nn.Module) -> Any:
    """`inner` in the wrappers that `wrapped` has. DistributedDataParallel is left for its ranks to set up."""
    if isinstance(wrapped, nn.DataParallel):
        wrapper = copy.copy(wrapped)
        wrapper._modules = {"module": rewrap_model(wrapped.module, inner)}
        return wrapper
    if "_orig_mod" in wrapped._modules:
        return type(wrapped)(rewrap_model(wrapped._orig_mod, inner), wrapped.dynamo_ctx)
    return inner


def _find_unsupported_reason(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript. Prune the Python model that it was made from"
    if "lora_A" in module._modules or "lora_A" in module._parameters or hasattr(module, "peft_config"):
        return "carries adapters. Merge them first, with merge_and_unload() in PEFT"
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        return "is lazy and has no weights yet. Run the model once first"
    is_quantized = any(
        tensor.is_quantized or tensor.dtype in (torch.int8, torch.uint8) or "torchao" in type(tensor).__module__
        for tensor in module.parameters(recurse=False)
    )
    if is_quantized or ".quantized" in type(module).__module__ or getattr(module, "is_quantized", False) is True:
        return "is quantised. Prune the floating-point model, then quantise the result"
    return ""


def validate_model(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if reason := _find_unsupported_reason(module):
            raise ModelError(f"{f'The module {name!r}' if name else 'The model'} {reason}.")
    if next(model.parameters(), None) is None:
        raise ModelError("The model has no parameters, so there is nothing to prune.")


def find_nonfinite_tensor(model: nn.Module) -> str:
    """The first tensor with a NaN, or parameter with an infinity. Masks kept as buffers hold infinities."""
    for name, tensor in get_state(model).items():
        if tensor.is_floating_point() and tensor.numel():
            bounds = torch.stack(torch.aminmax(tensor.detach()))
            if bounds.isnan().any() or (isinstance(tensor, nn.Parameter) and bounds.isinf().any()):
                return name
    return ""
