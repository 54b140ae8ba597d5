"""Choosing the task of a model."""

from torch import nn

from secateur.core.batch import Task
from secateur.tasks.causal_lm import CausalLMTask
from secateur.tasks.generic import GenericTask

TASKS: tuple[Task, ...] = CausalLMTask(), GenericTask()
"""The most specific first."""


def detect_task(model: nn.Module) -> Task:
    return next(task for task in TASKS if task.matches_model(model))
