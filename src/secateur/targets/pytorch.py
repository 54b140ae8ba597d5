"""Eager PyTorch, on the model's device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward
from secateur.core.errors import SecateurError
from secateur.core.settings import get_kernel_settings
from secateur.export.timing import prepare_eager_call
from secateur.targets.latency_table import LatencyTable, describe_machine
from secateur.targets.protocol import Artifact, Builder, BuildInputs, LayerTimingBuilder, Target, WidthConstraints


@dataclass(frozen=True, eq=False)
class ModuleArtifact:
    model: nn.Module
    file: None = None
    details: dict[str, Any] = field(default_factory=dict)

    def run_batch(self, batch: Batch, data_name: str = "data") -> Any:
        return run_forward(self.model, batch, data_name)

    def prepare_call(self, batch: Batch, decoding: bool) -> AbstractContextManager[Callable[[], object]]:
        return prepare_eager_call(self.model, batch, decoding)


class ModuleBuilder(LayerTimingBuilder):
    def __init__(self, dense_model: nn.Module) -> None:
        self.original = self.unpruned = ModuleArtifact(dense_model)

    def build_artifact(self, model: nn.Module, template: Artifact | None = None) -> Artifact:
        return ModuleArtifact(model)

    def build_draft(self, model: nn.Module, batch: Batch) -> Artifact:
        return ModuleArtifact(model)


class PyTorchTarget:
    name, quantize, smaller_modes = "torch", None, ()
    is_eager = can_decode = can_stream = True

    def configure(self, quantize: str | None, device: str | torch.device | None) -> Target:
        if quantize is not None:
            raise SecateurError(
                f"runtime='torch' has no quantize={quantize!r}. For 'int8', use runtime='onnxruntime'. "
                "For a GGUF mode, use runtime='llama.cpp'."
            )
        return self

    def get_width_constraints(self, model: nn.Module) -> WidthConstraints:
        return WidthConstraints()

    def open_latency_table(self, device: torch.device, dtype: torch.dtype) -> LatencyTable:
        return LatencyTable.from_cache(
            describe_machine(device, dtype, self.name, torch.__version__), get_kernel_settings(device.type)
        )

    def create_builder(self, inputs: BuildInputs) -> Builder:
        return ModuleBuilder(inputs.dense_model)
