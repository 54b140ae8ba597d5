"""Scoring pruned models against the dense one, in the target."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from operator import length_hint
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from secateur.calibration.batch_source import BatchSource, can_repeat
from secateur.calibration.reader import BatchReader
from secateur.calibration.sampling import draw_samples, has_independent_rows
from secateur.core.batch import Batch, Metric, Runner
from secateur.core.batching import run_forward, split_into_microbatches
from secateur.core.models import seed_generators
from secateur.core.progress import track_progress
from secateur.evaluation.scoring import Score, score_models
from secateur.targets.protocol import Artifact

_MIN_BATCHES = 4
"""A user's metric has one value per batch, and a confidence bound needs several values."""


@dataclass(frozen=True, eq=False)
class Evaluator:
    """One split of the data. Each artifact is scored on it only once."""

    split: str
    reader: BatchReader
    metric: Metric | None
    data: Iterable[Any] = field(repr=False)
    batches: Iterable[Batch] = field(repr=False)
    first_batch: Batch = field(repr=False)
    adapt_runner: Callable[[Runner], Runner] = lambda runner: runner
    """For a pruned model that takes other token ids than the data has."""
    _scores: WeakKeyDictionary[Artifact, Score] = field(default_factory=WeakKeyDictionary, init=False)

    @property
    def name(self) -> str:
        return f"{self.split}_data"

    @property
    def class_names(self) -> Mapping[int, str]:
        """From the command line's readers, or else from a transformers config."""
        config_names = getattr(getattr(self.reader.model, "config", None), "id2label", None)
        return dict(enumerate(getattr(self.data, "class_names", ()))) or config_names or {}

    def _score_runners(self, runners: list[Runner], dense: Runner) -> list[Score]:
        with seed_generators(0):  # so that a loader that shuffles or augments gives the same samples every time
            batches = track_progress(self.batches, f"Scoring {self.name}", length_hint(self.data))
            return score_models(runners, batches, self.name, self.metric, dense)

    def score_artifacts(self, original: Artifact, *others: Artifact) -> list[Score]:
        """The scores of `original`, which gives any reference outputs, and of `others`."""
        runners: dict[Artifact, Runner] = {
            artifact: partial(artifact.run_batch, data_name=self.name) for artifact in (original, *others)
        }
        if missing := [artifact for artifact in runners if artifact not in self._scores]:
            scores = self._score_runners([runners[artifact] for artifact in missing], runners[original])
            self._scores.update(zip(missing, scores, strict=True))
        return [self._scores[artifact] for artifact in (original, *others)]

    def score_in_pytorch(self, model: nn.Module) -> Score:
        """For training and previews, where an export for each score would be too slow."""
        runner, dense = (partial(run_forward, item, name=self.name) for item in (model, self.reader.model))
        return self._score_runners([self.adapt_runner(runner)], dense)[0]

    def draw_samples(self, sample_count: int, seed: int) -> list[Batch]:
        source = self.data if can_repeat(self.data) else list(self.batches)
        return draw_samples(source, self.reader, self.name, sample_count, seed)[1]


def create_evaluator(
    split: str,
    data: Iterable[Any],
    reader: BatchReader,
    metric: Metric | None,
    *,
    is_reread: bool,
    needs_several_batches: bool = False,
) -> Evaluator:
    """Wrap `data`, whose first batch is scored now so that invalid data fails early."""
    name = f"{split}_data"
    batches: Iterable[Batch]
    if is_reread:
        batches = BatchSource.from_data(data, reader, name)
        first = next(iter(batches))
    else:
        remaining = reader.read_batches(data, name)
        batches = chain([first := next(remaining)], remaining)
    score_models([partial(run_forward, reader.model, name=name)], [first], name, metric)
    if needs_several_batches:
        leading = list(islice(batches, _MIN_BATCHES))
        if len(leading) < _MIN_BATCHES and has_independent_rows(reader.model, first):
            max_elements = sum(batch.element_count for batch in leading) / (2 * _MIN_BATCHES)
            batches = split_into_microbatches(leading, max_elements)
    return Evaluator(split, reader, metric, data, batches, first)
