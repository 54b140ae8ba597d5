"""The containers in which a model keeps its repeated blocks."""

from collections.abc import Iterable, Iterator

from torch import nn

_CONTAINERS = nn.ModuleList, nn.Sequential


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))


def has_prefix(names: Iterable[str], modules: Iterable[str]) -> bool:
    """Whether any of `names` lies inside any of `modules`."""
    prefixes = tuple(f"{module}." for module in modules)
    return any(name.startswith(prefixes) for name in names)


def iterate_stacks(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each outermost container that has several children of one class with parameters, with its name."""
    classes = [type(child) for child in model.children() if next(child.parameters(), None) is not None]
    is_stack = isinstance(model, _CONTAINERS) and len(set(classes)) < len(classes)
    if is_stack:
        yield name, model
    for key, child in model.named_children():
        # A block that is a container of other blocks is a stage, such as one resolution of a CNN.
        if not is_stack or isinstance(child, _CONTAINERS) or hasattr(child, "blocks") or hasattr(child, "layers"):
            yield from iterate_stacks(child, join_names(name, key))


def list_blocks(model: nn.Module) -> list[str]:
    """The names of the children of all stacks, without those that contain a stack themselves."""
    stacks = dict(iterate_stacks(model))
    names = (join_names(name, key) for name, stack in stacks.items() for key, _ in stack.named_children())
    return [name for name in names if not any(f"{other}.".startswith(f"{name}.") for other in stacks)]
