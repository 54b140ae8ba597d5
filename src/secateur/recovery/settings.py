"""Training settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from secateur.core.errors import SecateurError
from secateur.core.schema import register_schema


@register_schema(
    "Training", "learning_rate optimizer loss outputs features task augment train_mode mixed_precision sparsity"
)
@dataclass(frozen=True, kw_only=True)
class Training:
    """Settings for training the pruned model. docs/training.md has the details.

    Args:
        learning_rate: The peak learning rate, relative to each tensor's root mean square.
        optimizer: `parameters -> Optimizer`, in place of the default optimizer and `learning_rate`.
        loss: `(outputs, labels) -> scalar tensor`, in place of the cross-entropy.
        outputs, features, task: The loss weights of the divergence from the dense outputs, of the error of
            intermediate features, and of the task loss where there are labels.
        augment: Whether to augment image inputs.
        train_mode: Whether to run the model in training mode, with dropout and batch statistics.
        mixed_precision: Whether to use bfloat16 or float16 where the device supports it.
        sparsity: Whether to train the dense model until the channels to prune are zero, and slice it afterwards.
    """

    learning_rate: float | None = None
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None
    loss: Callable[[Any, Any], Tensor] | None = None
    outputs: float = 1.0
    features: float = 1.0
    task: float = 0.25
    augment: bool = True
    train_mode: bool = False
    mixed_precision: bool = True
    sparsity: bool = False

    def __post_init__(self) -> None:
        for name in "outputs", "features", "task", "learning_rate":
            value, is_rate = getattr(self, name), name == "learning_rate"
            if value is None and is_rate:
                continue
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf or (is_rate and not value):
                raise SecateurError(f"{name}={value!r} must be a number, {'above 0' if is_rate else '0 or more'}.")
        if not (self.outputs or self.features or self.task):
            raise SecateurError("Training has no loss: outputs, features and task are all 0.")
        for name in "optimizer", "loss":
            if (value := getattr(self, name)) is not None and not callable(value):
                raise SecateurError(f"{name}={value!r} must be a function.")
        if self.optimizer and self.learning_rate:
            raise SecateurError("Give learning_rate or optimizer, not both: optimizer sets the learning rate.")
