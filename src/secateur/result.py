"""The return type of `prune`."""

import json
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from secateur.checkpoint.deployment import Deployment, export_with_preprocessor
from secateur.checkpoint.io import write_checkpoint
from secateur.core.batch import Batch
from secateur.core.errors import SecateurError
from secateur.core.files import PathLike
from secateur.report.html import render_html
from secateur.report.records import Report


@dataclass(frozen=True, eq=False)
class Result[Model: nn.Module]:
    """A pruned `model` and its `report`."""

    model: Model = field(repr=False)
    report: Report
    example: Batch | None = field(default=None, repr=False)
    """A batch of the calibration data, which `export` uses as the example input."""
    is_main_rank: bool = field(default=True, repr=False)
    """False on every rank of a distributed job except rank 0. `save` and `export` then do nothing."""
    deployment: Deployment | None = field(default=None, repr=False)
    """The file that `report` describes, if the runtime reads one."""
    preprocessor: Any = field(default=None, repr=False)
    """The one that the run used, which is the default of `save` and `export`. After vocabulary pruning, the new one."""
    source_preprocessor: Any = field(default=None, repr=False)
    """The dense model's. If it is passed to `save` or `export`, `preprocessor` is written in its place."""

    def save(self, folder: PathLike, *, preprocessor: Any = None) -> None:
        """Write the model and its report as a checkpoint, which `secateur.load` reads.

        If the runtime reads a file, the directory also holds the verified one, as model.onnx or model.gguf.

        Args:
            folder: The output directory, which must be new or empty.
            preprocessor: The transformers tokenizer or processor to save with the model.
        """
        if self.is_main_rank:
            report = self.report.to_dict()
            documents = {"report.json": json.dumps(report, indent=1), "report.html": render_html(report)}
            file = self.deployment.file if self.deployment and self.deployment.matches_model(self.model) else None
            write_checkpoint(self.model, folder, documents, self._select_preprocessor(preprocessor), file)

    def _select_preprocessor(self, preprocessor: Any) -> Any:
        return self.preprocessor if preprocessor is None or preprocessor is self.source_preprocessor else preprocessor

    def _repr_html_(self) -> str:
        return render_html(self.report.to_dict(), page=False)

    def export(self, path: PathLike, dense: bool = False, *, kv_cache: bool = False, preprocessor: Any = None) -> None:
        """Write the file that was timed and scored or, if there is none, export the model and verify its outputs.

        Args:
            path: The output file: .onnx for ONNX, .gguf for llama.cpp, or .pt2 for a torch.export program.
            dense: Whether to write block-sparse layers as dense layers, which ONNX requires.
            kv_cache: Whether a generative model's key-value cache becomes inputs and outputs of the ONNX graph.
            preprocessor: The transformers tokenizer or processor to save beside the file.
        """
        if self.example is None:
            raise SecateurError("This result has no example batch, so it cannot be exported.")
        if self.is_main_rank:
            options = {"dense": dense, "kv_cache": kv_cache}
            export_with_preprocessor(
                self.model, self.example, path, self.deployment, self._select_preprocessor(preprocessor), **options
            )
