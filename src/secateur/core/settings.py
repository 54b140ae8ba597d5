"""PyTorch's global settings: fixed for Secateur's own computation, restored for the caller's code."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import islice

import torch

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Settings:
    default_dtype: torch.dtype
    default_device: torch.device
    cudnn_deterministic: bool
    cudnn_benchmark: bool


_INTERNAL_SETTINGS = Settings(torch.float32, CPU, cudnn_deterministic=True, cudnn_benchmark=False)
_caller_settings: ContextVar[Settings | None] = ContextVar("caller_settings", default=None)


def get_settings() -> Settings:
    cudnn = torch.backends.cudnn
    return Settings(
        torch.get_default_dtype(), torch.get_default_device(), cudnn.deterministic, cudnn.benchmark
    )


def _set_flags(settings: Settings) -> None:
    # cudnn.flags() would reset every flag that it is not given, and raises once fp32_precision is set.
    torch.set_default_dtype(settings.default_dtype)
    torch.backends.cudnn.deterministic = settings.cudnn_deterministic
    torch.backends.cudnn.benchmark = settings.cudnn_benchmark


@contextmanager
def use_settings(settings: Settings, caller_settings: Settings | None = None) -> Iterator[None]:
    """Apply `settings`. Inside the block, `use_caller_settings` applies `caller_settings`, if given."""
    previous = get_settings()
    with ExitStack() as stack, _caller_settings.set(caller_settings):
        stack.callback(_set_flags, previous)
        _set_flags(settings)
        # A device context intercepts every torch call, so it is entered only if the device differs.
        if settings.default_device != previous.default_device:
            stack.enter_context(settings.default_device)
        yield


@contextmanager
def use_internal_settings() -> Iterator[None]:
    """Default to float32 and the CPU, and make cuDNN deterministic."""
    with use_settings(_INTERNAL_SETTINGS, _caller_settings.get() or get_settings()):
        yield


@contextmanager
def use_caller_settings() -> Iterator[None]:
    """Undo `use_internal_settings`, for timing."""
    with use_settings(_caller_settings.get() or get_settings()):
        yield


@contextmanager
def use_caller_defaults() -> Iterator[None]:
    """Restore the default dtype and device, which the caller's model, data and callbacks may rely on."""
    with ExitStack() as stack:
        if caller := _caller_settings.get():
            settings = replace(
                _INTERNAL_SETTINGS, default_dtype=caller.default_dtype, default_device=caller.default_device
            )
            if settings != _INTERNAL_SETTINGS:
                stack.enter_context(use_settings(settings))
        yield


def iterate_with_caller_defaults[Item](items: Iterable[Item]) -> Iterator[Item]:
    """A loader creates tensors as it is iterated, as with `torch.randperm` and a generator on a GPU."""
    with use_caller_defaults():
        iterator = iter(items)
    while True:
        with use_caller_defaults():
            next_items = list(islice(iterator, 1))
        if not next_items:
            return
        yield next_items[0]


@contextmanager
def use_fp32_precision(precisions: dict[str, str]) -> Iterator[None]:
    """Set `fp32_precision` by "backend.operator" key. On exit, an inherited value is inherited again."""
    previous = torch.backends._get_fp32_precision_state(*precisions)
    torch.backends._set_fp32_precision_state(precisions)
    try:
        yield
    finally:
        torch.backends._set_fp32_precision_state(previous)


@contextmanager
def use_export_precision() -> Iterator[None]:
    """IEEE float32 on the CPU, as in ONNX Runtime, and cuDNN precisions that torch.export accepts.

    torch.export reads `cudnn.allow_tf32`, which raises unless the per-operator precisions agree with it.
    """
    with ExitStack() as stack:
        keys = "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn", "cuda.conv", "cuda.rnn"
        stack.enter_context(use_fp32_precision(dict.fromkeys(keys, "ieee")))
        if torch.backends._get_fp32_precision_state("cudnn_allow_tf32")["cudnn_allow_tf32"] is not False:
            stack.enter_context(use_fp32_precision({"cuda.conv": "tf32", "cuda.rnn": "tf32"}))
        yield


@use_caller_settings()
def get_kernel_settings(device_type: str) -> list[object]:
    """The caller's settings that select kernels on `device_type`, and so affect latency."""
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    backend = "cuda" if device_type == "cuda" else "mkldnn"
    settings: list[object] = [
        *(torch._C._get_fp32_precision_getter(backend, name) for name in ("matmul", "conv", "rnn")),
        torch.are_deterministic_algorithms_enabled(),
        cuda.flash_sdp_enabled(),  # also selects the CPU's fused attention
    ]
    if device_type != "cuda":
        return [*settings, mkldnn.enabled, mkldnn.deterministic]
    return [
        *settings,
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.matmul.allow_fp16_accumulation,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
    ]
