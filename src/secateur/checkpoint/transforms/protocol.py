"""The `Transform` protocol."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from secateur.checkpoint.manifest import Manifest
from secateur.core.errors import CheckpointError


class Transform(Protocol):
    """One kind of structural change that a pruner makes, as a checkpoint stores and replays it."""

    def describe_model(self, model: nn.Module) -> dict[str, Any]:
        """The fields of the manifest that record this change to `model`."""

    def replay_change(self, model: nn.Module, manifest: Manifest, weights: Mapping[str, Tensor]) -> nn.Module:
        """Give `model`, a copy on the meta device, the modules and shapes that `manifest` records."""


def get_stored_module(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise CheckpointError(f"it has no module '{name}'") from None
