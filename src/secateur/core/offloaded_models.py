"""Copying the caller's model, which accelerate may have offloaded or spread over several devices."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.errors import ModelError
from secateur.core.mapped_tensors import page_out
from secateur.core.models import copy_model, get_state
from secateur.core.settings import CPU
from secateur.core.streaming import get_streamer, store_tensor

_HOOK_ATTRIBUTES = "_hf_hook", "_old_forward", "hf_device_map"


def _iterate_hooks(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for module in model.modules():
        if hook := vars(module).get("_hf_hook"):
            yield from ((module, part) for part in getattr(hook, "hooks", [hook]))


def is_offloaded(model: nn.Module) -> bool:
    """Whether the weights of `model` are not all on one device."""
    has_offload_hook = any(getattr(hook, "offload", False) for _, hook in _iterate_hooks(model))
    return has_offload_hook or len({parameter.device for parameter in model.parameters()}) > 1


def find_execution_device(model: nn.Module) -> torch.device:
    """The first accelerator that `model` runs on, or else the CPU."""
    names = (getattr(hook, "execution_device", None) for _, hook in _iterate_hooks(model))
    devices = [torch.device(name) for name in names if name is not None] + [p.device for p in model.parameters()]
    return next((device for device in devices if device.type not in ("cpu", "meta")), CPU)


def _locate_weights(model: nn.Module) -> dict[int, tuple[Any, str]]:
    """By the id of each placeholder on the meta device, the mapping that holds its weights, and its key there."""
    return {
        id(tensor): (hook.weights_map, name)
        for module, hook in _iterate_hooks(model)
        if getattr(hook, "offload", False)
        for list_tensors in (module.named_parameters, module.named_buffers)
        for name, tensor in list_tensors(recurse=hook.place_submodules)
        if tensor.is_meta
    }


def _list_broken_ties(model: nn.Module) -> dict[str, str]:
    """accelerate gives a tied weight a separate placeholder each time that it is offloaded."""
    state = get_state(model)
    pairs = getattr(model, "all_tied_weights_keys", {}).items()
    return {target: source for target, source in pairs if {target, source} <= state.keys() and state[target].is_meta}


def copy_onto_device(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy without accelerate's hooks. Under a streamer, its matrices are in files rather than on `device`."""
    locations, ties, state = _locate_weights(model), _list_broken_ties(model), get_state(model)
    # The first parameter tells libraries where to put the inputs.
    anchor = next(model.parameters()) if device.type != "cpu" else None

    def load_tensor(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta and id(tensor) not in locations:
            raise ModelError(f"The model's '{name}' is on the meta device, so it has no weights. Load them first.")
        weights, key = locations.get(id(tensor), ({name: tensor}, name))
        source = weights[key].detach().to(tensor.dtype)
        if not (get_streamer() and isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and tensor is not anchor):
            return source.to(device, copy=True)
        stored = store_tensor(source)
        page_out(source)
        return stored

    tensors = {name: load_tensor(name, tensor) for name, tensor in state.items() if name not in ties}
    hooks = [vars(module)["_hf_hook"] for module in model.modules() if "_hf_hook" in vars(module)]
    copied = copy_model(model, tensors | {target: tensors[source] for target, source in ties.items()}, hooks)
    for target, source in ties.items():
        module_name, _, attribute = target.rpartition(".")
        setattr(copied.get_submodule(module_name), attribute, copied.get_parameter(source))
    for module in copied.modules():
        if "_hf_hook" in vars(module):
            # accelerate also overrides methods on the instance, such as `forward` and `to`.
            overrides = [name for name, value in vars(module).items() if hasattr(value, "__wrapped__")]
            for name in *_HOOK_ATTRIBUTES, *overrides, *vars(module).pop("_accelerate_added_attributes", ()):
                vars(module).pop(name, None)
    return copied
