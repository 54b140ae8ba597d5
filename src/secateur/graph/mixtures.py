"""Finding the mixtures of experts on a tape, and removing experts from them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from secateur.core.models import get_state
from secateur.graph.attributes import list_integer_attributes
from secateur.graph.configs import StockCut, read_settings
from secateur.graph.layer_cuts import LayerCut
from secateur.graph.layers import find_source_names
from secateur.graph.stacks import has_prefix, join_names
from secateur.graph.tape import Op, Tape, Value, get_op_family

_SELECTIONS = "topk", "argmax", "max", "sort", "argsort"
_COUNT_NAME = re.compile(r"^(?!.*(per_tok|top|shared|selected|active|capacity|size|dim|idx)).*expert")
_MAX_ROUTER_OPS = 16


@dataclass(frozen=True, eq=False)
class Mixture:
    module: str
    router: str
    expert_count: int
    tensors: dict[str, int]
    """The dimension along which each tensor lists the experts, the router's included."""
    stacks: list[str]
    """The containers that have one module per expert."""
    top_k: int
    group_count: int
    """Of the equal groups within which the router first selects, and which must stay equal."""


def _find_router(value: Value) -> tuple[str, int] | None:
    """The weight that computed the scores in `value`, and their count."""
    for _ in range(_MAX_ROUTER_OPS):
        if (op := value.producer) is None:
            break
        matrices = [operand for operand in op.inputs if not operand.from_input and len(operand.shape) == 2]
        if op.family in ("linear", "mm", "addmm", "matmul") and matrices:
            names = find_source_names(matrices[0])
            return (names.pop(), value.shape[-1]) if len(names) == 1 else None
        value = next((operand for operand in op.inputs if operand.from_input), value)
    return None


def _describe_mixture(model: nn.Module, weight: str, count: int, selections: Sequence[Op]) -> Mixture | None:
    router = name = weight.rpartition(".")[0]
    while True:
        module = model.get_submodule(name)
        state = {join_names(name, key): tensor for key, tensor in get_state(module).items()}
        owners = {key.rpartition(".")[0] for key, tensor in state.items() if tensor.ndim == 3 and len(tensor) == count}
        containers = (item for item in module.named_modules() if isinstance(item[1], nn.ModuleList | nn.ModuleDict))
        stacks = [join_names(name, key) for key, container in containers if len(container._modules) == count]
        stacks = [stack for stack in stacks if not has_prefix([weight], [stack])]
        if owners or stacks:
            break
        if not name:
            return None
        name = name.rpartition(".")[0]
    tensors = {weight: list(state[weight].shape).index(count)}
    for key, tensor in state.items():
        owner = key.rpartition(".")[0]
        if owner in owners and tensor.shape[:1] == (count,):
            tensors.setdefault(key, 0)
        elif owner in (name, router, router.rpartition(".")[0]) and tensor.shape in ((count,), (1, count)):
            tensors.setdefault(key, tensor.ndim - 1)
    shapes = [op.inputs[0].shape for op in selections]
    top_k = max(op.arguments.get("k", 1) for op, shape in zip(selections, shapes, strict=True) if shape[-1] == count)
    groups = [shape[-2] for shape in shapes if len(shape) > 2 and shape[-1] < count == shape[-2] * shape[-1]]
    return Mixture(name, router, count, tensors, stacks, top_k, max(groups, default=1))


def find_mixtures(model: nn.Module, tape: Tape) -> list[Mixture]:
    selections: dict[tuple[str, int], list[Op]] = {}
    for op in tape.ops:
        if op.family in _SELECTIONS and op.inputs[0].shape and (router := _find_router(op.inputs[0])):
            selections.setdefault(router, []).append(op)
    routers = (
        (*router, ops) for router, ops in selections.items() if any(op.inputs[0].shape[-1] == router[1] for op in ops)
    )
    return [mixture for router in routers if (mixture := _describe_mixture(model, *router))]


def create_expert_cuts(model: nn.Module, kept: Mapping[Mixture, list[int]]) -> list[StockCut | LayerCut]:
    """All mixtures in `kept` have equally many experts, before and after, as one config entry requires."""
    ((before, after),) = {(mixture.expert_count, len(experts)) for mixture, experts in kept.items()}
    routers = {mixture.router for mixture in kept}
    sizes = {
        ref: after
        for name, module in model.named_modules()
        for ref, value in list_integer_attributes(module, name)
        if value == before and "." not in ref.name
        if _COUNT_NAME.match(ref.name) or (name in routers and ref.name == "out_features")
    }
    entries = read_settings(getattr(model, "config", None)).items()
    settings = {path: after for path, value in entries if value == before and _COUNT_NAME.match(path.split(".")[-1])}
    tensors = {name: {dim: experts} for mixture, experts in kept.items() for name, dim in mixture.tensors.items()}
    stacks = (LayerCut(stack, before, experts) for mixture, experts in kept.items() for stack in mixture.stacks)
    return [StockCut(tensors, sizes, settings), *stacks]


class RoutingMask(TorchDispatchMode):
    """Hides the `removed` experts from a router, and records which experts it selects."""

    def __init__(self, mixture: Mixture, removed: Sequence[int]) -> None:
        super().__init__()
        self._mixture, self.selected = mixture, torch.empty(0, 1, dtype=torch.long)
        self._mask = torch.isin(torch.arange(mixture.expert_count), torch.tensor(removed, dtype=torch.long))

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        family, groups = get_op_family(func), self._mixture.group_count
        if family not in (*_SELECTIONS, "softmax", "sigmoid") or not args[0].is_floating_point():
            return func(*args, **(kwargs or {}))
        scores: Tensor = args[0]
        is_flat = scores.shape[-1:] == self._mask.shape
        if is_flat or (scores.ndim > 2 and scores.shape[-2:] == (groups, len(self._mask) // groups)):
            mask = (self._mask if is_flat else self._mask.view(groups, -1)).to(scores.device)
            scores = scores.masked_fill(mask, -torch.inf)
        result = func(scores, *args[1:], **(kwargs or {}))
        indices = result[-1] if isinstance(result, tuple) else result
        if is_flat and family in _SELECTIONS and not indices.is_floating_point():
            self.selected = indices.reshape(scores.numel() // len(self._mask), -1)[:, : self._mixture.top_k]
        return result


@contextmanager
def mask_experts(model: nn.Module, kept: Mapping[Mixture, list[int]]) -> Iterator[None]:
    """Route to the `kept` experts alone, which is what removing the others must amount to."""
    with ExitStack() as hooks:
        for mixture, experts in kept.items():
            mask = RoutingMask(mixture, [index for index in range(mixture.expert_count) if index not in experts])
            module, scope = model.get_submodule(mixture.module), ExitStack()

            def enter_mask(*_: Any, mask: RoutingMask = mask, scope: ExitStack = scope) -> None:
                scope.enter_context(mask)

            hooks.enter_context(module.register_forward_pre_hook(enter_mask))
            hooks.enter_context(module.register_forward_hook(lambda *_, scope=scope: scope.close(), always_call=True))
        yield
