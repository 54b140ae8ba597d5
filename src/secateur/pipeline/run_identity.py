"""What identifies a run, to its working directory and to the other ranks."""

from collections.abc import Iterable
from typing import Any

from secateur.config import PruneConfig
from secateur.context import PruningContext
from secateur.core.batch import Batch
from secateur.core.batching import run_forward
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import SecateurError
from secateur.core.fingerprint import compute_fingerprint
from secateur.core.identity import RunIdentity
from secateur.core.models import get_state, seed_generators
from secateur.core.nested import list_tensors
from secateur.core.progress import track_progress
from secateur.graph.output_comparison import get_tolerance
from secateur.search.blocks import Blocks

_PROBE_SIZE = 64
_MIN_TOLERANCE = 5e-3
"""A GPU convolves in TF32."""


def _probe_outputs(context: PruningContext) -> list[float]:
    """Evenly spaced values from each floating-point output of the dense model."""
    values = []
    for output in list_tensors(run_forward(context.dense_model, context.graph.trace.batch)):
        if output.is_floating_point():
            values += output.flatten()[:: output.numel() // _PROBE_SIZE + 1].float().tolist()
    # Masked logits are huge or infinite, and would hide a change in the others.
    return [value if abs(value) < 1e4 else 0.0 for value in values]


def _get_training_rates(context: PruningContext) -> list[float]:
    """The dropout probabilities and momenta, which no output in eval mode shows."""
    operators = (op for trace in context.graph.propagator.traces if trace.training for op in trace.tape.ops)
    rates = (op.arguments.get(name) for op in operators for name in ("p", "dropout_p", "dropout", "momentum"))
    return [rate for rate in rates if isinstance(rate, float) and rate]


def _digest_batches(batches: Iterable[Batch]) -> str:
    with seed_generators(0):  # a loader may shuffle or augment
        batches = track_progress(batches, "Identifying data")
        return compute_fingerprint([compute_fingerprint([batch.inputs, batch.labels]) for batch in batches])


def _list_settings(config: PruneConfig) -> list[Any]:
    """The settings that stored results depend on. One that a run does not use is omitted, as in format 1."""
    budgets, blocks = config.budgets, config.get_structure(Blocks)
    settings = [budgets.sizes, config.search, config.importance]
    if config.trains:
        settings += [config.epochs, config.training, config.recover, config.metric]
    if budgets.speeds or blocks or budgets.max_drop:
        settings += [budgets.keywords, blocks]
    return [*settings, config.reductions] if config.reductions else settings


def bind_journal(context: PruningContext) -> None:
    """Check that the ranks and the journal all belong to this run."""
    config, journal, dense, space = context.config, context.journal, context.dense_model, context.space
    parts: dict[str, Any] = {
        "weights": [repr(type(dense)), get_state(dense), space.costs["macs"](space.dense_widths)],
        "data": [context.calibration.drawn_batches, context.calibration.validation],
        "settings": [*_list_settings(config), space.width_grids, config.seed],
    }
    if get_distributed_context().size > 1:
        for name, part in parts.items():
            if len(set(get_distributed_context().all_gather_object(compute_fingerprint(part)))) > 1:
                raise SecateurError(
                    f"The ranks were given different {name}. Give each the same model, arguments and whole "
                    "data, without a distributed sampler: Secateur shards the data itself."
                )
    if journal.path is None:
        return
    epoch_data: list[Iterable[Batch]] = [context.trainer.data] if config.trains else []
    if context.trainer.validate:
        epoch_data.append(context.evaluators["val"].batches)
    added_parts = {
        "weights": [
            [type(module).__name__ for module in context.dense_model.modules()],
            _get_training_rates(context) if context.trainer.settings.train_mode else [],
        ],
        "data": list(map(_digest_batches, epoch_data)),
        "settings": [sorted(context.kept_tensor_names), context.masks],
    }
    tolerance = max(get_tolerance(dense), _MIN_TOLERANCE)
    journal.bind_identity(RunIdentity(parts, added_parts, _probe_outputs(context), tolerance))
