"""ONNX Runtime, on the CPU or with CUDA."""

from dataclasses import dataclass

import torch
from torch import nn

from secateur.core.distributed import resolve_local_device
from secateur.core.errors import SecateurError, import_optional
from secateur.core.settings import CPU
from secateur.export.onnx import require_onnx
from secateur.quantization.recipe import Recipe
from secateur.targets.latency_table import LatencyTable, describe_machine
from secateur.targets.onnx_artifacts import FloatBuilder
from secateur.targets.protocol import Builder, BuildInputs, Target, WidthConstraints


def create_int8_builder(inputs: BuildInputs, recipe: Recipe | None = None) -> Builder:
    from secateur.targets.onnx_int8 import Int8Builder  # it imports the optional ONNX libraries

    return Int8Builder(inputs, recipe)


@dataclass(frozen=True)
class OnnxRuntimeTarget:
    quantize: str | None = None
    device: torch.device = CPU
    """That of the execution provider."""
    name = "onnxruntime"
    is_eager = can_decode = can_stream = False
    smaller_modes = ()

    def configure(self, quantize: str | None, device: str | torch.device | None) -> Target:
        if quantize not in (None, "int8"):
            raise SecateurError(f"runtime='onnxruntime' has no quantize={quantize!r}. Its only mode is 'int8'.")
        require_onnx()
        providers = import_optional("onnxruntime", "onnx").get_available_providers()
        if str(device).partition(":")[0] != "cuda" or "CUDAExecutionProvider" not in providers:
            return OnnxRuntimeTarget(quantize)
        if quantize:
            raise SecateurError(
                "ONNX Runtime's CUDA provider has no kernels for quantize='int8'. Omit `quantize` to deploy on the "
                "GPU. To deploy on the CPU, omit `device`: pruning then runs on the model's own device."
            )
        return OnnxRuntimeTarget(None, torch.device(resolve_local_device(device) or CPU))

    def get_width_constraints(self, model: nn.Module) -> WidthConstraints:
        return WidthConstraints()

    def open_latency_table(self, device: torch.device, dtype: torch.dtype) -> LatencyTable:
        runtime = import_optional("onnxruntime", "onnx")
        machine = describe_machine(
            self.device, torch.float32 if self.quantize else dtype, self.name, runtime.__version__
        )
        return LatencyTable.from_cache(machine.model_copy(update={"quantize": self.quantize}), [])

    def create_builder(self, inputs: BuildInputs) -> Builder:
        return create_int8_builder(inputs) if self.quantize else FloatBuilder(inputs, self.device)
