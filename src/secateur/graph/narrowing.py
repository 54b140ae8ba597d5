"""Restricting the normalization layers of a dense model to the channels that pruning will keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.models import get_state
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.op_context import OpContext
from secateur.graph.surgery import KeptIndices, get_kept_indices, restore_shape, slice_tensor
from secateur.graph.units import BoolArray


def _find_norm_modules(graph: DependencyGraph, keep_mask: BoolArray) -> dict[str, KeptIndices]:
    """Return the kept input indices of each module that only normalises over a pruned axis."""
    contexts_by_module: dict[str, list[OpContext]] = {}
    for ctx in graph.trace.op_contexts:
        if ctx.op.outputs and any(value.from_input for value in ctx.op.inputs):
            contexts_by_module.setdefault(ctx.op.module, []).append(ctx)
    kept_by_module = {}
    for name, contexts in contexts_by_module.items():
        if any(ctx.is_size_dependent for ctx in contexts) and not any(graph.model.get_submodule(name).children()):
            source = next(value for value in contexts[0].op.inputs if value.from_input)
            kept = get_kept_indices(graph.propagator.get_value_axes(source), keep_mask)
            kept_outputs = get_kept_indices(graph.propagator.get_value_axes(contexts[-1].op.outputs[0]), keep_mask)
            if kept and kept == kept_outputs and not any(ctx.macs for ctx in contexts):
                kept_by_module[name] = {dim - len(source.shape): indices for dim, indices in kept.items()}
    return kept_by_module


class NarrowedNorms:
    """Hooks that run each pruned norm on the kept channels, and interpolate to its output by `blend_fraction`."""

    def __init__(self, graph: DependencyGraph, model: nn.Module, keep_mask: BoolArray) -> None:
        self.blend_fraction = 1.0
        self.cut, modules = graph.create_cut(keep_mask), _find_norm_modules(graph, keep_mask)
        pruned = self.cut.apply_to(graph.model) if modules else graph.model
        self._hooks = [
            (model.get_submodule(name), partial(self._run_pruned_norm, name, pruned.get_submodule(name), kept))
            for name, kept in modules.items()
        ]
        self._register_hooks()

    def _register_hooks(self) -> None:
        self._handles = [module.register_forward_hook(hook) for module, hook in self._hooks]

    @contextmanager
    def remove_hooks(self) -> Iterator[None]:
        for handle in self._handles:
            handle.remove()
        try:
            yield
        finally:
            self._register_hooks()

    def _run_pruned_norm(
        self, name: str, pruned: nn.Module, kept: KeptIndices, module: nn.Module, inputs: Any, output: Any
    ) -> Any:
        if len(inputs) != 1 or not isinstance(output, Tensor):
            return output
        kept = {dim % output.ndim: indices for dim, indices in kept.items()}
        state = {key: slice_tensor(t, self.cut.kept.get(f"{name}.{key}", {})) for key, t in get_state(module).items()}
        sliced = torch.func.functional_call(pruned.train(module.training), state, (slice_tensor(inputs[0], kept),))
        restored = restore_shape(sliced, tuple(output.shape), kept).to(output.dtype)
        return restored if self.blend_fraction == 1 else output.lerp(restored, self.blend_fraction)
