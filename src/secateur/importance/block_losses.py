"""The loss of each matrix at each block size and density, estimated by pruning a sample of its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor

from secateur.core.arithmetic import use_fast_matmul
from secateur.core.batch import Batch
from secateur.core.batching import take_leading_batches
from secateur.core.distributed import get_distributed_context
from secateur.core.models import get_device
from secateur.core.progress import track_progress
from secateur.core.schema import register_schema
from secateur.core.statistics import Moments, mirror_lower_triangle
from secateur.cost.counts import FloatArray
from secateur.graph.epilogue import find_epilogue
from secateur.graph.interpreter import recompute_value
from secateur.graph.layerwise import LayerwiseRunner
from secateur.graph.matrices import Matrix
from secateur.graph.tape_cache import TapeCache
from secateur.importance.block_pruning import Reconstruction, compute_block_means, compute_topk_mask
from secateur.importance.sensitivity import LayerSite, measure_sites
from secateur.importance.weight_metrics import Producer, WeightMetric, compute_weight_importances
from secateur.sparse.blocks import Block

DENSITIES = np.array([0.0, 0.04, 0.15, 0.45, 1.0])


@dataclass(frozen=True)
class BlockLossTuning:
    trial_rows: int = 32
    trial_rounds: int = 8
    """Reconstruction is the slow step, so each loss is estimated on a few output rows."""
    sample_count: int = 192
    rows_per_feature: int = 4
    min_rows: int = 4096
    """The losses only compare sparsities, so they use fewer rows than the final repair."""
    sensitivity_offset: float = 0.05
    """Of a layer's mean sensitivity, added to that of each output so that none is zero."""
    diagonal_gain: float = 1.01
    diagonal_gain_slope: float = 0.1
    """Added to the gain per feature per row: with few rows, correlations between inputs are spurious."""


_TUNING = BlockLossTuning()


@register_schema("MatrixLosses", "effects spread losses", spread="input_scale")
@dataclass(frozen=True, eq=False)
class MatrixLosses:
    effects: Tensor
    """The sensitivity to an error in each output."""
    input_scale: Tensor
    """The standard deviation or root mean square of each input."""
    losses: dict[Block, FloatArray]
    """At each of `DENSITIES`."""

    def compute_importance(self, matrix: Tensor) -> Tensor:
        """The loss from removing each weight individually."""
        return (matrix * self.input_scale.to(matrix.device)).square() * self.effects.to(matrix.device)[:, None]


def _measure_effects(tapes: TapeCache, batches: Sequence[Batch], matrices: Sequence[Matrix], seed: int) -> list[Tensor]:
    sites = [LayerSite(matrix.key, matrix.layer, get_device(tapes.model)) for matrix in matrices]
    measure_sites(tapes, take_leading_batches(batches, _TUNING.sample_count), sites, seed)
    energies = [site.outputs.energy.cpu() for site in sites]
    # A layer that the gradient did not reach has an unknown sensitivity rather than none.
    mean_effect = float(np.mean([float(effects.mean()) for effects in energies])) or 1.0
    return [effects + _TUNING.sensitivity_offset * (float(effects.mean()) or mean_effect) for effects in energies]


def _measure_gram(runner: LayerwiseRunner, matrix: Matrix, centred: bool, device: torch.device) -> Tensor:
    layer, moments = matrix.layer, Moments()
    layer_batches = runner.advance_to_layer(matrix.key, _TUNING.sample_count)
    counts = {batch: paused.layer.rows for batch, (paused,) in layer_batches}
    sampled_rows = runner.sample_rows(counts, max(_TUNING.rows_per_feature * layer.width, _TUNING.min_rows), device)
    for (_, (paused,)), rows in zip(layer_batches, sampled_rows, strict=True):
        moments.add_rows(paused.layer.extract_features(paused.input, rows))
    moments.reduce_across_ranks()
    gram = mirror_lower_triangle(moments.compute_gram(centred)[0])
    gram.diagonal().mul_(_TUNING.diagonal_gain + _TUNING.diagonal_gain_slope * layer.width / max(moments.count, 1))
    return gram


def _measure_curve(
    solver: Reconstruction, matrix: Tensor, effects: Tensor, importance: Tensor, block: Block, rounds: int, fixed: bool
) -> FloatArray:
    """The loss at each density: the importance removed from `matrix`, times the ratio of loss to it on trial rows."""
    scores, area = compute_block_means(importance, block), block[0] * block[1]
    weight_costs = (matrix * solver.input_scale).square() * effects[:, None]
    costs = compute_block_means(weight_costs, block) * area if fixed else scores * area
    trial_count = min(len(scores), ceil(_TUNING.trial_rows / block[0]))
    block_rows = torch.linspace(0, len(scores) - 1, trial_count).round().long()
    rows = (block_rows[:, None] * block[0] + torch.arange(block[0])).flatten()
    rows = rows[rows < len(matrix)].to(matrix.device)
    losses = [float(effects @ solver.compute_errors(matrix))]
    for density in DENSITIES[1:-1]:
        mask = compute_topk_mask(scores, ceil(density * scores.numel()))
        kept = mask[block_rows] if fixed else int(mask[block_rows].sum())
        sparse = solver.solve_weights(matrix[rows], effects[rows], block, kept, rounds)[0]
        removed = costs * ~mask
        trial_loss = float(effects[rows] @ solver.compute_errors(sparse - matrix[rows]))
        losses.append(trial_loss / (float(removed[block_rows].sum()) + 1e-30) * float(removed.sum()))
    return np.maximum.accumulate(np.nan_to_num([0, *losses[::-1]]))[::-1]


@use_fast_matmul()
def measure_losses(
    tapes: TapeCache,
    batches: Sequence[Batch],
    matrices: Mapping[Matrix, Sequence[Block]],
    importances: Mapping[Matrix, Tensor],
    reconstructs: bool,
    seed: int,
) -> list[MatrixLosses]:
    """`importances`, where given, choose the blocks. Otherwise reconstruction does."""
    runner, device, results = LayerwiseRunner([tapes], batches, seed), get_device(tapes.model), []
    all_effects = _measure_effects(tapes, batches, list(matrices), seed)
    rounds = _TUNING.trial_rounds if reconstructs else 0
    progress = track_progress(matrices.items(), "Trying block sizes")
    for (matrix, blocks), effects in zip(progress, all_effects, strict=True):
        centred = reconstructs and find_epilogue(matrix.tape, matrix.layer).offset is not None
        solver = Reconstruction(matrix.reorder_gram(_measure_gram(runner, matrix, centred, device)))
        weights, effects = matrix.to_rows(recompute_value(matrix.layer.weight, tapes.state)), effects.to(device)
        result = MatrixLosses(effects.cpu(), solver.input_scale.cpu(), {})
        fixed = matrix in importances
        importance = importances[matrix] if fixed else result.compute_importance(weights)
        measure_curve = partial(_measure_curve, solver, weights, effects, importance, rounds=rounds, fixed=fixed)
        measure_curves = partial(lambda function, subset: list(map(function, subset)), measure_curve)
        curves = get_distributed_context().map_across_ranks(measure_curves, blocks)
        result.losses.update(zip(blocks, curves, strict=True))
        results.append(result)
    return results


def compute_weight_scores(
    metric: WeightMetric, matrices: Sequence[Matrix], tapes: TapeCache, batches: Sequence[Batch]
) -> dict[Matrix, Tensor]:
    """Each weight's importance under one of the metrics of channel pruning. Unmasked matrices have none."""
    producers = [Producer(m.layer.weight, np.zeros(m.shape[0], dtype=np.int64), m.key, m.layer) for m in matrices]
    importances = compute_weight_importances(metric, producers, tapes, batches)
    return {m: m.to_rows(scores).abs() for m, scores in zip(matrices, importances, strict=True) if scores is not None}
