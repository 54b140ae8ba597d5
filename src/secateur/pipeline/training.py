"""The training stage: distillation after pruning, or gradual pruning during training."""

from dataclasses import replace
from functools import partial

from torch import nn

from secateur.checkpoint import history
from secateur.context import PruningContext
from secateur.core.models import copy_model
from secateur.graph.units import IntArray
from secateur.pipeline.artifacts import finish_candidate
from secateur.recovery.features import FeatureMatcher
from secateur.recovery.gradual_pruning import compute_repair_shift, slice_zeroed_model
from secateur.recovery.penalties import VariableWeightPenalty
from secateur.search.blocks import Blocks
from secateur.structures.protocol import Candidate, extend_section
from secateur.structures.recovery import repair_from_trained


def create_penalty(
    context: PruningContext, model: nn.Module, widths: IntArray, steps: int, features: FeatureMatcher | None = None
) -> VariableWeightPenalty:
    shift = partial(compute_repair_shift, context.graph, partial(repair_from_trained, context))
    return VariableWeightPenalty(
        context.graph,
        model,
        steps,
        widths,
        context.ranking.scores,
        shift if context.config.recover == "repair" else None,
        features.select_channels if features else None,
    )


def remove_zeroed_channels(context: PruningContext, penalty: VariableWeightPenalty) -> tuple[nn.Module, float]:
    """The model that `penalty` trained without its zero channels, and the divergence that removing them causes."""
    model, divergence = slice_zeroed_model(penalty, context.calibration.batches, partial(repair_from_trained, context))
    cut = context.graph.create_cut(penalty.keep_mask)
    history.attach_history(model, history.extend_history(context.dense_model, cut))
    return model, divergence


def train_candidate(context: PruningContext, candidate: Candidate) -> Candidate:
    config, trainer = context.config, candidate.get_context(context).trainer
    if not config.epochs:
        return candidate
    model, steps, entries = candidate.model, config.epochs * len(trainer.data), {}
    features = FeatureMatcher(context.graph, candidate.keep_mask, candidate.removals.rename)
    if config.prunes_gradually:  # from the original weights to the candidate's widths
        student = copy_model(context.dense_model)
        penalty = create_penalty(context, student, candidate.widths, steps, features)
        state = trainer.train_model(student, steps, "variable-weight", features, penalty, candidate.keep_mask)
        model, entries["cut_divergence"] = remove_zeroed_channels(context, penalty)
        if trainer.validate and trainer.validate(model).signed_value < trainer.validate(candidate.model).signed_value:
            model, state.kept_epoch = candidate.model, 0
    else:
        block_indices = dict(model.named_buffers()) if config.get_structure(Blocks) else None
        state = trainer.train_model(
            model,
            steps,
            features=features,
            plan=[candidate.keep_mask, block_indices, *candidate.sections.get("removed", {}).values()],
        )
    sections = extend_section(
        candidate, "training", epochs=config.epochs, history=state.history, kept_epoch=state.kept_epoch, **entries
    )
    trained = replace(candidate, model=model, sections=sections, artifact=None)
    return finish_candidate(context, trained, candidate.artifact)
