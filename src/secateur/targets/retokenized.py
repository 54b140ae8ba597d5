"""The artifacts of a model whose vocabulary was pruned, which take batches in the original token ids."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from secateur.core.batch import Batch, Runner
from secateur.core.files import ModelFile
from secateur.targets.protocol import Artifact, Builder, LayerTimingBuilder


@dataclass(frozen=True, eq=False)
class RetokenizedArtifact:
    inner: Artifact
    builder: RetokenizingBuilder

    @property
    def file(self) -> ModelFile | None:
        return self.inner.file

    @property
    def details(self) -> dict[str, Any]:
        return self.inner.details

    def run_batch(self, batch: Batch, data_name: str = "data") -> Any:
        return self.builder.adapt_runner(partial(self.inner.run_batch, data_name=data_name))(batch)

    def prepare_call(self, batch: Batch, decoding: bool) -> AbstractContextManager[Callable[[], object]]:
        return self.inner.prepare_call(self.builder.convert_batch(batch), decoding)


@dataclass(frozen=True, eq=False)
class RetokenizingBuilder(LayerTimingBuilder):
    """Only builds. Timings use the attributes of `parent`."""

    parent: Builder
    inner: Builder
    convert_batch: Callable[[Batch], Batch]
    adapt_runner: Callable[[Runner], Runner]
    kept_classes: Sequence[int] | None
    """The original ids of the kept tokens, if the model predicts tokens."""

    @property
    def original(self) -> Artifact:
        return self.parent.original

    @property
    def unpruned(self) -> Artifact:
        return self.parent.unpruned

    def build_artifact(self, model: nn.Module, template: Artifact | None = None) -> Artifact:
        return RetokenizedArtifact(self.inner.build_artifact(model, template), self)

    def build_draft(self, model: nn.Module, batch: Batch) -> Artifact:
        return RetokenizedArtifact(self.inner.build_draft(model, self.convert_batch(batch)), self)
