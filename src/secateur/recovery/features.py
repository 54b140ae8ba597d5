"""Matching a student's intermediate features to its teacher's."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.models import get_device
from secateur.core.nested import list_tensors
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.epilogue import find_epilogue
from secateur.graph.labels import Axis
from secateur.graph.layers import find_single_layer_modules
from secateur.graph.record import Rename
from secateur.graph.rules.contract import CONVOLUTIONS
from secateur.graph.units import BoolArray

_MAX_TAPS = 12
_POOLED_WEIGHT = 3.0
"""Relative to a total weight of 1 for all the other taps."""
_POOLING = {"adaptive_avg_pool2d", "avg_pool2d", "mean"}


@dataclass(frozen=True, eq=False)
class Tap:
    """A distilled feature: the input of a single-layer module, or the output of the module before pooling."""

    axis: Axis
    dim: int
    """Of the channels, counted from the end."""
    pooled: bool = False


def _find_pooled_tap(graph: DependencyGraph) -> dict[str, Tap]:
    """The last feature map before pooling, which carries far more information about an image than its mean."""
    ops = graph.trace.tape.ops
    maps = (value for op in reversed(ops) for value in op.outputs if value.from_input and len(value.shape) == 4)
    last = next((value for value in maps if min(value.shape[2:]) > 1), None)
    if last is None or last.producer is None or not any(op.family in CONVOLUTIONS for op in ops):
        return {}
    readers = {op.family for op in graph.trace.tape.readers.get(last, [])}
    later_modules = {name for op in ops[last.producer.index + 1 :] for name in op.scope}
    enclosing = [name for name in last.producer.scope if name and name not in later_modules]
    if not enclosing or not readers & _POOLING:
        return {}
    return {enclosing[0]: Tap(graph.propagator.get_value_axes(last)[1], -3, pooled=True)}


def find_taps(graph: DependencyGraph) -> dict[str, Tap]:
    """Tap the residual stream: the input of the first layer after each residual sum, and of the last layer.

    Features inside a branch are not matched, since its channels must change to compensate for the pruned ones.
    """
    tape, layers = graph.trace.tape, graph.layers
    names = {key: name for name, key in find_single_layer_modules(graph.model, tape, layers).items()}
    candidates: dict[str, Tap] = {}
    stream_names, after_sum = [], False
    for position, (key, layer) in enumerate(layers.items()):
        if position and key in names and len(layer.dims) == 1:
            dim, axes = layer.dims[0], graph.propagator.get_value_axes(layer.input)
            candidates[names[key]] = Tap(axes[dim], dim - len(layer.input.shape))
            if after_sum:
                stream_names.append(names[key])
            after_sum = False
        after_sum |= find_epilogue(tape, layer).shortcut is not None
    selected = list(dict.fromkeys([*stream_names, *list(candidates)[-1:]] if stream_names else candidates))
    indices = np.linspace(len(selected) - 1, 0, min(len(selected), _MAX_TAPS)).round().astype(int)
    return {selected[index]: candidates[selected[index]] for index in indices} | _find_pooled_tap(graph)


class FeatureMatcher:
    """The relative squared error at each tap, over the kept channels and the non-padding tokens."""

    def __init__(self, graph: DependencyGraph, keep_mask: BoolArray, rename: Rename = str) -> None:
        self.taps, self.device, self._rename = find_taps(graph), get_device(graph.model), rename
        self.select_channels(keep_mask)
        self._targets: defaultdict[str, deque[Tensor]] = defaultdict(deque)

    def select_channels(self, keep_mask: BoolArray) -> None:
        indices = {name: keep_mask[tap.axis].nonzero()[0] for name, tap in self.taps.items()}
        self.kept_indices = {name: torch.as_tensor(array, device=self.device) for name, array in indices.items()}

    def _select_rows(self, name: str, features: Tensor, batch: Batch) -> Tensor:
        rows = features.movedim(self.taps[name].dim, -1)
        if rows.shape[-1] != len(self.kept_indices[name]):
            rows = rows.index_select(-1, self.kept_indices[name])
        mask = batch.get_row_mask(rows.numel() // rows.shape[-1])
        return rows if mask is None else rows.reshape(-1, rows.shape[-1])[mask.to(rows.device)]

    @contextmanager
    def _register_hooks(
        self, model: nn.Module, hook: Callable[[str, Tensor], None], rename: Rename = str
    ) -> Iterator[None]:
        def forward_hook(name: str, _: nn.Module, inputs: Any, *output: Any) -> None:
            features = next(iter(list_tensors(output or inputs[:1])), None)
            if features is not None and features.ndim >= max(2, -self.taps[name].dim):
                hook(name, features)

        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if tap := self.taps.get(name := rename(name)):
                    register: Any = module.register_forward_hook if tap.pooled else module.register_forward_pre_hook
                    hooks.enter_context(register(partial(forward_hook, name)))
            yield

    def record_features(self, teacher: nn.Module, batch: Batch) -> Any:
        def record_target(name: str, features: Tensor) -> None:
            self._targets[name].append(self._select_rows(name, features, batch).to(torch.float32, copy=True))

        self._targets.clear()
        return self._register_hooks(teacher, record_target)

    def compare_features(self, student: nn.Module, batch: Batch, errors: list[Tensor]) -> Any:
        def append_error(name: str, features: Tensor) -> None:
            actual = self._select_rows(name, features, batch)
            if self._targets[name] and (expected := self._targets[name].popleft()).shape == actual.shape:
                weight = _POOLED_WEIGHT if self.taps[name].pooled else 1 / len(self.taps)
                errors.append(weight * (actual - expected).square().mean() / (expected.square().mean() + 1e-12))

        return self._register_hooks(student, append_error, self._rename)
