"""Interleaved latency measurement."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from secateur.core.batch import Batch
from secateur.core.models import get_device, preserve_model_state
from secateur.core.settings import use_caller_settings
from secateur.export.decoding import prepare_decoding_step

type TimedCall = Callable[[], object]
_MAX_ROUNDS = 200


@dataclass(frozen=True)
class TimingTuning:
    min_seconds: float = 5e-4
    """A faster call is repeated, so that clock resolution and GPU wake-up time do not dominate."""
    warmup_factor: int = 20
    """A call whose warm-up takes this multiple of `min_seconds` is not repeated, so it needs no second estimate."""
    report_seconds: float = 0.2
    report_rounds: int = 2
    """For `measure_latency`, whose result is only reported."""


_TUNING = TimingTuning()


@contextmanager
def prepare_eager_call(model: nn.Module, batch: Batch, decoding: bool = False) -> Iterator[TimedCall]:
    """One inference on `batch`, or one step of generating from it."""
    with preserve_model_state(model), torch.no_grad():
        if decoding:
            yield prepare_decoding_step(model, batch)
        else:
            inputs = batch.copy_to_model(model).inputs
            yield lambda: batch.forward(model, inputs)


@use_caller_settings()
def measure_interleaved(
    calls: Sequence[TimedCall], device: torch.device, seconds: float, rounds: int
) -> NDArray[np.float64]:
    """Milliseconds as (rounds, calls), over at least `rounds` rounds and about `seconds` seconds.

    The calls run round-robin, so that a change in the machine's load affects all of them equally.
    """

    def synchronize_device() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    def time_call(call: TimedCall, repeats: int) -> float:
        synchronize_device()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize_device()
        return (time.perf_counter() - start) / repeats

    is_fast = [time_call(call, 1) < _TUNING.warmup_factor * _TUNING.min_seconds for call in calls]
    repeats = [
        ceil(_TUNING.min_seconds / time_call(call, 1)) if fast else 1 for call, fast in zip(calls, is_fast, strict=True)
    ]
    times: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(times) < rounds or (time.perf_counter() < deadline and len(times) < _MAX_ROUNDS):
        times.append(list(map(time_call, calls, repeats, strict=True)))
    return 1000 * np.array(times)


def measure_latency(models: Sequence[nn.Module], batch: Batch, decoding: bool = False) -> list[float]:
    """Each model's median milliseconds per batch in PyTorch."""
    with ExitStack() as stack:
        calls = [stack.enter_context(prepare_eager_call(model, batch, decoding=decoding)) for model in models]
        times = measure_interleaved(calls, get_device(models[0]), _TUNING.report_seconds, _TUNING.report_rounds)
        return np.median(times, 0).tolist()
