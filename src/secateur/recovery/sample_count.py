"""The fewest calibration samples that determine a recovery."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from secateur.core.batch import Batch
from secateur.core.errors import DataError
from secateur.graph.dependency_graph import DependencyGraph

_ROWS_PER_FEATURE = 2
"""One row per feature makes a least-squares fit unique, but leaves it dominated by noise."""
_SUFFICIENT_SAMPLES = 16
"""From this many samples the ridge keeps an underdetermined layer, such as a head, near its dense weights."""


def _count_unpadded_elements(batch: Batch) -> float:
    masks = batch.get_token_masks()
    return batch.element_count * (float(masks[0].float().mean()) if masks else 1.0)


def check_sample_count(graph: DependencyGraph, batches: Sequence[Batch], recover: str) -> None:
    """Raise DataError if `batches` leave the layers with half of the weights underdetermined."""
    layers, sample_count = graph.refittable_layers.values(), sum(map(len, batches))
    if not layers or sample_count >= _SUFFICIENT_SAMPLES:
        return
    # A layer's rows are tokens or pixels, so they grow with the size of the input.
    scale = max(sum(map(_count_unpadded_elements, batches)), 1) / sample_count / graph.trace.batch.element_count
    required_counts = [_ROWS_PER_FEATURE * layer.width / (layer.rows * scale) for layer in layers]
    weight_counts = [layer.width * layer.outputs for layer in layers]
    median = np.quantile(required_counts, 0.5, weights=weight_counts, method="inverted_cdf")
    if sample_count < (required := min(ceil(median), _SUFFICIENT_SAMPLES)):
        raise DataError(
            f"Calibration has {sample_count} sample{'s' if sample_count > 1 else ''}, too few to determine "
            f"recover={recover!r} for this model. Give at least {required} in `data` and `samples`. "
            "Several hundred give a much better result."
        )
