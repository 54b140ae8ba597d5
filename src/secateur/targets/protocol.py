"""The `Target` protocol, and the artifacts that a target runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from secateur.calibration.dataset import CalibrationSet
from secateur.core.batch import Batch
from secateur.core.files import ModelFile
from secateur.targets.latency_table import LatencyTable


class Artifact(Protocol):
    """One model, in the form in which a target runs it."""

    @property
    def file(self) -> ModelFile | None:
        """What the user deploys. None if that is the `nn.Module` itself."""

    @property
    def details(self) -> dict[str, Any]:
        """The report's `quantization` section."""

    def run_batch(self, batch: Batch, data_name: str = "data") -> Any:
        """The outputs, in the containers that the model returns."""

    def prepare_call(self, batch: Batch, decoding: bool) -> AbstractContextManager[Callable[[], object]]:
        """One inference on `batch`, or one step of `decoding` from it, for timing."""


@dataclass(frozen=True, eq=False)
class BuildInputs:
    dense_model: nn.Module
    calibration: CalibrationSet
    macs_per_sample: float
    measure_sensitivities: Callable[[nn.Module, list[Batch]], dict[str, list[Tensor]]]
    get_tokenizer: Callable[[], Any]
    original: Artifact | None = None
    """The dense model's artifact, if the builder of another mode has made it."""
    parent: Builder | None = None
    """If these are the inputs for a smaller vocabulary, the builder of the dense model's artifacts."""


@dataclass(frozen=True)
class WidthConstraints:
    alignment: int = 1
    is_uniform: bool = False
    """Whether the widths must be those that a stock transformers config can express."""
    check_model: Callable[[nn.Module], object] = lambda model: None
    """Raises ModelError if the target cannot run a model from which layers were removed."""


class Builder(Protocol):
    """Builds the artifacts of one run."""

    times_layers: ClassVar[bool]
    """Whether a single layer can be built as a draft. Otherwise latency is fitted to whole models alone."""
    decoding_step_count: ClassVar[int]
    """In one timed call."""

    @property
    def original(self) -> Artifact:
        """The dense model as it was given, to which budgets are relative."""

    @property
    def unpruned(self) -> Artifact:
        """The dense model after quantisation, or `original` if there is none."""

    def build_artifact(self, model: nn.Module, template: Artifact | None = None) -> Artifact:
        """The finished, verified artifact. Given `template`, it has the same operators, and so the same speed."""

    def build_draft(self, model: nn.Module, batch: Batch) -> Artifact:
        """A quick stand-in of about the finished artifact's speed on `batch` and size. Its outputs may be wrong."""


class LayerTimingBuilder:
    """The attributes of a builder whose runtime can run any module."""

    times_layers: ClassVar[bool] = True
    decoding_step_count: ClassVar[int] = 1


class Target(Protocol):
    @property
    def name(self) -> str:
        """The runtime, as the report and latency tables name it."""

    @property
    def is_eager(self) -> bool:
        """Whether it runs the `nn.Module` itself: with no export, and on the block-sparse kernels."""

    @property
    def can_decode(self) -> bool:
        """Whether it can time decoding with a key-value cache."""

    @property
    def can_stream(self) -> bool:
        """Whether its artifacts can be built from weights that are read one at a time."""

    @property
    def quantize(self) -> str | None: ...

    @property
    def smaller_modes(self) -> tuple[str, ...]:
        """The values of `quantize` that `max_bytes` may select in place of this one, largest first."""

    def get_width_constraints(self, model: nn.Module) -> WidthConstraints:
        """Raise ModelError if the target cannot run `model` at all."""

    def configure(self, quantize: str | None, device: str | torch.device | None) -> Target:
        """This target under those keywords of `prune`. Raise SecateurError if it lacks the mode or a library."""

    def open_latency_table(self, device: torch.device, dtype: torch.dtype) -> LatencyTable: ...

    def create_builder(self, inputs: BuildInputs) -> Builder: ...
