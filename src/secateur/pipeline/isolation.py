"""Isolation of a run from the caller's global state."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from secateur.core.distributed import get_distributed_context, join_process_group
from secateur.core.models import seed_generators
from secateur.core.progress import show_progress
from secateur.core.settings import use_internal_settings


@contextmanager
def isolate_global_state(seed: int = 0, progress: bool = False, distributed: bool = False) -> Iterator[None]:
    """Isolate the run from the caller's random state, autograd mode, autocast and tensor defaults."""
    with (
        use_internal_settings(),
        join_process_group(distributed),
        seed_generators(seed),
        torch.inference_mode(False),
        torch.no_grad(),
        # Autocast's copies of weights last until its outermost block ends, so they would miss every update.
        torch.autocast("cpu", enabled=False, cache_enabled=False),
        torch.autocast("cuda", enabled=False, cache_enabled=False),
        show_progress(progress and get_distributed_context().is_main_rank),
        warnings.catch_warnings(),
    ):
        # This applies only to internal copies. The returned model has contiguous weights.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        yield
