"""Removing whole layers, or experts that are modules, from their containers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from secateur.checkpoint.manifest import Manifest
from secateur.checkpoint.transforms.protocol import get_stored_module
from secateur.core.errors import CheckpointError
from secateur.graph.configs import read_entry
from secateur.graph.layer_cuts import LayerCut


class RemoveLayers:
    def describe_model(self, model: nn.Module) -> dict[str, Any]:
        return {}  # the history, which SliceChannels stores, includes the layers

    def replay_change(self, model: nn.Module, manifest: Manifest, weights: Mapping[str, Tensor]) -> nn.Module:
        # A container's name is the one that it has once the containers around it are cut.
        for name, stack in sorted(manifest.layers.items(), key=lambda item: len(item[0])):
            children = get_stored_module(model, name)._modules.values()
            if len(children) != stack.size or None in children:
                raise CheckpointError(f"its '{name}' does not have {stack.size} modules")
            for path in stack.config:
                value = read_entry(getattr(model, "config", None), path)
                if (len(value) if isinstance(value, list | tuple) else value) != stack.size:
                    raise CheckpointError(f"its 'config.{path}' does not describe {stack.size} layers")
            model = LayerCut(name, stack.size, stack.kept, stack.config).apply_to(model)
        return model
