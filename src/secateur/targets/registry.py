"""The target that a value of `runtime` selects."""

import os
from pathlib import Path

from secateur.core.errors import CheckpointError, SecateurError
from secateur.core.files import PathLike
from secateur.targets.latency_table import LatencyTable
from secateur.targets.llama_cpp import LlamaCppTarget
from secateur.targets.onnx_runtime import OnnxRuntimeTarget
from secateur.targets.profiled import ProfiledTarget
from secateur.targets.protocol import Target
from secateur.targets.pytorch import PyTorchTarget

TARGETS: dict[str, Target] = {
    target.name: target for target in (PyTorchTarget(), OnnxRuntimeTarget(), LlamaCppTarget())
}


def resolve_target(runtime: PathLike) -> Target:
    if isinstance(runtime, str) and runtime in TARGETS:
        return TARGETS[runtime]
    if not isinstance(runtime, str | os.PathLike) or not Path(runtime).expanduser().is_file():
        names = ", ".join(map(repr, TARGETS))
        raise SecateurError(f"runtime={runtime!r} is not {names} or a file that `secateur profile` wrote.")
    table = LatencyTable.from_file(runtime)
    if table.machine.runtime not in TARGETS:
        raise CheckpointError(f"'{runtime}' is a latency table for an unknown {table.machine.runtime!r}.")
    return ProfiledTarget(table, TARGETS[table.machine.runtime])
