"""ONNX files as artifacts, and the builder of floating-point ones."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward
from secateur.core.errors import DataError, describe_error
from secateur.core.nested import map_tensors
from secateur.core.settings import CPU
from secateur.export.onnx import make_portable, wrap_export_errors
from secateur.export.onnx_file import OnnxFile, use_temporary_path
from secateur.export.onnx_timing import export_draft, is_single_layer, serialize_float_layer
from secateur.export.program import ExportWrapper
from secateur.export.session import bind_inputs, bind_on_device, run_session
from secateur.export.verified import write_verified_onnx
from secateur.targets.protocol import Artifact, BuildInputs, LayerTimingBuilder


@dataclass(frozen=True, eq=False)
class OnnxArtifact:
    file: OnnxFile
    build_feeds: Callable[[Batch], Mapping[str, Tensor]]
    output_template: Any = None
    """Outputs of the model, for their containers."""
    device: torch.device = CPU
    details: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def _session(self) -> Any:
        with wrap_export_errors("ONNX"):
            return self.file.open_session(self.device)

    def replace_graph(self, model: Any) -> OnnxArtifact:
        """The artifact of an `onnx_ir.Model` that has the same inputs and outputs."""
        return replace(self, file=replace(self.file, contents=OnnxFile.from_graph(model).contents))

    def run_batch(self, batch: Batch, data_name: str = "data") -> Any:
        session, feeds = self._session, self.build_feeds(batch)
        try:
            outputs = iter(run_session(session, feeds))
        except Exception as error:  # ONNX Runtime's errors share no other base class
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in feeds.values())
            reason = " ".join(self.file.restrictions) or describe_error(error)
            raise DataError(f"The ONNX file rejects a batch of `{data_name}` ({shapes}). {reason}") from error
        return map_tensors(lambda _: next(outputs), self.output_template)

    def prepare_call(self, batch: Batch, decoding: bool) -> AbstractContextManager[Callable[[], object]]:
        session, feeds = self._session, self.build_feeds(batch)
        return nullcontext(
            bind_inputs(session, feeds) if self.device == CPU else bind_on_device(session, feeds, self.device)
        )


def export_artifact(model: nn.Module, batch: Batch, device: torch.device = CPU) -> OnnxArtifact:
    """The file that `export_model` would write."""
    with use_temporary_path() as path:
        call, restrictions = write_verified_onnx(model, batch, path)
        file = replace(OnnxFile.from_path(path), restrictions=tuple(restrictions))
    outputs = map_tensors(lambda tensor: tensor.new_empty(0), run_forward(model, batch))
    return OnnxArtifact(file, call.build_feeds, outputs, device)


class _FloatArtifact:
    """Scores a batch whose shape the file rejects on another export, which computes the same function."""

    def __init__(self, model: nn.Module, batch: Batch, device: torch.device) -> None:
        self._model, self._latest = model, (artifact := export_artifact(model, batch, device))
        self.file, self.details, self.prepare_call = artifact.file, artifact.details, artifact.prepare_call

    def run_batch(self, batch: Batch, data_name: str = "data") -> Any:
        try:
            return self._latest.run_batch(batch, data_name)
        except DataError:
            run_forward(self._model, batch, data_name)  # raises if the model rejects it too
            self._latest = export_artifact(self._model, batch, self._latest.device)
        return self._latest.run_batch(batch, data_name)


@dataclass(frozen=True, eq=False)
class FloatBuilder(LayerTimingBuilder):
    inputs: BuildInputs
    device: torch.device

    @cached_property
    def original(self) -> Artifact:
        return self.build_artifact(self.inputs.dense_model)

    @property
    def unpruned(self) -> Artifact:
        return self.original

    def build_artifact(self, model: nn.Module, template: Artifact | None = None) -> Artifact:
        return _FloatArtifact(model, self.inputs.calibration.first_batch, self.device)

    def build_draft(self, model: nn.Module, batch: Batch) -> Artifact:
        call = ExportWrapper(make_portable(model), batch)
        if is_single_layer(model, batch):
            file = serialize_float_layer(call.model, call.build_feeds(batch)["input"])
        else:
            file = export_draft(call)
        return OnnxArtifact(file, call.build_feeds, device=self.device)
