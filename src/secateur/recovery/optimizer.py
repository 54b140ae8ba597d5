"""The optimizer, its learning rate schedule and its precision."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.arithmetic import use_low_precision
from secateur.core.errors import SecateurError
from secateur.core.models import get_device, get_state
from secateur.core.nested import map_tensors
from secateur.core.shards import gather_tensor, shard_like
from secateur.recovery.adam import DEFAULT_RATE, ScaledAdam
from secateur.recovery.settings import Training


@dataclass(frozen=True)
class ScheduleTuning:
    warmup_fraction: float = 0.05
    """The moment estimates are noisy in the first steps."""
    full_rate_loss: float = 3.0
    """A lower initial loss scales the learning rate down, or update noise would exceed the loss from pruning."""
    min_rate_scale: float = 0.02
    """A model with almost no loss still trains."""


_TUNING = ScheduleTuning()


@contextmanager
def make_trainable(model: nn.Module) -> Iterator[None]:
    """Make all parameters require gradients, in at least float32: most updates would underflow in half precision."""
    originals = [(t, t.dtype, t.requires_grad) for t in get_state(model).values() if t.is_floating_point()]
    try:
        for tensor, dtype, _ in originals:
            tensor.data = tensor.data.to(torch.promote_types(dtype, torch.float32))
            tensor.requires_grad_(isinstance(tensor, nn.Parameter))
        yield
    finally:
        for tensor, dtype, requires_grad in originals:
            tensor.grad, tensor.data = None, tensor.data.to(dtype)
            tensor.requires_grad_(requires_grad)


class ScheduledOptimizer:
    """An optimizer with linear warmup and cosine decay of the learning rate."""

    def __init__(self, model: nn.Module, settings: Training, steps: int) -> None:
        self.model, self.steps, self.is_mixed = model, steps, settings.mixed_precision
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        rate = settings.learning_rate or DEFAULT_RATE
        self.optimizer = settings.optimizer(parameters) if settings.optimizer else ScaledAdam(model, rate)
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise SecateurError("Training's `optimizer` must map a list of parameters to a torch optimizer.")
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.learning_rate_scale = 1.0
        self.is_cuda = get_device(model).type == "cuda"
        self.is_fp16 = self.is_mixed and self.is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False)
        self.scaler = torch.amp.GradScaler("cuda", enabled=self.is_fp16)

    def use_precision(self) -> AbstractContextManager[Any]:
        if self.is_mixed and self.is_cuda:
            return torch.autocast("cuda", torch.float16 if self.is_fp16 else torch.bfloat16)
        return use_low_precision(self.model) if self.is_mixed else nullcontext()

    def scale_learning_rate(self, first_loss: float) -> None:
        scale = math.sqrt(abs(first_loss) / _TUNING.full_rate_loss)
        self.learning_rate_scale = min(1.0, max(_TUNING.min_rate_scale, scale))

    def take_step(self, loss: Tensor, step: int) -> None:
        warmup = min(1, (step + 1) / (_TUNING.warmup_fraction * self.steps + 1))
        factor = warmup * (1 + math.cos(math.pi * min(1, step / self.steps))) / 2
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = self.learning_rate_scale * factor * peak
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimiser": map_tensors(lambda tensor: gather_tensor(tensor).cpu(), self.optimizer.state_dict()),
            "scaler": self.scaler.state_dict(),
            "pace": self.learning_rate_scale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimiser"])
        for parameter, entries in self.optimizer.state.items():
            entries.update(map_tensors(partial(shard_like, parameter), entries))
        self.scaler.load_state_dict(state["scaler"])
        self.learning_rate_scale = state["pace"]
