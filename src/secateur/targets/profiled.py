"""Another machine, known only by the latency table that `profile` wrote there."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from secateur.core.errors import SecateurError
from secateur.targets.latency_table import LatencyTable
from secateur.targets.onnx_runtime import create_int8_builder
from secateur.targets.protocol import Builder, BuildInputs, Target, WidthConstraints
from secateur.targets.pytorch import ModuleBuilder


@dataclass(frozen=True)
class ProfiledTarget:
    """Scores come from PyTorch, or from this machine's runtime if that rounds the weights."""

    table: LatencyTable
    runtime: Target
    smaller_modes = ()

    @property
    def name(self) -> str:
        return self.runtime.name

    @property
    def is_eager(self) -> bool:
        return self.runtime.is_eager

    @property
    def can_decode(self) -> bool:
        return self.runtime.can_decode

    @property
    def can_stream(self) -> bool:
        return self.runtime.can_stream

    @property
    def quantize(self) -> str | None:
        return self.table.machine.quantize

    @property
    def _needs_runtime(self) -> bool:
        """A float ONNX file computes what PyTorch does. Any other file has its own rounding."""
        return self.quantize is not None or self.name == "llama.cpp"

    def configure(self, quantize: str | None, device: str | torch.device | None) -> Target:
        if quantize != self.quantize:
            raise SecateurError(
                f"The latency table '{self.table.path}' was measured with quantize={self.quantize!r}, not "
                f"{quantize!r}. Give `profile` and `prune` the same value."
            )
        return replace(self, runtime=self.runtime.configure(quantize, None)) if self._needs_runtime else self

    def get_width_constraints(self, model: nn.Module) -> WidthConstraints:
        return self.runtime.get_width_constraints(model)

    def open_latency_table(self, device: torch.device, dtype: torch.dtype) -> LatencyTable:
        return self.table

    def create_builder(self, inputs: BuildInputs) -> Builder:
        if self.table.recipe is not None:
            return create_int8_builder(inputs, self.table.recipe)
        return self.runtime.create_builder(inputs) if self._needs_runtime else ModuleBuilder(inputs.dense_model)
