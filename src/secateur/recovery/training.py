"""The training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from secateur.calibration.batch_source import BatchSource
from secateur.calibration.padding import PaddingValues, bucket_training_batches
from secateur.core.arithmetic import use_fast_matmul
from secateur.core.batch import Batch
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import ModelError
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.journal import Journal
from secateur.core.model_validation import find_nonfinite_tensor
from secateur.core.models import get_state, load_state, preserve_model_state, seed_generators, set_mode
from secateur.core.progress import track_progress
from secateur.core.schema import from_record, register_schema, to_record
from secateur.core.streaming import copy_tensor
from secateur.evaluation.scoring import Score
from secateur.recovery.augment import augment_batch, has_images
from secateur.recovery.features import FeatureMatcher
from secateur.recovery.objective import Objective, Penalty
from secateur.recovery.optimizer import ScheduledOptimizer
from secateur.recovery.replicas import Replicas, open_replicas
from secateur.recovery.settings import Training

_SAVE_INTERVAL_SECONDS = 300
_SAVE_TIME_FRACTION = 0.1
"""The fraction of the time that checkpoints may take when epochs are short."""


@register_schema("Course", "step losses history kept_epoch best_merit best", best_merit="best_score")
@dataclass
class TrainingState:
    """The progress of one training phase."""

    step: int = 0
    losses: list[float] = field(default_factory=list)
    """Of the current epoch."""
    history: list[dict[str, Any]] = field(default_factory=list)
    kept_epoch: int = 0
    best_score: float = -math.inf
    best: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Trainer:
    """The inputs common to all training phases of one run."""

    teacher: nn.Module
    data: BatchSource
    settings: Training
    seed: int
    journal: Journal = field(default_factory=Journal)
    validate: Callable[[nn.Module], Score] | None = None
    padding_values: PaddingValues | None = None
    """Given if the data has much removable padding."""
    is_splittable: bool = False
    """Whether the model accepts part of a batch, so that a batch can be split across ranks."""

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        batches = self.data.iterate_shuffled()
        if not self.padding_values or self.settings.loss:  # the user's loss may rely on which samples share a batch
            return batches
        return bucket_training_batches(batches, self.padding_values, self.seed + epoch)

    @use_fast_matmul()
    def train_model(
        self,
        model: nn.Module,
        steps: int,
        phase: str = "recovery",
        features: FeatureMatcher | None = None,
        penalty: Penalty | None = None,
        plan: Any = None,
    ) -> TrainingState:
        """Train `model` in place. A stored checkpoint is resumed only if it was made for the same `plan`."""
        with (
            preserve_model_state(model),
            preserve_model_state(self.teacher),
            open_replicas(model, self.teacher) as replicas,
            torch.enable_grad(),
        ):
            objective = Objective(replicas.student, replicas.teacher, self.settings, features, penalty)
            loop = _TrainingLoop(self, replicas, objective, steps, phase, plan)
            loop.run_epochs()
            if loop.state.best:
                load_state(model, loop.state.best)
        get_distributed_context().broadcast_model_state(model)
        return loop.state


class _TrainingLoop:
    def __init__(
        self, trainer: Trainer, replicas: Replicas, objective: Objective, steps: int, phase: str, plan: Any
    ) -> None:
        self.trainer, self.objective, self.steps, self.phase = trainer, objective, steps, phase
        self.replicas, self.model, self.penalty, self.settings = (
            replicas,
            replicas.model,
            objective.penalty,
            trainer.settings,
        )
        self.optimizer, self.state = ScheduledOptimizer(replicas.student, self.settings, steps), TrainingState()
        self.distributed = get_distributed_context()
        self.ddp_objective = objective if replicas.is_sharded else self.distributed.wrap_in_ddp(objective)
        self.gradient_scale = self.distributed.size if replicas.is_sharded else 1
        """FSDP averages the gradients of the ranks, which must be summed."""
        self.fingerprint = compute_fingerprint([plan, steps, [tuple(t.shape) for t in get_state(self.model).values()]])
        self.last_save_time, self.save_duration = time.monotonic(), 0.0

    @property
    def finished(self) -> bool:
        return self.state.step >= self.steps or bool(self.penalty and self.penalty.finished)

    def run_epochs(self) -> None:
        if not self._load_snapshot():
            self._validate_model(0)
            self._save_snapshot()
        epoch_steps = len(self.trainer.data)
        while not self.finished:
            epoch, skip_count = divmod(self.state.step, epoch_steps)
            with seed_generators(self.trainer.seed + epoch):
                batches = islice(self.trainer.iterate_epoch(epoch), skip_count, epoch_steps)
                title = f"Training ({self.phase}), epoch {epoch + 1} of {math.ceil(self.steps / epoch_steps)}"
                self._train_batches(track_progress(batches, title, epoch_steps - skip_count))
            self._end_epoch(epoch + 1)

    def _agree_on(self, is_due: bool) -> bool:
        """Rank 0's decision to save, since gathering shards is a collective."""
        return self.distributed.all_gather_status(is_due)[0] if self.replicas.is_sharded else is_due

    def _train_batches(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            if self._agree_on(time.monotonic() - self.last_save_time > _SAVE_INTERVAL_SECONDS):
                self.replicas.update_model()
                self._save_snapshot()
            self._train_step(batch)
            if self.finished:
                break

    def _prepare_batch(self, batch: Batch) -> tuple[Batch, bool]:
        """Return `batch`, augmented if applicable, and whether the task loss applies to it."""
        with_task = self.objective.has_task(batch)
        if not self.settings.augment or not has_images(batch):
            return batch, with_task
        # The teacher can label any view, so every other step uses strong augmentation without the task loss.
        strong = self.objective.uses_teacher and not (with_task and self.state.step % 2 == 0)
        classes = None if self.settings.loss else batch.class_labels
        if not strong and (classes is None or classes.numel() != len(batch)):
            return batch, with_task
        generator = torch.Generator().manual_seed(hash((self.trainer.seed, self.state.step)))
        return augment_batch(batch.copy_to_model(self.model), generator, strong), not strong

    def _train_step(self, batch: Batch) -> None:
        batch, with_task = self._prepare_batch(batch)
        distributed, fraction = self.distributed, 1 / self.distributed.size
        if distributed.size > 1 and self.trainer.is_splittable and len(batch) >= distributed.size:
            shard = batch.select_samples(slice(distributed.rank, None, distributed.size))
            batch, fraction = shard, len(shard) / len(batch)
        set_mode(self.replicas.student, self.settings.train_mode)
        for module in self.replicas.student.modules():
            module.training |= isinstance(module, nn.RNNBase)  # cuDNN has no backward pass otherwise
        with self.optimizer.use_precision():
            loss = fraction * self.ddp_objective(batch, with_task)
        total_loss = sum(distributed.all_gather_status(loss.item()))
        if not math.isfinite(total_loss):
            raise self._create_divergence_error(f"The training loss became {str(total_loss).replace('nan', 'NaN')}")
        user_rate = self.settings.learning_rate or self.settings.optimizer
        if self.state.step == 0 and not user_rate and not self.penalty:
            self.optimizer.scale_learning_rate(total_loss)
        self.optimizer.take_step(self.gradient_scale * loss, self.state.step)
        if self.penalty:
            self.penalty.step()
        self.state.step += 1
        self.state.losses.append(total_loss)

    def _create_divergence_error(self, problem: str) -> ModelError:
        path = self.trainer.journal.get_snapshot_path(self.phase)
        advice = "Check the data and the loss, or lower Training's learning_rate."
        snapshot_note = f" The last good state is in '{path}'." if path else ""
        return ModelError(f"{problem} at step {self.state.step}. {advice}{snapshot_note}")

    def _validate_model(self, epoch: int) -> float | None:
        """Score the model on the validation data, and store its state if it is the best so far."""
        state, validate = self.state, self.trainer.validate
        if validate is None or (self.penalty and not self.penalty.ready):
            state.kept_epoch = epoch
            return None
        score = validate(self.model)
        if score.signed_value >= state.best_score:
            state.best_score, state.kept_epoch = score.signed_value, epoch
            state.best = {name: copy_tensor(t).cpu() for name, t in get_state(self.model).items()}
        return score.value

    def _end_epoch(self, epoch: int) -> None:
        state = self.state
        self.replicas.update_model()
        if self.settings.train_mode:
            self.distributed.broadcast_model_state(self.model)  # running statistics differ between ranks
        loss, state.losses = sum(state.losses) / len(state.losses), []
        state.history.append({"phase": self.phase, "epoch": epoch, "loss": loss, "val": self._validate_model(epoch)})
        is_due = _SAVE_TIME_FRACTION * (time.monotonic() - self.last_save_time) >= self.save_duration
        if self.finished or self._agree_on(is_due):
            self._save_snapshot()

    def _save_snapshot(self) -> None:
        start = time.monotonic()
        if name := find_nonfinite_tensor(self.model):
            raise self._create_divergence_error(f"Training made '{name}' NaN or infinite")
        if self.trainer.journal.path is not None:
            snapshot = {
                "model": get_state(self.model),
                "descent": self.optimizer.state_dict(),
                "penalty": self.penalty.state_dict() if self.penalty else None,
                "course": to_record(self.state),
            }
            self.trainer.journal.save_snapshot(self.phase, self.fingerprint, snapshot)
        self.last_save_time, self.save_duration = time.monotonic(), time.monotonic() - start

    def _load_snapshot(self) -> bool:
        snapshot = self.trainer.journal.load_snapshot(self.phase, self.fingerprint)
        if snapshot is None:
            return False
        load_state(self.model, snapshot["model"])
        self.replicas.update_student()
        self.optimizer.load_state_dict(snapshot["descent"])
        if self.penalty:
            self.penalty.load_state_dict(snapshot["penalty"])
        self.state = from_record(TrainingState, snapshot["course"])
        return True
