"""Splitting a replay at the blocks of a streamed model, so that one block's activations are held at a time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from secateur.core.batch import Batch
from secateur.core.progress import track_progress
from secateur.core.streaming import get_streamer, store_tensor
from secateur.graph.stacks import list_blocks
from secateur.graph.tape import Tape
from secateur.graph.tape_cache import ReplayState, TapeCache


@dataclass(frozen=True, eq=False)
class Segment:
    tapes: TapeCache
    """Its replays begin at `start`."""
    start: str | None = None
    end: str | None = None
    """The blocks at which this segment and the next begin. None is the tape's own start or end."""

    def get_op_range(self, tape: Tape) -> range:
        return range(tape.module_starts.get(self.start, 0), tape.module_starts.get(self.end, tape.end))


def _can_resume(tape: Tape, index: int) -> bool:
    """Stored values no longer alias one another, which matters only if one of them is written later."""
    base_counts = Counter(map(tape.get_base, tape.list_live_values(index)))
    return all(count == 1 or tape.last_writes.get(base, -1) < index for base, count in base_counts.items())


def find_boundaries(model: nn.Module, tapes: Sequence[Tape]) -> list[str]:
    """The blocks that begin a segment on all of `tapes`, in execution order. An ordinary model has none."""
    if get_streamer() is None:
        return []
    blocks = [
        block
        for block in list_blocks(model)
        if all(0 < tape.module_starts.get(block, 0) < tape.end for tape in tapes)
        and _can_resume(tapes[0], tapes[0].module_starts[block])
    ]
    return sorted(blocks, key=tapes[0].module_starts.__getitem__)


def split_into_segments(tapes: TapeCache, batches: Sequence[Batch], assigned: Sequence[Batch]) -> list[Segment]:
    """Run the `assigned` ones of `batches` forward a block at a time, and store their state at each boundary."""
    boundaries = find_boundaries(tapes.model, [tapes[batch][0] for batch in batches]) if get_streamer() else []
    segments, start = [], None
    for end in track_progress(boundaries, "Running blocks") if boundaries else ():
        segments.append(Segment(tapes, start, end))
        states = {}
        for batch in assigned:
            replay = tapes.start_replay(batch)
            initial = dict(replay.environment)
            replay.run_to(replay.tape.module_starts[end])
            stored = {
                value: tapes.starts[batch].environment[value]
                if tensor is initial.get(value) and replay.tape.get_base(value) not in replay.tape.last_writes
                else store_tensor(tensor)
                for value, tensor in replay.environment.items()
                if value.name is None
            }
            states[batch] = ReplayState(replay.position, stored)
        tapes, start = tapes.start_from(states), end
    return [*segments, Segment(tapes, start)]
