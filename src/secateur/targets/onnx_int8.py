"""The builder of int8 ONNX files."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import DataError, ModelError
from secateur.core.models import convert_to_float32
from secateur.export.fusion import optimize_graph
from secateur.export.onnx import make_portable, wrap_export_errors
from secateur.export.onnx_file import OnnxFile, use_temporary_path
from secateur.export.onnx_timing import export_draft, is_single_layer, serialize_int8_layer
from secateur.export.program import ExportWrapper
from secateur.graph.output_comparison import compute_output_error, get_tolerance
from secateur.graph.variants import mask_last_token
from secateur.quantization.int8 import quantize_draft
from secateur.quantization.recipe import Recipe
from secateur.targets.int8_recipes import quantize_artifact
from secateur.targets.onnx_artifacts import OnnxArtifact, export_artifact
from secateur.targets.protocol import Artifact, BuildInputs, LayerTimingBuilder


def _optimize_file(file: OnnxFile, fuses_attention: bool = True) -> Any:
    with use_temporary_path() as path, wrap_export_errors("ONNX"):
        file.write_to(path)
        return optimize_graph(path, fuses_attention)


def _export_optimized(model: nn.Module, batch: Batch, check_batch: Batch) -> OnnxArtifact:
    """The float file after ONNX Runtime's optimisations, without the attention fusion if that changes its outputs."""
    model = convert_to_float32(model)
    exported = export_artifact(model, batch)
    check_batch = mask_last_token(batch if exported.file.restrictions else check_batch)
    expected = run_forward(make_portable(model), check_batch)
    for fuses_attention in True, False:
        try:
            artifact = exported.replace_graph(_optimize_file(exported.file, fuses_attention))
            if compute_output_error(artifact.run_batch(check_batch), expected) <= get_tolerance(model):
                return artifact
        except DataError, ModelError:
            if not fuses_attention:
                raise
    raise ModelError("ONNX Runtime's graph optimisations change the model's outputs, so it cannot be quantised.")


class Int8Builder(LayerTimingBuilder):
    """The dense model decides the mode. Each model decides its own float layers, unless `recipe` fixes them."""

    def __init__(self, inputs: BuildInputs, recipe: Recipe | None) -> None:
        self._inputs, self._fixed_recipe = inputs, recipe

    def _export_model(self, model: nn.Module) -> OnnxArtifact:
        calibration = self._inputs.calibration
        check_batch = calibration.first_batch.select_samples(slice(2 if calibration.is_splittable else None))
        return _export_optimized(model, calibration.first_batch, check_batch)

    @cached_property
    def original(self) -> OnnxArtifact:
        return self._export_model(self._inputs.dense_model)

    @cached_property
    def unpruned(self) -> Artifact:
        if self._inputs.parent is not None:
            return self._inputs.parent.unpruned
        return self._quantize_model(self._inputs.dense_model, self.original, self._fixed_recipe)

    def _quantize_model(self, model: nn.Module, source: OnnxArtifact, recipe: Recipe | None) -> Artifact:
        distributed, local_artifacts = get_distributed_context(), list[OnnxArtifact]()

        def build_file() -> tuple[dict[str, Tensor], dict[str, Any]]:
            mode = None if model is self._inputs.dense_model else self.unpruned.details["mode"]
            local_artifacts.append(artifact := quantize_artifact(self._inputs, model, source, recipe, mode))
            contents = artifact.file.contents.items() if distributed.size > 1 else ()
            return {
                name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in contents
            }, artifact.details

        # Rounding and timings could differ between ranks, and all must score the same file.
        tensors, details = distributed.run_on_main_rank(build_file)
        if local_artifacts:
            return local_artifacts[0]
        contents = {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
        return replace(source, file=replace(source.file, contents=contents), details=details)

    def build_artifact(self, model: nn.Module, template: Artifact | None = None) -> Artifact:
        recipe = Recipe.from_details(template.details) if template else self._fixed_recipe
        return self._quantize_model(model, self._export_model(model), recipe)

    def build_draft(self, model: nn.Module, batch: Batch) -> Artifact:
        call = ExportWrapper(make_portable(convert_to_float32(model)), batch)
        if is_single_layer(model, batch):
            file, example = serialize_int8_layer(call.model, call.build_feeds(batch)["input"])
            return OnnxArtifact(file, lambda _: {"input": example})
        with wrap_export_errors("int8 ONNX"):
            graph = quantize_draft(_optimize_file(export_draft(call)), Recipe.from_details(self.unpruned.details))
        return OnnxArtifact(OnnxFile.from_graph(graph), call.build_feeds)
