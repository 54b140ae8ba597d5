"""Bringing the caller's model into a run: as a copy in memory or, if it is large, streamed from files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from secateur.config import PruneConfig
from secateur.core.arithmetic import is_slow_dtype
from secateur.core.distributed import resolve_local_device
from secateur.core.errors import ModelError, SecateurError, describe_error
from secateur.core.files import get_cache_directory
from secateur.core.model_validation import find_nonfinite_tensor, rewrap_model, unwrap_model, validate_model
from secateur.core.models import get_device, move_model
from secateur.core.offloaded_models import copy_onto_device, find_execution_device, is_offloaded
from secateur.core.settings import CPU
from secateur.core.streaming import WeightStreamer, get_streamer, stream_weights
from secateur.sparse.layers import BlockSparse
from secateur.tasks.causal_lm import CausalLMTask

_MIN_STREAMED_PARAMETERS = 400_000_000
_COPY_COUNT = 3
"""Of the weights, besides the caller's, that a run in memory can hold at once."""


def should_stream(model: nn.Module, config: PruneConfig) -> bool:
    if not config.can_stream or any(map(nn.parameter.is_lazy, model.parameters())):
        return False
    if is_offloaded(model):
        return True
    parameters, device = list(model.parameters()), get_device(model)
    if sum(map(torch.numel, parameters)) < _MIN_STREAMED_PARAMETERS or not CausalLMTask().matches_model(model):
        return False
    required_bytes = _COPY_COUNT * sum(parameter.nbytes for parameter in parameters)
    return device.type != "cuda" or torch.cuda.mem_get_info(device)[0] < required_bytes


def get_scratch_directory(config: PruneConfig) -> Path:
    """Not the temporary directory, which is often in memory."""
    return get_cache_directory() if config.workdir is None else Path(config.workdir).expanduser()


def _resolve_device(model: nn.Module, config: PruneConfig) -> torch.device:
    device = resolve_local_device(config.device)
    return find_execution_device(model) if device is None else get_device(move_model(nn.PReLU(), device))


@contextmanager
def stream_if_large(model: nn.Module, config: PruneConfig) -> Iterator[None]:
    if not should_stream(model := unwrap_model(model), config):
        yield
        return
    device = _resolve_device(model, config)
    slow_dtypes = frozenset(dtype for dtype in (torch.float16, torch.bfloat16) if is_slow_dtype(dtype, device.type))
    with stream_weights(WeightStreamer(device, get_scratch_directory(config), slow_dtypes)):
        yield


def copy_source_model(model: nn.Module, config: PruneConfig) -> nn.Module:
    validate_model(model := unwrap_model(model))
    if any(isinstance(module, BlockSparse) for module in model.modules()):
        raise ModelError("The model is block-sparse already. Prune secateur.densify(model) instead.")
    try:
        copy = copy_onto_device(model, device := _resolve_device(model, config))
    except SecateurError:
        raise
    except Exception as error:
        raise ModelError(f"The model cannot be copied with copy.deepcopy: {describe_error(error)}") from error
    if name := find_nonfinite_tensor(copy):
        raise ModelError(f"The model's '{name}' contains NaN or infinity.")
    return copy if get_streamer() else copy.to(device)  # which also flattens the weights of recurrent layers


def restore_placement(source: nn.Module, pruned: nn.Module) -> nn.Module:
    """`pruned` on the device of `source` and in its wrappers. One that may not fit there stays on the CPU."""
    is_large = get_streamer() is not None or is_offloaded(source)
    return rewrap_model(source, pruned.to(CPU if is_large else get_device(source)))
