"""The offline stage of block pruning: the candidate block sizes for each shape of matrix."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import log10, prod

import numpy as np

from secateur.core.errors import SecateurError
from secateur.core.progress import track_progress
from secateur.cost.block_latency import measure_block_latencies
from secateur.cost.counts import FloatArray
from secateur.cost.workload import Workload
from secateur.graph.matrices import Matrix
from secateur.search.blocks import Blocks
from secateur.sparse.blocks import CPU_BLOCKS, GPU_BLOCKS, Block, Shape, list_block_shapes

_REFERENCE_DENSITY = 0.25
_MAX_LATENCY_RATIO = 0.97
"""A larger block has to be faster by more than the noise of timing."""


def list_block_sizes(settings: Blocks, workload: Workload) -> tuple[list[Block], list[Block], list[Block]]:
    """The sizes that have kernels, those requested, and those within `max_area`, smallest first."""
    machine = workload.table.machine
    supported = GPU_BLOCKS if machine.device == "cuda" else CPU_BLOCKS
    if workload.table.is_local:
        supported = list_block_shapes(workload.device, workload.dtype)
    if not supported:
        raise SecateurError(
            f"There is no block-sparse kernel for {machine.dtype} on {machine.processor}. A GPU needs "
            "Triton, compute capability 8.0, and a model in float16 or bfloat16."
        )
    sizes = sorted({(int(rows), int(columns)) for rows, columns in settings.sizes or supported}, key=prod)
    if unknown := [size for size in sizes if size not in supported]:
        raise SecateurError(f"This device has no kernel for blocks of {unknown[0]}. It has {supported}.")
    allowed = [size for size in sizes if prod(size) <= (settings.max_area or prod(size))]
    if not allowed:
        raise SecateurError(f"max_area={settings.max_area} leaves no block size: the smallest is {sizes[0]}.")
    return supported, sizes, allowed


class Screening:
    """`lines[name][matrix]` is a matrix's dense latency, and its (intercept, slope) in density by block size."""

    def __init__(self, settings: Blocks, workloads: Mapping[str, Workload], matrices: Sequence[Matrix]) -> None:
        supported, requested, self.sizes = list_block_sizes(settings, next(iter(workloads.values())))
        self.lines: dict[str, dict[str, tuple[float, dict[Block, FloatArray]]]] = {name: {} for name in workloads}
        times: defaultdict[Shape, FloatArray] = defaultdict(lambda: np.zeros(1 + len(self.sizes)))
        for matrix in track_progress(matrices, "Timing block sizes"):
            for name, workload in workloads.items():
                shape = workload.get_layer_shape(matrix.layer)
                assert shape is not None
                dense, lines = self.lines[name][matrix.module] = measure_block_latencies(workload, shape, supported)
            times[matrix.shape] += np.append(dense, np.stack([lines[b] for b in self.sizes]) @ [1, _REFERENCE_DENSITY])
        self.latency_fractions = {shape: row[1:] / row[0] for shape, row in times.items()}
        self.threshold = settings.max_latency
        fast_counts = [int((fractions <= self.threshold).sum()) for fractions in self.latency_fractions.values()]
        self.space = {
            "initial": len(matrices) * log10(len(requested)),
            "shared": len(times) * log10(len(requested)),
            "area": len(times) * log10(len(self.sizes)),
            "latency": sum(log10(max(count, 1)) for count in fast_counts),
            "screened": sum(log10(len(blocks)) for blocks in self.select_candidates().values()),
        }

    def select_candidates(self) -> dict[Shape, list[Block]]:
        """For each shape, sizes that grow in both area and speed. If none is within `threshold`, the fastest."""
        candidates = {}
        for shape, fractions in self.latency_fractions.items():
            blocks, fastest = [], np.inf
            for index in np.lexsort([fractions, list(map(prod, self.sizes))]):
                if fractions[index] <= min(self.threshold, _MAX_LATENCY_RATIO * fastest):
                    blocks.append(self.sizes[index])
                    fastest = fractions[index]
            candidates[shape] = blocks or [self.sizes[fractions.argmin()]]
        return candidates

    def has_fast_block(self, shape: Shape) -> bool:
        return bool(self.latency_fractions[shape].min() <= self.threshold)
