"""The drop in accuracy by class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from secateur.evaluation.scoring import Score

_MAX_CLASSES = 10


def find_worst_classes(names: Mapping[int, str], dense: Score, pruned: Score) -> list[dict[str, Any]]:
    """The classes that lost the most samples."""
    if dense.classes is None:
        return []
    scored = dense.statistics[:, 1] > 0
    labels, indices, counts = np.unique(dense.classes[scored], return_inverse=True, return_counts=True)
    before, after = (np.bincount(indices, score.statistics[scored, 0]) for score in (dense, pruned))
    return [
        {
            "name": str(names.get(int(labels[i]), labels[i])),
            "label": int(labels[i]),
            "samples": int(counts[i]),
            "before": float(before[i] / counts[i]),
            "after": float(after[i] / counts[i]),
        }
        for i in np.argsort(after - before, kind="stable")[:_MAX_CLASSES]
        if after[i] < before[i]
    ]
