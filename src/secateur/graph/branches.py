"""Finding the residual branches that can be removed from a model, and removing them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward
from secateur.core.errors import SecateurError
from secateur.core.models import get_state
from secateur.core.nested import list_tensors
from secateur.graph.dependency_graph import DependencyGraph, create_trial_mask
from secateur.graph.dropped import Dropped, replace_module
from secateur.graph.output_comparison import compute_output_error, get_tolerance, has_consistent_cache
from secateur.graph.residuals import find_residuals


class Branch(str):
    """The name of a branch's last module: an attention or MLP module, or its last layer."""

    modules: dict[str, int]
    """That module and those that only feed it, such as a norm, each with the `items` of its `Dropped` placeholder."""


def drop_branch(model: nn.Module, name: str) -> Dropped:
    """Replace the modules of branch `name` by placeholders, in place. `model` may have had channels pruned.

    `name` is an item of `find_branches`. Return the placeholder at `name`, whose `constant` may be set to the
    mean output of the replaced module.
    """
    if not isinstance(name, Branch):
        raise SecateurError(f"{name!r} must be an item of find_branches, which records the module's output layout.")
    placeholders = {module: Dropped(items) for module, items in name.modules.items()}
    for module, placeholder in placeholders.items():
        replace_module(model, model.get_submodule(module), placeholder)
    return placeholders[name]


def _record_output_layouts(model: nn.Module, batch: Batch, names: Sequence[str]) -> dict[str, int]:
    """Return `Dropped.items` for each module in `names` that runs once and has an output that `Dropped` can mimic."""
    calls_by_name: dict[str, list[int | None]] = {name: [] for name in names}

    def record_call(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        items = output if type(output) in (tuple, list) else [output]
        inputs = [item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)]
        returns_input = any(extra is item for extra in list_tensors(items[1:]) for item in inputs)
        is_supported = bool(items) and isinstance(items[0], Tensor) and not returns_input
        calls_by_name[name].append((len(items) if items is output else 0) if is_supported else None)

    with ExitStack() as hooks:
        for name in calls_by_name:
            hook = model.get_submodule(name).register_forward_hook(partial(record_call, name), with_kwargs=True)
            hooks.enter_context(hook)
        run_forward(model, batch)
    return {name: calls[0] for name, calls in calls_by_name.items() if len(calls) == 1 and calls[0] is not None}


def _find_candidates(graph: DependencyGraph) -> Iterator[Branch]:
    model = graph.model
    chains = [
        [name for name in residual.modules[:-1] if get_state(model.get_submodule(name))] + residual.modules[-1:]
        for residual in find_residuals(graph.trace)
    ]
    layouts = _record_output_layouts(model, graph.trace.batch, [name for chain in chains for name in chain])
    owner_counts = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for chain in chains:
        is_unshared = all(owner_counts[id(p)] == 1 for name in chain for p in model.get_submodule(name).parameters())
        if is_unshared and all(name in layouts for name in chain):
            branch = Branch(chain[-1])
            branch.modules = {name: layouts[name] for name in chain}
            yield branch


def _zero_output(_: nn.Module, __: Any, output: Any) -> Any:
    return torch.zeros_like(output) if isinstance(output, Tensor) else (torch.zeros_like(output[0]), *output[1:])


@contextmanager
def _drop_temporarily(model: nn.Module, branches: Sequence[Branch]) -> Iterator[None]:
    children = [(module, dict(module._modules)) for module in model.modules()]
    try:
        for branch in branches:
            drop_branch(model, branch)
        yield
    finally:
        for module, submodules in children:
            module._modules.update(submodules)


def _matches_zeroed_outputs(graph: DependencyGraph, model: nn.Module, branches: Sequence[Branch]) -> bool:
    """Whether dropping `branches` equals running them and zeroing their outputs."""
    traces = graph.propagator.traces
    batch = [trace.batch for trace in traces if not trace.training][-1]
    with ExitStack() as hooks:
        for branch in branches:
            hooks.enter_context(model.get_submodule(branch).register_forward_hook(_zero_output))
        expected = run_forward(model, batch)
    with _drop_temporarily(model, branches):
        if traces[-1].training:
            run_forward(model, batch, training=True)
        return compute_output_error(run_forward(model, batch), expected) <= get_tolerance(model)


def _can_drop(graph: DependencyGraph, pruned: nn.Module, branches: Sequence[Branch]) -> bool:
    try:
        with _drop_temporarily(graph.model, branches):
            is_cache_consistent = has_consistent_cache(graph.model, graph.trace.batch)
        return is_cache_consistent and _matches_zeroed_outputs(graph, pruned, branches)
    except Exception:  # the model's code may access any attribute of a removed module
        return False


def _filter_droppable(branches: list[Branch], can_drop: Callable[[list[Branch]], bool]) -> list[Branch]:
    """Find the droppable branches by bisection. Each trial keeps half, which exposes what dropping the rest breaks."""
    droppable = []
    for half in branches[: len(branches) // 2], branches[len(branches) // 2 :]:
        if half and can_drop(half):
            droppable += half
        elif len(half) > 1:
            droppable += _filter_droppable(half, can_drop)
    return droppable


def find_branches(graph: DependencyGraph) -> list[str]:
    """Return the names of the residual branches that `drop_branch` accepts, in execution order."""
    candidates = list(_find_candidates(graph))
    by_pattern: dict[str, list[Branch]] = {}
    for branch in candidates:
        by_pattern.setdefault(re.sub(r"\d+(?=\.)", "", branch), []).append(branch)
    # Under the trial mask two widths are equal only by constraint, so a placeholder's shape cannot match by chance.
    pruned = graph.create_cut(create_trial_mask(graph.units)).apply_to(graph.model) if candidates else graph.model
    can_drop = partial(_can_drop, graph, pruned)
    droppable = {branch for group in by_pattern.values() for branch in _filter_droppable(group, can_drop)}
    return [branch for branch in candidates if branch in droppable]
