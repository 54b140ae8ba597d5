"""The latency of a layer on the block-sparse kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import nn

from secateur.cost.counts import FloatArray
from secateur.cost.shapes import LayerShape
from secateur.cost.workload import Workload
from secateur.sparse.blocks import Block, get_grid_shape
from secateur.sparse.layers import get_weight_matrix, sparsify_layer

_DENSITIES = np.array([0.1, 0.25, 0.5])


def sparsify_randomly(layer: nn.Module, block: Block, density: float) -> nn.Module:
    matrix = get_weight_matrix(layer)
    assert matrix is not None
    grid_shape = get_grid_shape((len(matrix), matrix.shape[1]), block)
    return sparsify_layer(layer, block, torch.rand(grid_shape, generator=torch.Generator().manual_seed(0)) < density)


def _time_variants(workload: Workload, shape: LayerShape, blocks: Sequence[Block]) -> list[float]:
    layer, batch = shape.build_layer(workload.device, workload.dtype)
    sparse = [sparsify_randomly(layer, block, density) for block in blocks for density in _DENSITIES]
    return workload.time_layers((variant, batch) for variant in [layer, *sparse])


def measure_block_latencies(
    workload: Workload, shape: LayerShape, blocks: Sequence[Block]
) -> tuple[float, dict[Block, FloatArray]]:
    """Return the dense latency, and for each block size the intercept and slope of latency against density."""
    key = ["layer", shape, "in blocks of", *(f"{rows}x{columns}" for rows, columns in blocks)]
    measure_times = partial(_time_variants, workload, shape, blocks)
    dense, *times = workload.table.get_or_measure_latencies(key, 1 + len(blocks) * len(_DENSITIES), measure_times)
    slopes, intercepts = np.polyfit(_DENSITIES, np.reshape(times, (len(blocks), -1)).T, 1)
    lines = np.stack([intercepts.clip(min=0), slopes.clip(min=1e-3 * dense)], 1)
    return dense + 1e-9, dict(zip(blocks, lines, strict=True))
