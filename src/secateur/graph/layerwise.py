"""Replaying many batches layer by layer, so that each layer can be measured or updated before the next runs."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from secateur.core.batch import Batch
from secateur.core.batching import take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.core.streaming import get_streamer
from secateur.graph.interpreter import TapeInterpreter, recompute_value
from secateur.graph.layers import Layer, LayerKey
from secateur.graph.tape_cache import TapeCache

MEMORY_ALLOWANCE = 3 * 2**29
"""The most bytes of activations held at once. Layers with larger inputs get fewer samples."""
_STREAMED_ALLOWANCE_FACTORS = 0.5, 5.0
"""On the CPU, where memory is the reason for streaming, and on an accelerator, which then holds no weights."""


def get_memory_allowance() -> float:
    streamer = get_streamer()
    return MEMORY_ALLOWANCE * (_STREAMED_ALLOWANCE_FACTORS[streamer.device.type != "cpu"] if streamer else 1)


@dataclass(frozen=True)
class PausedReplay:
    """One model's replay of one batch, paused at a layer."""

    replay: TapeInterpreter
    layer: Layer

    @property
    def input(self) -> Tensor:
        return self.replay[self.layer.input]

    def get_matrix(self) -> Tensor:
        return self.layer.to_matrix(self.replay[self.layer.weight]).float()

    def get_bias(self) -> Tensor | float:
        bias = self.layer.bias
        return recompute_value(bias, self.replay.state).float() if bias and not bias.from_input and bias.shape else 0.0

    def compute_output(self, batch_count: int) -> Tensor:
        """Run the layer. The replay advances too, unless `batch_count` outputs would take too much memory."""
        op = self.layer.op
        if batch_count * op.outputs[0].nbytes <= get_memory_allowance() / 4 or op.target._schema.is_mutable:
            return self.replay.run_next_op()[0]
        fork = copy(self.replay)
        fork.environment, fork.inputs = dict(fork.environment), dict(fork.inputs)
        return fork.run_next_op()[0]

    def refresh_weight(self) -> None:
        """Recompute a derived weight whose parameters have changed."""
        if self.layer.weight in self.replay.environment:
            self.replay.environment[self.layer.weight] = recompute_value(self.layer.weight, self.replay.state)


type LayerBatch = tuple[Batch, list[PausedReplay]]


class LayerwiseRunner:
    """Advances replays layer by layer. A batch starts its replay once it is needed and fits in memory.

    Each rank processes its assigned batches, and samples the same rows from them as a single process would.
    """

    def __init__(self, models: Sequence[TapeCache], batches: Sequence[Batch], seed: int = 0) -> None:
        self.models, self.batch_indices = models, {batch: index for index, batch in enumerate(batches)}
        self.seed, self.layer_count = seed, 0
        self.replays: dict[Batch, list[TapeInterpreter]] = {}

    def is_assigned(self, batch: Batch) -> bool:
        return get_distributed_context().is_assigned(self.batch_indices[batch])

    def advance_to_layer(self, key: LayerKey, samples: int) -> list[LayerBatch]:
        """Return each model's replay, paused at layer `key`, for batches that total about `samples` samples."""
        self.layer_count += 1
        requested = take_leading_batches(self.batch_indices, samples)
        assigned = [batch for batch in requested if self.is_assigned(batch)]
        layer_batches: list[LayerBatch] = []
        total_bytes = 0
        # A rank with no assigned batch still needs one replay, for the shapes of the tensors that ranks exchange.
        for index, batch in enumerate(dict.fromkeys([*assigned, *self.batch_indices])):
            if layer_batches and index >= len(assigned):
                break
            layers = [model[batch][1].get(key) for model in self.models]
            if not all(layers):
                continue
            # Count the later peak too: a batch that is evicted there would have to be replayed from the start.
            total_bytes += sum(model.get_peak_bytes(batch, key) for model in self.models)
            if layer_batches and total_bytes > get_memory_allowance():
                break
            if batch not in self.replays:
                self.replays[batch] = [model.start_replay(batch) for model in self.models]
            pairs = zip(self.replays[batch], layers, strict=True)
            paused = [
                PausedReplay(replay, layer)
                for replay, layer in pairs
                if layer and replay.position <= layer.input_ready_index
            ]
            if len(paused) == len(layers):
                for item in paused:
                    item.replay.run_to(item.layer.input_ready_index)
                layer_batches.append((batch, paused))
        return layer_batches

    def sample_rows(self, counts: Mapping[Batch, int], row_count: float, device: torch.device) -> list[Tensor]:
        """Sample about `row_count` non-padding rows of the current layer, which has `counts` rows per batch."""
        uniform = {batch: torch.ones(count) for batch, count in counts.items()}
        return [rows for rows, _ in self.sample_weighted_rows(uniform, row_count, device)]

    def sample_weighted_rows(
        self, weights: Mapping[Batch, Tensor], row_count: float, device: torch.device
    ) -> list[tuple[Tensor, Tensor]]:
        """Like `sample_rows`, with probabilities proportional to `weights`. Also return the importance weights."""
        masked = {}
        for batch, row_weights in weights.items():
            mask = batch.get_row_mask(len(row_weights))
            masked[batch] = (row_weights if mask is None else row_weights * mask.cpu()) * self.is_assigned(batch)
        local_count = sum(int(row_weights.count_nonzero()) for row_weights in masked.values())
        total_count = sum(get_distributed_context().all_gather_status(local_count))
        fraction, sampled = min(1, row_count / max(total_count, 1)), []
        for batch, row_weights in masked.items():
            normalized = row_weights * (row_weights.count_nonzero() / row_weights.sum().clamp(min=1e-30))
            probabilities = (fraction * normalized).clamp(max=1) if fraction < 1 else normalized.sign()
            generator = torch.Generator().manual_seed(hash((self.seed, self.layer_count, self.batch_indices[batch])))
            rows = (torch.rand(len(normalized), generator=generator) < probabilities).nonzero()[:, 0]
            sampled.append((rows.to(device), (fraction * normalized[rows] / probabilities[rows]).to(device)))
        return sampled
