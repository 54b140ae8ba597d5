"""The Gram matrix of each linear layer's inputs, one at a time."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.models import get_device
from secateur.core.statistics import Moments
from secateur.graph.layers import find_source_names
from secateur.graph.layerwise import LayerwiseRunner
from secateur.graph.tape_cache import TapeCache

_MIN_ROWS, _ROWS_PER_FEATURE = 8192, 4


def iterate_gram_matrices(model: nn.Module, batches: Sequence[Batch]) -> Iterator[tuple[str, Tensor]]:
    """Each weight's name, with the lower triangle of its matrix. Layers that read one tensor share theirs."""
    tapes, device = TapeCache(model), get_device(model)
    runner, source, gram = LayerwiseRunner([tapes], batches), None, None
    for key, layer in tapes[batches[0]][1].items():
        if layer.input is not source:
            layer_batches, moments = runner.advance_to_layer(key, sum(map(len, batches))), Moments()
            counts = {batch: paused.layer.rows for batch, (paused,) in layer_batches}
            sampled_rows = runner.sample_rows(counts, max(_MIN_ROWS, _ROWS_PER_FEATURE * layer.width), device)
            for (_, (paused,)), rows in zip(layer_batches, sampled_rows, strict=True):
                moments.add_rows(paused.layer.extract_features(paused.input, rows))
            source, gram = layer.input, moments.compute_gram(centred=False)[0] if moments.count else None
        if gram is not None and len(names := find_source_names(layer.weight)) == 1:
            yield names.pop(), gram
