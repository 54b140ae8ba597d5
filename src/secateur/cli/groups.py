"""Flags that several commands share, declared once as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of each dataclass parameter of `command` as Typer options, and call it with instances."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)}
    ungrouped = [p for p in parameters if p.name not in groups]
    first_group, *other_groups = (list(inspect.signature(group).parameters.values()) for group in groups.values())
    # Required parameters come first. The first group's flags, which every command has, come last.
    required = [p for p in first_group + ungrouped if p.default is p.empty]
    ordered = required + [p for p in chain(*other_groups, ungrouped, first_group) if p not in required]

    @functools.wraps(command)
    def run_command(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
        command(**flags)

    flattened = [p.replace(kind=p.KEYWORD_ONLY) for p in ordered]
    run_command.__annotations__ = {p.name: p.annotation for p in flattened}
    vars(run_command)["__signature__"] = inspect.Signature(flattened)
    return run_command
