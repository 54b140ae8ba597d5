"""ONNX Runtime sessions, and the files that they read."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from secateur.core.errors import SecateurError, import_optional
from secateur.core.settings import CPU

_MAX_EMBEDDED_BYTES = 3 * 2**29
"""Protocol buffers are limited to 2 GiB. PyTorch's exporter uses the same threshold."""


def list_providers(device: torch.device) -> list[Any]:
    if device.type != "cuda":
        return ["CPUExecutionProvider"]
    return [("CUDAExecutionProvider", {"device_id": device.index or 0}), "CPUExecutionProvider"]


def create_session_options() -> Any:
    options = import_optional("onnxruntime", "onnx").SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised as well
    # Threads spin between operators, as in deployment, but not between runs, when another session is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(model: Path | bytes, device: torch.device = CPU) -> Any:
    runtime = import_optional("onnxruntime", "onnx")
    session = runtime.InferenceSession(model, create_session_options(), providers=list_providers(device))
    if device.type == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise SecateurError(
            "ONNX Runtime cannot load its CUDA provider, so it would be timed on the CPU. Install the CUDA and cuDNN "
            "versions that onnxruntime-gpu needs, or omit `device`."
        )
    return session


def bind_inputs(session: Any, feeds: Mapping[str, Tensor]) -> Callable[[], Any]:
    return partial(session.run, None, {name: tensor.numpy() for name, tensor in feeds.items()})


def bind_on_device(session: Any, feeds: Mapping[str, Tensor], device: torch.device) -> Callable[[], Any]:
    """A call whose inputs and outputs stay on `device`, so that its time includes no transfer."""
    runtime, binding, index = import_optional("onnxruntime", "onnx"), session.io_binding(), device.index or 0
    values = {name: runtime.OrtValue.ortvalue_from_numpy(t.numpy(), device.type, index) for name, t in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, device.type, index)

    def run_bound_session(inputs: object = values) -> Any:  # `inputs` keeps the buffers alive
        session.run_with_iobinding(binding)
        return binding.get_outputs()

    return run_bound_session


def run_session(session: Any, feeds: Mapping[str, Tensor]) -> list[Tensor]:
    return [torch.from_numpy(array) for array in bind_inputs(session, feeds)()]


def load_graph(path: Path) -> Any:
    """An `onnx_ir.Model` that no longer depends on `path`, or on the file of its weights."""
    import onnx_ir

    return onnx_ir.external_data.load_to_model(onnx_ir.load(path))


def save_graph(model: Any, path: Path) -> None:
    """Write an `onnx_ir.Model`, with its weights in `<path>.data` if they are too large for one file."""
    import onnx_ir

    byte_count = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    path.with_name(data_name := f"{path.name}.data").unlink(missing_ok=True)
    onnx_ir.save(model, path, "protobuf", data_name if byte_count > _MAX_EMBEDDED_BYTES else None)
