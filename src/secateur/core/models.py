"""Copying and running models without side effects on them or on global state."""

import copy
import inspect
import random
import sys
from annotationlib import Format
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from secateur.core.errors import SecateurError, describe_error
from secateur.core.mapped_tensors import page_out, write_mapped
from secateur.core.streaming import copy_tensor


def get_state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied tensor appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def load_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    for name, tensor in get_state(model).items():
        tensor.data.copy_(state[name])


def get_forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Annotations may name what is imported only for type checking, so they are not evaluated."""
    return inspect.signature(model.forward, annotation_format=Format.STRING).parameters


def get_device(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def get_float_dtype(model: nn.Module) -> torch.dtype | None:
    """The dtype that floating-point inputs must have, unless the model mixes several."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else None


def copy_model[Model: nn.Module](
    model: Model, replacements: Mapping[str, Tensor] | None = None, shared: Iterable[object] = ()
) -> Model:
    """A deep copy in which the named tensors are replaced, and `shared` objects are not copied. Ties are kept."""
    memo: dict[int, Any] = {id(item): item for item in shared}
    for name, old in get_state(model).items():
        new = replacements[name].detach() if replacements and name in replacements else copy_tensor(old)
        memo[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    for module in model.modules():
        for value in vars(module).values():
            # Hook-based weight_norm keeps a computed weight, which deepcopy refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def copy_modules[Model: nn.Module](model: Model) -> Model:
    """A copy whose tensors share their storage with those of `model`."""
    return copy_model(model, get_state(model))


def convert_to_float32(model: nn.Module) -> nn.Module:
    """The model, or a copy of it if any of its tensors has another floating-point type."""
    state = {name: t for name, t in get_state(model).items() if t.is_floating_point() and t.dtype != torch.float32}
    return copy_model(model, {name: tensor.float() for name, tensor in state.items()}) if state else model


def cast_model(model: nn.Module, dtype: torch.dtype, directory: Path | None = None) -> None:
    """Convert `model` in place, into files in `directory` if given. Rotary frequencies keep their precision."""
    for parameter in model.parameters():
        if directory and parameter.is_floating_point() and parameter.dtype != dtype:
            source, parameter.data = parameter.data, write_mapped(parameter.to(dtype), directory)
            page_out(source)
    stored = model.state_dict().keys()
    derived = {
        name: buffer for name, buffer in model.named_buffers() if name not in stored and buffer.dtype == torch.float32
    }
    model.to(dtype)
    for name, buffer in derived.items():
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, buffer)


def strip_masks(model: nn.Module) -> dict[str, Tensor]:
    """Fold the masks of `torch.nn.utils.prune` into their weights, in place, and return them by name."""
    masks = {}
    for name, module in model.named_modules():
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                masks[f"{name}.{hook._tensor_name}".lstrip(".")] = getattr(module, f"{hook._tensor_name}_mask")
                prune.remove(module, hook._tensor_name)
    return masks


def move_model[Model: nn.Module](model: Model, device: str | torch.device | None) -> Model:
    try:
        return model if device is None else model.to(torch.device(device))
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise SecateurError(f"device={device!r} cannot be used: {describe_error(error)}") from error


def set_mode(model: nn.Module, training: bool) -> None:
    # Some models drop caches of their weights only when they enter training mode.
    model.train()
    model.train(training)


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed every global generator, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserve_model_state(model: nn.Module, training: bool = False) -> Iterator[None]:
    """Run `model` deterministically, and restore its state on exit: caches, counters and running statistics."""
    attributes = [(module, dict(vars(module))) for module in model.modules()]
    containers = [
        (value, value.copy())
        for _, values in attributes
        for name, value in values.items()
        if type(value) in (dict, OrderedDict, list) and name != "_modules"
    ]
    # A key-value cache would count as an output, and so pin the attention heads.
    configs = [values.get("config") for _, values in attributes]
    cached_configs: list[Any] = [config for config in configs if getattr(config, "use_cache", None) is True]
    try:
        for config in cached_configs:
            config.use_cache = False
        if training:
            clones = {id(buffer): buffer.clone() for buffer in model.buffers()}
            for module, _ in attributes:
                module._buffers.update({name: clones.get(id(b)) for name, b in module._buffers.items()})
        set_mode(model, training)
        # set_stance imports torch._dynamo, which is slow, and unnecessary unless it is already imported.
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with seed_generators(0), eager:
            yield
    finally:
        for config in cached_configs:
            config.use_cache = True
        for container, content in containers:
            container.clear()
            container.update(content) if isinstance(container, dict) else container.extend(content)
        for module, values in attributes:
            vars(module).clear()
            vars(module).update(values)
