"""Replacing the modules of a residual branch by constants."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from secateur.checkpoint.manifest import DroppedModule, Manifest
from secateur.checkpoint.transforms.protocol import get_stored_module
from secateur.graph.dropped import Dropped, replace_module


class DropModules:
    def describe_model(self, model: nn.Module) -> dict[str, Any]:
        modules = model.named_modules()
        return {"dropped": [DroppedModule(module=name, items=m.items) for name, m in modules if isinstance(m, Dropped)]}

    def replay_change(self, model: nn.Module, manifest: Manifest, weights: Mapping[str, Tensor]) -> nn.Module:
        for entry in manifest.dropped:
            replacement = Dropped(entry.items, weights.get(f"{entry.module}.constant"))
            replace_module(model, get_stored_module(model, entry.module), replacement)
        return model
