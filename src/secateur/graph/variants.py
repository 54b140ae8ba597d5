"""The calls that are traced: one sample, a second shape, and training mode."""

from contextlib import suppress
from dataclasses import replace

from torch import nn

from secateur.core.batch import Batch
from secateur.core.batching import accepts_batch, run_forward
from secateur.core.errors import SecateurError
from secateur.core.nested import list_named_tensors, map_tensors
from secateur.graph.label_propagation import Trace
from secateur.graph.record import record_tape


def mask_last_token(batch: Batch) -> Batch:
    """Return `batch` with its last token masked, since attention takes another code path when there is padding."""
    padded = replace(batch, inputs=map_tensors(lambda tensor: tensor.clone(), batch.inputs))
    for key, mask in list_named_tensors(padded.inputs):
        if key == "attention_mask" and mask.ndim == 2 and mask.shape[1] > 1 and mask.all():
            mask[-1, -1] = 0
    return padded


def trace_variants(model: nn.Module, batches: list[Batch]) -> list[Trace]:
    """Costs are counted on the first trace. Each call first runs untraced, to fill any caches."""
    first, last = batches[0], batches[-1]
    subsets = (first.select_samples(slice(count)) for count in (1, 2) if count < len(first))
    smallest = next((batch for batch in subsets if accepts_batch(model, batch)), None)
    if smallest is None:
        run_forward(model, smallest := first)
    traces = [Trace(smallest, False, record_tape(model, smallest))]

    count = len(smallest) + 1
    second = mask_last_token(last.select_samples([index % len(last) for index in range(count)]))
    if accepts_batch(model, second):
        traces.append(Trace(second, False, record_tape(model, second)))
    # Training mode may need labels that are missing. Parameters that only it uses then count as unused.
    if accepts_batch(model, traces[-1].batch, training=True):
        with suppress(SecateurError):
            traces.append(Trace(traces[-1].batch, True, record_tape(model, traces[-1].batch, training=True)))
    return traces
