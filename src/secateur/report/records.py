"""The records that `inspect` and `prune` return."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from secateur.report.terminal import render_record, render_text


@dataclass(frozen=True)
class ModelStatistics:
    """One model's costs. MACs are per sample; bytes are those of its file, or else its parameters and buffers."""

    macs: int
    params: int
    bytes: int
    latency_ms: float | None = None
    test_score: float | None = None
    val_score: float | None = None

    @classmethod
    def from_costs(cls, costs: Mapping[str, float], **measured: float | None) -> ModelStatistics:
        return cls(round(costs["macs"]), round(costs["params"]), round(costs["bytes"]), **measured)


@dataclass(frozen=True)
class GroupWidths:
    """Widths are in units: channels, neurons or heads, each `unit_channels` wide."""

    name: str
    modules: list[str]
    unit_channels: int
    before: int
    after: int


@dataclass(frozen=True)
class UnprunableLayer:
    """A layer whose output channels cannot be pruned."""

    module: str
    reason: str


@dataclass(frozen=True, repr=False)
class _Record:
    model: str
    groups: list[GroupWidths]
    frozen: list[UnprunableLayer]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON: a number that is not finite becomes None."""
        return json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None)

    def __repr__(self) -> str:
        return render_text(*render_record(self))


@dataclass(frozen=True, repr=False)
class Inspection(_Record):
    """What `inspect` found to be prunable.

    Args:
        model: The model's name.
        groups: The channel groups. Each one's `after` is its minimum width.
        frozen: The layers that are not prunable, each with the reason.
        dense, floor: The costs of the unpruned model, and the minimum achievable costs.
    """

    dense: ModelStatistics
    floor: ModelStatistics


@dataclass(frozen=True, repr=False)
class Report(_Record):
    """The outcome of one pruning run.

    Args:
        model, groups, frozen: As in `Inspection`, with each group's pruned width as its `after`.
        before, after: The costs and scores of the dense model and of the pruned one.
        quantized: With `quantize`, those of the dense model after quantisation alone.
        quantization: The value of `quantize`, the `divergence` that it causes, and the choices made for int8.
        budget, search, recover, training: The budgets given, and the settings and history of each stage.
        samples, latency_batch, seconds: The calibration sample count, the timed batch size, and the run's duration.
        agreement: With the dense model: `top1`, `kl_divergence`, `explained_variance`, `collapsed`, `samples` and
            `held_out`.
        generations: For a language model, a few prompts with their continuations `before` and `after`.
        metrics: For "test" and "val": the metric's name, the samples scored, and the drop with its interval.
        classes: The classes that lost most accuracy.
        speed: The runtime and device, the speed-up, and the latency of each phase.
        blocks, dropped: Each matrix's block size and sparsity, and the residual branches that were removed.
        removed: The names of the removed `layers`, and the counts of `experts` and `vocabulary`, `before` and `after`.
        front: The points of the accuracy-latency trade-off curve.
    """

    before: ModelStatistics
    after: ModelStatistics
    budget: dict[str, Any]
    search: dict[str, Any]
    recover: str
    samples: int
    latency_batch: int
    seconds: float
    agreement: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict)
    classes: list[dict[str, Any]] = field(default_factory=list)
    training: dict[str, Any] = field(default_factory=dict)
    speed: dict[str, Any] = field(default_factory=dict)
    blocks: list[dict[str, Any]] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    removed: dict[str, Any] = field(default_factory=dict)
    front: list[dict[str, Any]] = field(default_factory=list)
    generations: list[dict[str, str]] = field(default_factory=list)
    quantized: ModelStatistics | None = None
    quantization: dict[str, Any] = field(default_factory=dict)
