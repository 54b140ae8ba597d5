"""The analogue of adaptive BatchNorm for networks without it: match each layer's dense output statistics."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch

type Statistics = tuple[Tensor, Tensor]
"""The mean and the standard deviation of each channel."""


class OutputMatcher:
    """Hooks on the modules in `dims`, which gives the channel dimension of each one's output.

    Those in `mean_only` feed a sum, where a larger variance would only add noise.
    """

    def __init__(self, model: nn.Module, dims: Mapping[str, int], mean_only: Collection[str]) -> None:
        self.model, self.dims, self.mean_only = model, dims, mean_only
        self._records: dict[str, list[Tensor]] = {}
        self._batch: Batch | None = None

    @contextmanager
    def match_statistics(self, targets: Mapping[str, Statistics], sources: Mapping[str, Statistics]) -> Iterator[None]:
        """Map outputs from their `sources` statistics, or else from each batch's, to `targets`."""
        with ExitStack() as hooks:
            for name in self.dims:
                hook = partial(self._match_output, name, targets.get(name), sources.get(name))
                hooks.enter_context(self.model.get_submodule(name).register_forward_hook(hook))
            yield

    def measure_statistics(self, batches: Sequence[Batch], targets: Mapping[str, Statistics]) -> dict[str, Statistics]:
        """Each module's statistics while the modules before it are being matched."""
        self._records = {}
        with self.match_statistics(targets, {}):
            for self._batch in batches:
                self._batch.run_model(self.model)
        pooled = {name: torch.stack(parts).mean(0) for name, parts in self._records.items()}
        return {name: (mean, variance.sqrt()) for name, (mean, variance) in pooled.items()}

    def _match_output(
        self, name: str, target: Statistics | None, source: Statistics | None, _: nn.Module, inputs: Any, output: Tensor
    ) -> Tensor:
        dim = self.dims[name]
        channels_last = output.movedim(dim, -1)
        if source is None:
            rows = channels_last.reshape(-1, output.shape[dim])
            mask = self._batch.get_row_mask(len(rows)) if self._batch is not None else None
            rows = (rows if mask is None else rows[mask.to(rows.device)]).float()
            mean = rows.mean(0)
            variance = (rows - mean).square().mean(0)
            self._records.setdefault(name, []).append(torch.stack([mean, variance]))
            source = mean, variance.sqrt()
        if target is None:
            return output
        gain = (target[1] / source[1]).nan_to_num(1).clamp(*((1, 1) if name in self.mean_only else (0.5, 2)))
        return torch.addcmul((target[0] - gain * source[0]).to(output), channels_last, gain.to(output)).movedim(-1, dim)
