"""Finding the blocks that a model can run without."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from secateur.core.nested import list_tensors
from secateur.graph.dependency_graph import DependencyGraph
from secateur.graph.stacks import list_blocks
from secateur.graph.tape import Op


def _keeps_channels(graph: DependencyGraph, ops: Sequence[Op]) -> bool:
    """Whether the output of `ops` has the shape of an input, and loses the same channels under any pruning."""
    tape, inside = graph.trace.tape, set(ops)
    results = {value for _, value in tape.outputs}
    inputs = (value for op in ops for value in op.inputs if value.from_input and value.producer not in inside)
    outputs = [
        value
        for op in ops
        for value in op.outputs
        if value.from_input and (value in results or not inside.issuperset(tape.readers.get(value, [])))
    ]
    signatures = [
        [graph.units.of_label[axis].tobytes() for axis in graph.propagator.get_value_axes(value)]
        for value in (*outputs[-1:], *inputs)
    ]
    return bool(outputs) and signatures[0] in signatures[1:]


def find_removable_blocks(graph: DependencyGraph) -> list[str]:
    """The blocks that ran, and whose parameters no other module has. A trial must still confirm each."""
    model, ops_by_module = graph.model, dict[str, list[Op]]()
    for op in graph.trace.tape.ops:
        for name in op.scope:
            ops_by_module.setdefault(name, []).append(op)
    aliases: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(id(parameter), []).append(name)

    def owns_parameters(block: str) -> bool:
        names = [name for parameter in model.get_submodule(block).parameters() for name in aliases[id(parameter)]]
        return bool(names) and all(name.startswith(f"{block}.") for name in names)

    blocks = (block for block in list_blocks(model) if block in ops_by_module and owns_parameters(block))
    return [block for block in blocks if _keeps_channels(graph, ops_by_module[block])]


@contextmanager
def bypass_blocks(model: nn.Module, blocks: Sequence[str]) -> Iterator[None]:
    """Make each of `blocks` return its input, which is what removing it must amount to."""
    inputs: list[Tensor] = []

    def record_input(_: nn.Module, args: Any, kwargs: Any) -> None:
        inputs.append(next(tensor for tensor in list_tensors([args, kwargs]) if tensor.is_floating_point()).clone())

    def return_input(_: nn.Module, __: Any, output: Any) -> Any:
        return inputs.pop() if isinstance(output, Tensor) else (inputs.pop(), *output[1:])

    with ExitStack() as hooks:
        for module in map(model.get_submodule, blocks):
            hooks.enter_context(module.register_forward_pre_hook(record_input, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(return_input))
        yield
