"""Measuring and verifying a model from which something other than channels was removed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from math import ceil
from statistics import fmean

import numpy as np
from torch import nn

from secateur.context import PruningContext
from secateur.core.batch import Batch
from secateur.core.batching import run_forward, take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.core.nested import list_tensors
from secateur.graph.configs import compute_stock_shapes, get_state_shapes
from secateur.graph.output_comparison import compute_output_error, get_tolerance, has_consistent_cache
from secateur.graph.stock import reload_from_config
from secateur.tasks.metrics import compute_divergence

_SCORED_TOKENS, _SCORED_SAMPLES = 1024, 64


def take_tokens(batches: Sequence[Batch], token_count: int, max_samples: int) -> list[Batch]:
    """The leading batches with about `token_count` tokens, or `max_samples` samples that are not token ids."""
    lengths = [t.numel() / len(batches[0]) for t in list_tensors(batches[0].inputs) if not t.is_floating_point()]
    return take_leading_batches(batches, min(ceil(token_count / max([1, *lengths])), max_samples))


class Trials:
    def __init__(self, context: PruningContext) -> None:
        self.context, self.dense = context, context.dense_model
        batches = context.calibration.drawn_batches[::-1]  # a quick recovery reads only the leading ones
        has_token_outputs = batches[0].task.get_prompt(batches[0]) is not None
        self.batches = take_tokens(batches, _SCORED_TOKENS * (1 if has_token_outputs else 8), _SCORED_SAMPLES)

    @cached_property
    def _dense_outputs(self) -> list[object]:
        return [run_forward(self.dense, batch) for batch in self.batches]

    @cached_property
    def _is_dense_stock(self) -> bool:
        return compute_stock_shapes(self.dense, {}) == get_state_shapes(self.dense)

    def measure_divergence(self, model: nn.Module) -> float:
        """Infinite if `model` fails."""

        def compute_mean() -> float:
            pairs = zip(self.batches, self._dense_outputs, strict=True)
            try:
                return fmean(float(compute_divergence(run_forward(model, b), dense, b)) for b, dense in pairs)
            except Exception:  # the model's code may rely on anything that was removed
                return np.inf

        divergence = get_distributed_context().run_on_main_rank(compute_mean)
        return max(divergence, 0.0) if np.isfinite(divergence) else np.inf

    def verify_model(self, model: nn.Module, emulation: AbstractContextManager[None]) -> bool:
        """Whether `model` computes what the dense model does under `emulation`, however it is later run."""
        batch = [trace.batch for trace in self.context.graph.propagator.traces if not trace.training][-1]
        try:
            with emulation:
                expected = run_forward(self.dense, batch)
            self.context.config.target.get_width_constraints(self.dense).check_model(model)
            models = [model, reload_from_config(model)] if self._is_dense_stock else [model]
            errors = (compute_output_error(run_forward(item, batch), expected) for item in models)
            return max(errors) <= get_tolerance(model) and has_consistent_cache(model, batch)
        except Exception:
            return False
