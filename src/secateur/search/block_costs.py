"""The cost savings and the predicted loss of each matrix at each density."""

from collections.abc import Mapping
from functools import partial
from math import prod

import numpy as np
from scipy.interpolate import PchipInterpolator
from torch import nn

from secateur.core.models import copy_model
from secateur.cost.block_latency import sparsify_randomly
from secateur.cost.counts import FloatArray
from secateur.cost.workload import Workload
from secateur.graph.matrices import Matrix
from secateur.importance.block_losses import DENSITIES
from secateur.search.densities import CANDIDATE_DENSITIES, DensityOptions
from secateur.search.screening import Screening
from secateur.sparse.blocks import Block, count_stored_bytes, get_grid_shape

_ANCHOR_DENSITIES = 1.0, 0.3, 0.1
_MIN_LATENCY_SAVING = 0.03


class BlockCostModel:
    """Layer timings, scaled to the measured latency of whole models with random sparsity patterns."""

    def __init__(self, screening: Screening, workloads: Mapping[str, Workload], matrices: list[Matrix]) -> None:
        self.screening, self.shapes = screening, {matrix.module: matrix.shape for matrix in matrices}
        self.sample_count = len(next(iter(workloads.values())).graph.trace.batch)
        self.scales: dict[str, float] = {}
        self.dense: dict[str, float] = {}
        for name, workload in workloads.items():
            build_anchors = partial(self._build_anchors, name, workload)
            fitted = workload.fit_coefficients("blocks", len(_ANCHOR_DENSITIES), build_anchors)
            self.scales[name] = fitted[0]
            self.dense[name] = self.compute_total_latency(name) + fitted[2]

    def _build_anchors(self, name: str, workload: Workload) -> list[tuple[nn.Module, float, float]]:
        anchors, candidates = [], self.screening.select_candidates()
        for density in _ANCHOR_DENSITIES:
            model, total = workload.graph.model if density == 1 else copy_model(workload.graph.model), 0.0
            for module, (dense, lines) in self.screening.lines[name].items():
                blocks = candidates[self.shapes[module]]
                block = blocks[len(blocks) // 2]
                sparse = float(lines[block] @ [1, density]) if density < 1 else np.inf
                if sparse < dense:
                    model.set_submodule(module, sparsify_randomly(model.get_submodule(module), block, density))
                total += min(sparse, dense)
            anchors.append((model, total, 0.0))
        return anchors

    def compute_total_latency(self, name: str) -> float:
        """The summed latency of the dense model's matrices."""
        return self.scales[name] * sum(dense for dense, _ in self.screening.lines[name].values())

    def compute_matrix_latency(self, name: str, matrix: Matrix) -> float:
        """The dense latency of `matrix`, which channel pruning may have narrowed since it was timed."""
        narrowed = prod(matrix.shape) / prod(self.shapes[matrix.module])
        return self.scales[name] * self.screening.lines[name][matrix.module][0] * narrowed

    def list_options(self, matrix: Matrix, block: Block, losses: FloatArray, may_be_slower: bool) -> DensityOptions:
        block_count, weight_count = prod(get_grid_shape(matrix.shape, block)), prod(matrix.shape)
        counts = np.floor(CANDIDATE_DENSITIES * block_count).clip(min=1).astype(np.int64)
        removed, itemsize = weight_count - counts * prod(block), matrix.layer.weight.dtype.itemsize
        stored_bytes = np.array([count_stored_bytes(matrix.shape, block, count, itemsize) for count in counts.tolist()])
        macs = removed * matrix.layer.rows / self.sample_count
        savings = {"macs": macs, "params": removed, "bytes": weight_count * itemsize - stored_bytes}
        is_allowed = (removed > 0) & (may_be_slower or self.screening.has_fast_block(self.shapes[matrix.module]))
        for name, matrix_lines in self.screening.lines.items():
            dense, lines = matrix_lines[matrix.module]
            saved = 1 - (lines[block][0] + lines[block][1] * counts / block_count) / dense
            savings[name] = saved * self.compute_matrix_latency(name, matrix)
            is_allowed &= may_be_slower | (saved > _MIN_LATENCY_SAVING)
        # The cube root of the loss is nearly linear in the square root of the density.
        curve = PchipInterpolator(np.sqrt(DENSITIES), np.cbrt(losses))(np.sqrt(counts / block_count)) ** 3
        curve = np.where(is_allowed, curve + 1e-9 * (1 - counts / block_count) ** 2, np.inf)
        return DensityOptions(
            counts, np.append(curve, 0), {name: np.append(saving, 0.0) for name, saving in savings.items()}
        )
