"""llama.cpp, on GGUF files."""

from dataclasses import dataclass

import torch
from torch import nn

from secateur.core.errors import SecateurError, import_optional
from secateur.core.settings import CPU
from secateur.llama_cpp.architectures import Decoder, get_architecture
from secateur.llama_cpp.programs import describe_build, find_program
from secateur.targets.latency_table import LatencyTable, describe_machine
from secateur.targets.protocol import Builder, BuildInputs, Target, WidthConstraints

_BLOCK_SIZES = {None: 32, "q8_0": 32, "q4_0": 32, "q4_k_m": 256}
"""llama.cpp stores a matrix in more bits unless its rows are a multiple of this. F16 files get quantised later."""


@dataclass(frozen=True)
class LlamaCppTarget:
    quantize: str | None = None
    name = "llama.cpp"
    is_eager, can_decode, can_stream = False, True, True

    def configure(self, quantize: str | None, device: str | torch.device | None) -> Target:
        if not isinstance(quantize, str | None) or quantize not in _BLOCK_SIZES:
            modes = ", ".join(repr(mode) for mode in _BLOCK_SIZES if mode)
            raise SecateurError(f"runtime='llama.cpp' has no quantize={quantize!r}. Its modes are {modes}.")
        import_optional("gguf", "gguf")
        for program in "llama-server", "llama-quantize":
            find_program(program)
        return LlamaCppTarget(quantize)

    @property
    def smaller_modes(self) -> tuple[str, ...]:
        return () if self.quantize else ("q8_0", "q4_0")

    def get_width_constraints(self, model: nn.Module) -> WidthConstraints:
        is_uniform = get_architecture(model) != "llama"
        return WidthConstraints(
            _BLOCK_SIZES[self.quantize], is_uniform, lambda m: Decoder(m).describe_hyperparameters()
        )

    def open_latency_table(self, device: torch.device, dtype: torch.dtype) -> LatencyTable:
        machine = describe_machine(CPU, torch.float16, self.name, describe_build())
        return LatencyTable.from_cache(machine.model_copy(update={"quantize": self.quantize}), [])

    def create_builder(self, inputs: BuildInputs) -> Builder:
        from secateur.targets.gguf_artifacts import GgufBuilder  # it imports the optional gguf package

        return GgufBuilder(inputs, self.quantize)
