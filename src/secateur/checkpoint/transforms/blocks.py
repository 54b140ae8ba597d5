"""Replacing dense layers by block-sparse ones."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from secateur.checkpoint.manifest import Manifest, PackedLayer
from secateur.checkpoint.transforms.protocol import get_stored_module
from secateur.core.errors import CheckpointError
from secateur.graph.dropped import replace_module
from secateur.sparse.layers import BlockSparse, build_from_packed


def _load_packed_layer(model: nn.Module, layer: PackedLayer, weights: Mapping[str, Tensor]) -> nn.Module:
    dense = get_stored_module(model, layer.module)
    names = [f"{layer.module}.{part}".lstrip(".") for part in ("values", "columns", "offsets")]
    if missing := [name for name in names if name not in weights]:
        raise CheckpointError(f"the checkpoint lacks '{missing[0]}'")
    try:
        packed = build_from_packed(dense, (layer.block[0], layer.block[1]), *(weights[name] for name in names))
    except CheckpointError as error:
        raise CheckpointError(f"at '{layer.module}': {str(error).removesuffix('.')}") from None
    # The packed layer has its own copy of a tied bias, which is correct only if it was stored twice.
    aliases = (n for n, p in model.named_parameters(remove_duplicate=False) if p is dense._parameters.get("bias"))
    if sum(name in weights for name in aliases) == 1:
        packed.bias = dense._parameters["bias"]
    return packed


class SparsifyBlocks:
    def describe_model(self, model: nn.Module) -> dict[str, Any]:
        layers = ((name, module) for name, module in model.named_modules() if isinstance(module, BlockSparse))
        return {"blocks": [PackedLayer(module=name, block=list(module.block)) for name, module in layers]}

    def replay_change(self, model: nn.Module, manifest: Manifest, weights: Mapping[str, Tensor]) -> nn.Module:
        for layer in manifest.blocks:
            packed = _load_packed_layer(model, layer, weights)
            if not layer.module:
                return packed
            replace_module(model, get_stored_module(model, layer.module), packed)
        return model
