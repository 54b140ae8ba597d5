"""Slicing parameters and buffers, and patching the attributes that hold their sizes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from secateur.checkpoint import history
from secateur.checkpoint.manifest import History, Manifest
from secateur.graph.dropped import Dropped


class SliceChannels:
    def describe_model(self, model: nn.Module) -> dict[str, Any]:
        dropped = [name for name, module in model.named_modules() if isinstance(module, Dropped)]
        return dict(history.remove_modules(history.get_history(model) or History(), dropped))

    def replay_change(self, model: nn.Module, manifest: Manifest, weights: Mapping[str, Tensor]) -> nn.Module:
        return history.rebuild_cut(manifest, model).apply_to(model)
