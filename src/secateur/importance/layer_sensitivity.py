"""How much an error in each layer's outputs costs, in a form that carries over to an exported graph."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.models import get_device
from secateur.graph.interpreter import recompute_value
from secateur.graph.tape_cache import TapeCache
from secateur.importance.sensitivity import LayerSite, measure_sites


def measure_layer_sensitivities(model: nn.Module, batches: Sequence[Batch], seed: int) -> dict[str, list[Tensor]]:
    """By module, for each of its layers: each output's squared gradient times the squared norm of its weights."""
    tapes = TapeCache(model)
    layers = {key: layer for key, layer in tapes[batches[0]][1].items() if layer.output_dim is not None}
    sites = {key: LayerSite(key, layer, get_device(model)) for key, layer in layers.items()}
    measure_sites(tapes, batches, list(sites.values()), seed)
    sensitivities, sample_count = defaultdict(list), sum(map(len, batches))
    with torch.no_grad():
        for key, layer in layers.items():
            norms = layer.to_matrix(recompute_value(layer.weight, tapes.state)).float().square().sum(2).flatten()
            sensitivities[layer.op.module].append((sites[key].outputs.energy * norms / sample_count).cpu())
    return dict(sensitivities)
