"""Converting programs to ONNX."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from secateur.core.errors import ModelError, SecateurError, describe_error, import_optional
from secateur.core.models import copy_model, get_state
from secateur.core.nested import iterate_leaves
from secateur.core.settings import CPU, get_settings, use_caller_defaults, use_settings
from secateur.export.node_names import record_module_paths, rename_nodes
from secateur.export.program import (
    Program,
    deduplicate_names,
    is_symbolic,
    use_math_attention,
)
from secateur.graph.output_comparison import suppress_warnings

_OPSET = 20
_IMAGE_AXIS_NAMES = {2: "height", 3: "width"}


def require_onnx() -> None:
    for module in "onnxruntime", "onnxscript":
        import_optional(module, "onnx")


def make_portable(model: nn.Module) -> nn.Module:
    """The model, or a copy of it that ONNX Runtime's CPU kernels can run: they lack bfloat16."""
    state = get_state(model)
    if all(tensor.is_cpu and tensor.dtype != torch.bfloat16 for tensor in state.values()):
        return model
    upcast_dtypes = {name: torch.float32 for name, tensor in state.items() if tensor.dtype == torch.bfloat16}
    return copy_model(model, {name: tensor.to("cpu", upcast_dtypes.get(name)) for name, tensor in state.items()})


@contextmanager
def use_portable_defaults() -> Iterator[None]:
    """Convert the caller's default dtype and device as `make_portable` converts the model's."""
    with use_caller_defaults():
        settings = get_settings()
    dtype = torch.float32 if settings.default_dtype == torch.bfloat16 else settings.default_dtype
    with use_settings(replace(settings, default_dtype=dtype, default_device=CPU)):
        yield


def _get_dynamic_axis_names(program: Program) -> list[dict[int, str]]:
    """For each input, its dynamic axes. Axes that may differ in length have different names."""
    sizes = [
        {dim: str(size) for dim, size in enumerate(node.meta["val"].shape) if is_symbolic(size)}
        for node in program.inputs.values()
    ]
    ranks = [node.meta["val"].ndim for node in program.inputs.values()]
    names: dict[str, str] = {}
    counts = Counter[str]()
    # Images come first, so that a mask takes the names of its image.
    for rank, input_sizes in sorted(zip(ranks, sizes, strict=True), key=lambda pair: pair[0] != 4):
        for dim, size in input_sizes.items():
            if dim and size not in names:
                name = _IMAGE_AXIS_NAMES[dim] if rank == 4 else "sequence"
                counts[name] += 1
                names[size] = f"{name}_{counts[name]}" if counts[name] > 1 else name
    return [{dim: names[size] if dim else "batch" for dim, size in input_sizes.items()} for input_sizes in sizes]


@cache
def _load_registry() -> Any:
    """The operator translations. `torch.onnx.export` builds them on every call, which takes over half a second."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry.from_torchlib(opset_version=_OPSET)


def convert_to_onnx(program: Program) -> Any:
    """An `ONNXProgram`, whose `save(path)` puts weights that are too large for one file in `<path>.data`."""
    output_spec = program.exported.call_spec.out_spec
    keys = (key or "output" for key, _ in iterate_leaves(output_spec.unflatten(range(output_spec.num_leaves))))
    inputs = dict(zip(program.call.input_names, _get_dynamic_axis_names(program), strict=True))
    return translate_program(program, inputs, deduplicate_names(keys, inputs))


def translate_program(program: Program, inputs: Mapping[str, dict[int, str]], output_names: Sequence[str]) -> Any:
    """`convert_to_onnx` with given names. `inputs` maps each input's name to the names of its dynamic axes."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from torch.onnx._internal.exporter import _core, _ir_passes

    with suppress_warnings(), use_math_attention():
        onnx_program = _core.export(
            program.exported, registry=_load_registry(), opset_version=_OPSET, optimize=False, verbose=False
        )
        record_module_paths(onnx_program.model.graph)
        onnx_program.optimize()
        rename_nodes(onnx_program.model.graph)
        _ir_passes.rename_inputs(onnx_program.model, list(inputs))
        _ir_passes.rename_outputs(onnx_program.model, output_names)
        onnx_program._rename_dynamic_axes(list(inputs.values()))
        ClearMetadataAndDocStringPass()(onnx_program.model)  # stack traces, with this machine's paths
        for weight in onnx_program.model.graph.initializers.values():
            weight.shape = weight.type = None  # the quantiser transposes weights, then fails on stale shapes
    return onnx_program


@contextmanager
def wrap_export_errors(target: str) -> Iterator[None]:
    """Exporters and runtimes raise errors of many types, often wrapped. Raise `ModelError` with the root cause."""
    try:
        yield
    except SecateurError, OSError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"The model cannot be exported to {target}: {describe_error(cause)}") from error
