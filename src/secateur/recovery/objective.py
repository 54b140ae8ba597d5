"""The training loss: distillation from the dense model, the task loss, and any penalty."""

from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.errors import DataError, SecateurError
from secateur.core.settings import use_caller_defaults
from secateur.recovery.features import FeatureMatcher
from secateur.recovery.settings import Training
from secateur.tasks.metrics import compute_divergence

_FEATURE_WEIGHT = 10.0
"""Puts a relative squared error on about the scale of a divergence in nats."""


class Penalty(Protocol):
    """A term of the loss that changes during training."""

    def __call__(self) -> Tensor: ...

    def step(self) -> None:
        """Call after each optimizer step."""

    @property
    def finished(self) -> bool:
        """Whether training may stop early."""

    @property
    def ready(self) -> bool:
        """Whether the model is in a state that could be returned."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def _compute_logit_error(outputs: Any, dense_outputs: Any, batch: Batch) -> Tensor:
    """The relative squared error. The divergence barely constrains a class absent from the data, so it would drift."""
    actual, expected = (batch.select_output(item).float().nan_to_num(0, 0, 0) for item in (outputs, dense_outputs))
    return (actual - expected).square().mean() / (expected.var(correction=0) + 1e-2 * expected.square().mean() + 1e-12)


class Objective(nn.Module):
    """A module, so that DistributedDataParallel can wrap it however the student is called."""

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        settings: Training,
        features: FeatureMatcher | None,
        penalty: Penalty | None,
    ) -> None:
        super().__init__()
        self.student, self.settings, self.penalty = student, settings, penalty
        self.features = features if settings.features and features and features.taps else None
        self._teacher = [teacher]  # not a submodule, as it does not train

    @property
    def uses_teacher(self) -> bool:
        return bool(self.settings.outputs or self.features)

    def has_task(self, batch: Batch) -> bool:
        return bool(self.settings.task and (self.settings.loss or batch.class_labels is not None))

    def _compute_task_loss(self, outputs: Any, batch: Batch) -> Tensor:
        if self.settings.loss is None:
            return batch.task.compute_loss(outputs, batch)
        with use_caller_defaults():
            loss = self.settings.loss(outputs, batch.move_labels(self.student))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise SecateurError("Training's `loss` must map (outputs, labels) to a scalar tensor with a gradient.")
        return loss.reshape(())

    def forward(self, batch: Batch, with_task: bool) -> Tensor:
        teacher, features, settings = self._teacher[0], self.features, self.settings
        terms: list[Tensor] = []
        errors: list[Tensor] = []
        if self.uses_teacher:
            with torch.no_grad(), features.record_features(teacher, batch) if features else nullcontext():
                teacher_outputs = batch.run_model(teacher)
        with features.compare_features(self.student, batch, errors) if features else nullcontext():
            outputs = batch.run_model(self.student)
        if settings.outputs:
            terms.append(settings.outputs * compute_divergence(outputs, teacher_outputs, batch))
        if settings.outputs and batch.select_output(teacher_outputs).ndim == 2:
            errors.append(_compute_logit_error(outputs, teacher_outputs, batch))
        if errors:
            terms.append(settings.features * _FEATURE_WEIGHT * torch.stack(errors).sum())
        if with_task:
            terms.append(settings.task * self._compute_task_loss(outputs, batch))
        if not terms:
            raise DataError("There is nothing to train on: Training's `outputs` is 0, and `data` has no labels.")
        return sum(terms[1:], terms[0]) + (self.penalty() if self.penalty else 0)
