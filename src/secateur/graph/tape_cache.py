"""The tapes of one model on many batches."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.models import get_state
from secateur.core.nested import iterate_leaves, list_tensors
from secateur.graph.interpreter import TapeInterpreter
from secateur.graph.layers import Layer, LayerKey, find_layers
from secateur.graph.record import VALUE_READS, Rename, record_tape
from secateur.graph.tape import Op, Tape, Value

type Recording = tuple[Tape, dict[LayerKey, Layer]]


def _reads_values(op: Op) -> bool:
    """Whether the values of the operands of `op` can change the shapes or the operators that follow."""
    if op.family == "index":
        return any(value.dtype in (torch.bool, torch.uint8) for value in op.inputs[1:])
    return (
        op.family in VALUE_READS or op.family.endswith("_sequence") or torch.Tag.dynamic_output_shape in op.target.tags
    )


def _find_read_inputs(tape: Tape, input_count: int) -> list[int]:
    """The positions of the inputs whose values, and not only their shapes, determine `tape`."""
    ops = tape.ops[: tape.end]
    pending = [value for op in ops if _reads_values(op) for value in op.inputs]
    # A write through a view makes its base depend on inputs that no producer leads to.
    if tape.escapes or (
        pending and any(tape.get_base(value) is not value for op in ops for value in op.mutated_inputs)
    ):
        return list(range(input_count))
    visited = set()
    while pending:
        if (value := pending.pop()).from_input and value not in visited:
            visited.add(value)
            pending += value.producer.inputs if value.producer else ()
    return sorted(value.position for value in visited if value.position is not None)


@dataclass(frozen=True, eq=False)
class ReplayState:
    position: int
    environment: dict[Value, Tensor]


class TapeCache:
    """A model's tape for each batch. Batches share a tape if they agree in all that the model's code looked at."""

    def __init__(self, model: nn.Module, rename: Rename = str) -> None:
        self.model, self.state, self._rename = model, get_state(model), rename
        self.starts: Mapping[Batch, ReplayState] = {}
        """Where replays begin, if not at the inputs."""
        self._by_batch: dict[Batch, Recording] = {}
        self._by_layout: dict[str, dict[tuple[int, ...], dict[str, Recording]]] = {}
        """Then by the positions of the inputs that were read, and by their values."""
        self._peaks: dict[Tape, dict[LayerKey, int]] = {}

    def __getitem__(self, batch: Batch) -> Recording:
        if batch not in self._by_batch:
            self._by_batch[batch] = self._find_or_record(batch)
        return self._by_batch[batch]

    def _find_or_record(self, batch: Batch) -> Recording:
        leaves, tensors = list(iterate_leaves(batch.inputs)), list_tensors(batch.inputs)
        layout = [
            (key, (leaf.shape, str(leaf.dtype)) if isinstance(leaf, Tensor) else repr(leaf)) for key, leaf in leaves
        ]
        recordings = self._by_layout.setdefault(compute_fingerprint([layout, batch.channels_last]), {})
        for positions, by_values in recordings.items():
            if recording := by_values.get(compute_fingerprint([tensors[position] for position in positions])):
                return recording
        dry_run = not all(tensor.is_floating_point() for tensor in tensors)
        tape = record_tape(self.model, batch, dry_run=dry_run, rename=self._rename)
        positions = tuple(_find_read_inputs(tape, len(tensors)))
        values = compute_fingerprint([tensors[position] for position in positions])
        return recordings.setdefault(positions, {}).setdefault(values, (tape, find_layers(tape)))

    def start_from(self, states: Mapping[Batch, ReplayState]) -> TapeCache:
        resumed = copy(self)
        resumed.starts = states
        return resumed

    def restore_state(self, replay: TapeInterpreter, batch: Batch) -> None:
        if state := self.starts.get(batch):
            replay.position = state.position
            replay.environment = {value: tensor.clone() for value, tensor in state.environment.items()}

    def get_peak_bytes(self, batch: Batch, key: LayerKey) -> int:
        """Return the peak activation bytes of a replay of `batch`, at layer `key` or a later one."""
        tape, layers = self[batch]
        if tape not in self._peaks:
            live_bytes = (tape.live_bytes[layer.input_ready_index] for layer in reversed(layers.values()))
            self._peaks[tape] = dict(zip(reversed(layers), accumulate(live_bytes, max), strict=True))
        return self._peaks[tape][key]

    def copy_inputs(self, batch: Batch) -> list[Tensor]:
        return list_tensors(batch.copy_to_model(self.model).inputs)

    def start_replay(self, batch: Batch) -> TapeInterpreter:
        replay = TapeInterpreter(self[batch][0], self.state, self.copy_inputs(batch))
        self.restore_state(replay, batch)
        return replay
