"""Constraints that are not on any tape: `keep`, unused parameters, and `nn.MultiheadAttention`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from secateur.core.errors import SecateurError
from secateur.core.models import get_state
from secateur.graph.attributes import AttributeRef
from secateur.graph.binding import Bindings
from secateur.graph.label_propagation import LabelPropagator
from secateur.graph.op_context import Axes
from secateur.graph.segments import find_boundaries


def find_kept_tensors(model: nn.Module, keep: Sequence[str]) -> list[str]:
    """Return the names of the parameters and buffers of the modules that match `keep`."""
    names = {id(tensor): name for name, tensor in get_state(model).items()}
    modules = dict(model.named_modules(remove_duplicate=False))
    kept_names = []
    for pattern in keep:
        matches = [module for name, module in modules.items() if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            examples = ", ".join(list(modules)[1:4])
            raise SecateurError(f"keep={pattern!r} matches no module. Module names look like: {examples}.")
        kept_names += [names[id(tensor)] for module in matches for tensor in get_state(module).values()]
    return kept_names


def pin_unused_parameters(model: nn.Module, propagator: LabelPropagator) -> None:
    """Pin each parameter that no trace used, and nearby axes of equal length, since other inputs may use it."""
    contexts = [ctx for trace in propagator.traces for ctx in trace.op_contexts]
    used_names = {value.name for ctx in contexts for value in ctx.op.inputs}
    executed_modules = {name for ctx in contexts for name in ctx.op.scope} | {""}
    unused_by_owner: dict[str, dict[int, str]] = {}
    for name, tensor in model.named_parameters():
        if name not in used_names:
            propagator.labels.pin_axes(propagator.state[name])
            owner = name.rpartition(".")[0]
            while owner not in executed_modules:
                owner = owner.rpartition(".")[0]
            unused_by_owner.setdefault(owner, {}).update(dict.fromkeys(tensor.shape, name))
    if not unused_by_owner:
        return
    for ctx in contexts:
        for value in ctx.op.inputs:
            if not value.from_input:
                continue
            # The owner's forward can access only tensors that enter or leave one of its children.
            scopes = [ctx.op.scope, value.producer.scope if value.producer else ()]
            for owner in unused_by_owner.keys() & {*scopes[0], *scopes[1]}:
                child_names = [scope[scope.index(owner) + 1 :][:1] if owner in scope else () for scope in scopes]
                if child_names[0] and child_names[0] == child_names[1]:
                    continue
                for axis in propagator.get_value_axes(value):
                    if name := unused_by_owner[owner].get(len(axis), ""):
                        propagator.labels.pin_axes([axis], f"'{name}' may use it, but never ran on this data")


def pin_streamed_axes(model: nn.Module, propagator: LabelPropagator) -> None:
    """Ranking a width that several blocks share would need the statistics of all of them at once."""
    tape = propagator.traces[0].tape
    for block in find_boundaries(model, [tape]):
        for value in tape.list_live_values(tape.module_starts[block]):
            propagator.labels.pin_axes(propagator.get_value_axes(value), "it connects the blocks of a streamed model")


def bind_multihead_attention(model: nn.Module, propagator: LabelPropagator) -> Bindings:
    """Balance the head and input axes, since PyTorch asserts that `num_heads * head_dim == embed_dim`."""
    names = {id(tensor): name for name, tensor in get_state(model).items()}

    def get_axes(tensor: object) -> Axes:
        return propagator.state.get(names.get(id(tensor), ""), [])

    bindings: Bindings = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.MultiheadAttention) or not get_axes(module.out_proj.weight):
            continue
        outputs, inner = get_axes(module.out_proj.weight)
        heads, head_dim = propagator.labels.unflatten_axis(inner, [module.num_heads, module.head_dim])
        propagator.labels.pin_axes([head_dim])
        weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        inputs = [(get_axes(weight) or get_axes(module.in_proj_weight) or [inner])[-1] for weight in weights]
        propagator.labels.balance_axes(inner, outputs, inputs[0])
        sizes = {"embed_dim": inner, "num_heads": heads, "kdim": inputs[1], "vdim": inputs[2]}
        bindings |= {AttributeRef(name, key): axis for key, axis in sizes.items()}
        bindings |= {AttributeRef(f"{name}.out_proj".strip("."), "in_features"): inner}
        bindings |= {AttributeRef(f"{name}.out_proj".strip("."), "out_features"): outputs}
    return bindings
