"""Saving a result with the preprocessing that the command used."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from secateur.checkpoint.deployment import Deployment, render_preprocessor
from secateur.checkpoint.preprocessing import attach_preprocessing, save_preprocessor
from secateur.checkpoint.sentence_models import find_backbone_name, is_sentence_model
from secateur.data.images import describe_library_transform
from secateur.data.loader import DatasetLoader
from secateur.result import Result

FILE_RUNTIMES = {".onnx": "onnxruntime", ".gguf": "llama.cpp"}


def is_model_path(path: Path) -> bool:
    """Whether `path` names a file for deployment, not a checkpoint directory."""
    return path.suffix.lower() in FILE_RUNTIMES


@dataclass(frozen=True)
class _DeploymentPreprocessor:
    """What a program that has only the ONNX file needs to encode its inputs and name its outputs."""

    preprocessor: Any
    settings: dict[str, Any]

    def save_pretrained(self, directory: Path) -> None:
        if self.preprocessor is not None:
            save_preprocessor(self.preprocessor, directory)
        if self.settings:
            (directory / "preprocessing.json").write_text(json.dumps(self.settings, indent=1), encoding="utf-8")


class ResultWriter:
    def __init__(self, loader: DatasetLoader, output_path: Path | None) -> None:
        """The preprocessor is loaded here, so that a hub error or a conflict stops the command before it prunes."""
        self.loader, self.preprocessor = loader, loader.loaded.find_preprocessor()
        settings = loader.preprocessing.model_dump(exclude_none=True)
        if not settings.keys() & {"image_size", "mean", "std"}:
            settings |= describe_library_transform(loader.loaded)
        self.deployment_preprocessor = _DeploymentPreprocessor(self.preprocessor, settings)
        if output_path and output_path.suffix.lower() == ".onnx":
            render_preprocessor(self.deployment_preprocessor, output_path.expanduser())

    def save_result(self, result: Result[Any], output_path: Path, kv_cache: bool = False) -> None:
        preprocessor = result.preprocessor if "vocabulary" in result.report.removed else self.preprocessor
        deployment_preprocessor = replace(self.deployment_preprocessor, preprocessor=preprocessor)
        if is_model_path(output_path):
            result.export(output_path, kv_cache=kv_cache, preprocessor=deployment_preprocessor)
            return
        model = self.loader.model
        if is_sentence_model(model) and not is_sentence_model(result.model):  # --stock-config
            model.set_submodule(find_backbone_name(model), result.model)
            if "vocabulary" in result.report.removed:
                vars(next(model.children()))["processor"] = preprocessor
            deployment = result.deployment and Deployment.from_model(result.deployment.file, model)
            result = replace(result, model=model, deployment=deployment)
        attach_preprocessing(result.model, self.loader.preprocessing)
        result.save(output_path, preprocessor=deployment_preprocessor if result.deployment else preprocessor)
