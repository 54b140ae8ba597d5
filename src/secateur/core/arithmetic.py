"""Faster arithmetic for calibration and search. Models are timed without it, under the caller's settings."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from secateur.core.models import get_device, get_float_dtype
from secateur.core.settings import use_fp32_precision


def is_slow_dtype(dtype: torch.dtype | None, device: str) -> bool:
    """Whether `device` would emulate this half precision, at many times the cost of float32."""
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return device == "cpu" and (dtype == torch.float16 or (dtype == torch.bfloat16 and not has_bfloat16))


def use_low_precision(model: nn.Module) -> AbstractContextManager[Any]:
    """bfloat16 arithmetic, on a CPU that has it in hardware. A GPU already convolves in TF32."""
    is_cpu_float32 = get_device(model).type == "cpu" and get_float_dtype(model) == torch.float32
    if is_cpu_float32 and torch.cpu._is_avx512_bf16_supported():
        return torch.autocast("cpu", cache_enabled=False)  # the cache would outlive a swap of weights
    return nullcontext()


@contextmanager
def use_fast_matmul() -> Iterator[None]:
    """Matrix products by oneDNN, since MKL leaves AVX-512 unused on AMD processors and takes twice as long.

    Allowing bfloat16 is the public way to ask for oneDNN. Without AMX, that still multiplies in float32.
    """
    is_faster = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    with use_fp32_precision({"mkldnn.matmul": "bf16"}) if is_faster else nullcontext():
        yield
