"""GGUF files as artifacts, and their builder."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from statistics import fmean
from typing import Any, ClassVar

import gguf
import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward, take_leading_batches
from secateur.core.distributed import disable_collectives
from secateur.core.errors import DataError, ModelError
from secateur.core.nested import map_tensors
from secateur.graph.output_comparison import get_tolerance
from secateur.llama_cpp.architectures import Decoder
from secateur.llama_cpp.gguf_file import GgufFile
from secateur.llama_cpp.grams import iterate_gram_matrices
from secateur.llama_cpp.server import LlamaServer
from secateur.llama_cpp.vocabulary import describe_tokenizer, verify_tokenizer
from secateur.llama_cpp.writer import Grams, write_gguf
from secateur.targets.protocol import Artifact, BuildInputs
from secateur.tasks.metrics import MAX_DIVERGENCE, compute_divergence


@dataclass(frozen=True)
class GgufTuning:
    decoded_tokens: int = 16
    """In one timed request, so that its overhead is a few percent at most."""
    calibration_tokens: int = 2**14
    q8_0_calibration_tokens: int = 2**12
    """Its rounding error is too small to pay for more."""
    checked_tokens: int = 2**10
    min_tolerance: float = 5e-3
    """The KL divergence of an F16 file from PyTorch. llama.cpp also rounds its cache and activations to float16."""


_TUNING = GgufTuning()
_TIMED_TOKENS = ["a"]
"""Every token takes equally long."""


def _split_sequences(batch: Batch) -> tuple[Tensor, list[list[int]]]:
    """The mask of the tokens in `batch`, and each sequence without its padding."""
    if (tokens := batch.task.get_prompt(batch)) is None:
        raise DataError("runtime='llama.cpp' needs batches of token ids.")
    mask = next(iter(batch.get_token_masks()), torch.ones_like(tokens, dtype=torch.bool)).cpu()
    return mask, [row[row_mask].tolist() for row, row_mask in zip(tokens.cpu(), mask, strict=True)]


@dataclass(eq=False)
class GgufArtifact:
    file: GgufFile
    context_length: int
    logit_cap: float | None
    details: dict[str, Any] = field(default_factory=dict)
    _server: LlamaServer | None = None

    @cached_property
    def _output_matrix(self) -> Tensor:
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(self.file.path).tensors}
        tensor = tensors.get("output.weight") or tensors["token_embd.weight"]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))

    def _check_length(self, length: int, data_name: str) -> None:
        if length > self.context_length:
            raise DataError(
                f"`{data_name}` has a sequence of {length:,} tokens, and the GGUF file takes {self.context_length:,}."
            )

    def get_server(self, length: int) -> LlamaServer:
        """A server that returns the hidden states of `length` tokens."""
        if self._server is None or self._server.context_length <= length:
            self._server = LlamaServer(self.file.path, 256 * ceil((length + 1) / 256), returns_hidden_states=True)
        return self._server

    def run_batch(self, batch: Batch, data_name: str = "data") -> Any:
        """No program of llama.cpp returns all logits for given token ids, so the file's last matrix is applied here."""
        from transformers.modeling_outputs import CausalLMOutput

        mask, sequences = _split_sequences(batch)
        self._check_length(length := max(map(len, sequences)), data_name)
        server, states = self.get_server(length), torch.zeros(*mask.shape, self._output_matrix.shape[1])
        states[mask] = torch.cat([server.compute_hidden_states(tokens) for tokens in sequences if tokens])
        logits = states @ self._output_matrix.T
        return CausalLMOutput(logits=(logits / self.logit_cap).tanh() * self.logit_cap if self.logit_cap else logits)

    @contextmanager
    def prepare_call(self, batch: Batch, decoding: bool) -> Iterator[Callable[[], object]]:
        sequences, count = _split_sequences(batch)[1], _TUNING.decoded_tokens
        # The server keeps the positions of the generated tokens free.
        prompts = [tokens[: max(1, self.context_length - count - 1)] for tokens in sequences if tokens]
        with closing(LlamaServer(self.file.path, max(map(len, prompts)) + count + 1)) as server:
            if decoding:
                server.generate_tokens(prompts[0], 1, _TIMED_TOKENS, cached=True)
                yield lambda: server.generate_tokens(prompts[0], count, _TIMED_TOKENS, cached=True)
            else:
                yield lambda: [server.generate_tokens(prompt, 1, _TIMED_TOKENS) for prompt in prompts]


class GgufBuilder:
    times_layers: ClassVar[bool] = False
    decoding_step_count: ClassVar[int] = _TUNING.decoded_tokens

    def __init__(self, inputs: BuildInputs, mode: str | None) -> None:
        self._inputs, self._mode, self._tokenizer = inputs, mode, inputs.get_tokenizer()
        self._vocabulary: dict[str, Any] = {}

    def _take_tokens(self, batches: list[Batch], token_count: int) -> list[Batch]:
        mask = _split_sequences(self._inputs.calibration.first_batch)[0]
        return take_leading_batches(batches, ceil(token_count * len(mask) / max(1, int(mask.sum()))))

    def _write_artifact(self, model: nn.Module, mode: str | None, grams: Grams) -> GgufArtifact:
        decoder, file = Decoder(model), GgufFile()
        self._vocabulary = self._vocabulary or describe_tokenizer(self._tokenizer, model)
        with torch.no_grad(), disable_collectives():
            write_gguf(decoder, self._vocabulary, mode, grams, file.path)
        settings = decoder.describe_hyperparameters()
        return GgufArtifact(file, settings["context_length"], settings.get("final_logit_softcapping"))

    def _build_verified(self, model: nn.Module, mode: str | None) -> GgufArtifact:
        calibration = self._inputs.calibration
        token_count = _TUNING.q8_0_calibration_tokens if mode == "q8_0" else _TUNING.calibration_tokens
        grams = iterate_gram_matrices(model, self._take_tokens(calibration.drawn_batches, token_count))
        artifact = self._write_artifact(model, mode, grams)
        batches = self._take_tokens(calibration.held_out_batches or calibration.drawn_batches, _TUNING.checked_tokens)
        divergence = fmean(
            float(
                compute_divergence(artifact.run_batch(batch), map_tensors(Tensor.cpu, run_forward(model, batch)), batch)
            )
            for batch in batches
        )
        if not divergence <= (MAX_DIVERGENCE if mode else max(_TUNING.min_tolerance, get_tolerance(model))):
            raise ModelError(
                f"In llama.cpp, the {'dense' if model is self._inputs.dense_model else 'pruned'} model as "
                f"{(mode or 'f16').upper()} diverges from PyTorch by {divergence:.3g}, so the file would be unusable."
            )
        verify_tokenizer(self._tokenizer, artifact.get_server(1))
        artifact.details = {"divergence": divergence} if mode else {}
        return artifact

    @cached_property
    def original(self) -> Artifact:
        return self._inputs.original or self._build_verified(self._inputs.dense_model, None)

    @cached_property
    def unpruned(self) -> Artifact:
        original = self.original  # which shows that llama.cpp computes this architecture exactly
        return self._build_verified(self._inputs.dense_model, self._mode) if self._mode else original

    def build_artifact(self, model: nn.Module, template: Artifact | None = None) -> Artifact:
        return self._build_verified(model, self._mode)

    def build_draft(self, model: nn.Module, batch: Batch) -> Artifact:
        return self._write_artifact(model, self._mode, ())
