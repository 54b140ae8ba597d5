"""Removing tokens from the embeddings, the output layer and the tokenizer."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secateur.checkpoint.history import apply_cuts, attach_history, get_history
from secateur.checkpoint.manifest import History
from secateur.checkpoint.sentence_models import get_backbone
from secateur.context import PruningContext
from secateur.core.batch import Batch, Runner
from secateur.core.batching import run_forward
from secateur.core.distributed import get_distributed_context
from secateur.core.errors import ModelError, SecateurError
from secateur.core.nested import map_tensors
from secateur.cost.counts import Shrinkage
from secateur.graph.output_comparison import compute_output_error, get_tolerance
from secateur.graph.tape_cache import TapeCache
from secateur.structures.protocol import Candidate, extend_section
from secateur.structures.trials import Trials
from secateur.targets.retokenized import RetokenizingBuilder
from secateur.tasks.metrics import compute_divergence
from secateur.vocabulary.embeddings import Embeddings
from secateur.vocabulary.frequencies import count_tokens, estimate_prior, order_tokens, predict_frequencies
from secateur.vocabulary.outputs import RetokenizingRunner, find_token_outputs
from secateur.vocabulary.retokenization import Retokenizer
from secateur.vocabulary.tokenizer import TokenizerStructure

_LEVEL_COUNT, _ALIGNMENT = 32, 8
_COUNT_WEIGHT, _PRIOR_WEIGHT = 0.3, 0.1
"""Beside a weight of 1 for a language model's own predictions."""
_PROBED_FREQUENCY = 0.05
"""The loss per removed occurrence is measured where this fraction of all occurrences is removed."""


def _get_max_length(model: nn.Module, tokenizer: Any) -> int | None:
    config: Any = getattr(get_backbone(model), "config", None)
    positions = (
        getattr(config.get_text_config(), "max_position_embeddings", None)
        if hasattr(config, "get_text_config")
        else None
    )
    return positions and min(positions, tokenizer.model_max_length)


def _compute_loss(outputs: Any, dense_outputs: Any, batch: Batch) -> float:
    """A language model loses the probability of the text, which the divergence at each position does not show."""
    if batch.task.get_prompt(batch) is None or batch.class_labels is None:
        return float(compute_divergence(outputs, dense_outputs, batch))
    return float(batch.task.compute_loss(outputs, batch) - batch.task.compute_loss(dense_outputs, batch))


class VocabularyReduction:
    """The loss is the frequency of the removed tokens in text that did not choose them, times one measured cost."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._context, self._dense = trials, trials.context, trials.dense
        self._structure = TokenizerStructure(self._context.tokenizers.get_tokenizer())
        token_count = max(self._structure.tokens.keys() - self._structure.added_ids) + 1
        self._embeddings = Embeddings.from_tape(self._dense, self._context.graph.trace.tape, token_count)
        if max(self._structure.tokens) >= self._embeddings.size:
            raise ModelError(f"The tokenizer has more tokens than the {self._embeddings.size:,} that the model embeds.")
        if self._context.kept_tensor_names & self._embeddings.tensors.keys():
            raise SecateurError("`keep` names the embeddings or the output layer, which structure='vocabulary' prunes.")
        self._required = [*self._structure.list_required_ids(), *self._embeddings.list_required_ids(self._dense)]
        self._prior = estimate_prior(self._structure, self._embeddings.size)
        self._create_context = lru_cache(2)(self._derive_context)

    def _estimate_frequencies(self, batches: Sequence[Batch]) -> Tensor:
        frequencies = _COUNT_WEIGHT * count_tokens(self._embeddings, batches) + _PRIOR_WEIGHT * self._prior
        if batches[0].task.get_prompt(batches[0]) is None or not self._embeddings.has_logits:
            return frequencies
        return frequencies + get_distributed_context().run_on_main_rank(
            partial(predict_frequencies, self._dense, batches)
        )

    @cached_property
    def _halves(self) -> list[tuple[Sequence[Batch], Tensor]]:
        batches = self._context.calibration.drawn_batches
        halves = batches[: ceil(len(batches) / 2)], batches[len(batches) // 2 :]
        return [(half, self._estimate_frequencies(half)) for half in halves]

    @cached_property
    def _order(self) -> tuple[np.ndarray[Any, Any], int]:
        return order_tokens(self._structure, self._halves[0][1] + self._halves[1][1], self._required)

    @cached_property
    def _sizes(self) -> list[int]:
        size, floor = self._embeddings.size, self._order[1]
        sizes = np.ceil(np.linspace(size, floor, _LEVEL_COUNT + 1) / _ALIGNMENT).astype(int) * _ALIGNMENT
        return sorted(set(sizes.clip(max=size).tolist()), reverse=True)

    def _create_retokenizer(self, order: np.ndarray[Any, Any], size: int) -> Retokenizer:
        return Retokenizer(self._structure, self._embeddings, sorted(order[:size].tolist()))

    def _slice_model(self, model: nn.Module, retokenizer: Retokenizer) -> nn.Module:
        model = apply_cuts(model, [self._embeddings.create_cut(model, retokenizer.kept_ids)])
        history = get_history(model) or History()
        attach_history(model, history.model_copy(update={"vocabulary_size": len(retokenizer.kept_ids)}))
        for module in model.modules():  # sentence-transformers keeps the tokenizer in a module
            names = [name for name, value in vars(module).items() if type(value) is type(retokenizer.tokenizer)]
            vars(module).update({name: copy.deepcopy(retokenizer.tokenizer) for name in names})
        return model

    def _slice_dense(self, retokenizer: Retokenizer) -> tuple[nn.Module, Callable[[Runner], Runner]]:
        """The dense model with the kept tokens, once verified, and the adapter that runs it on the original ids."""
        model, kept = self._slice_model(self._dense, retokenizer), torch.tensor(retokenizer.kept_ids)
        batch = retokenizer.convert_batch(self._context.graph.trace.batch)
        ids = kept[retokenizer.get_tokens(batch)[0]].tolist()
        original = retokenizer.replace_tokens(batch, [[(token, i) for i, token in enumerate(row)] for row in ids])

        def select_logits(tensor: Tensor) -> Tensor:
            return tensor[..., kept] if tensor.shape[-1:] == (self._embeddings.size,) else tensor

        expected = map_tensors(select_logits, run_forward(self._dense, original))
        if compute_output_error(run_forward(model, batch), expected) > get_tolerance(model):
            raise ModelError(f"The {type(model).__name__} depends on the values of token ids, so none can be removed.")
        token_outputs = find_token_outputs(partial(run_forward, model), retokenizer, batch)
        max_length = _get_max_length(model, retokenizer.tokenizer)
        return model, partial(RetokenizingRunner, retokenizer, max_length=max_length, token_outputs=token_outputs)

    @cached_property
    def _losses(self) -> list[float]:
        (_, frequencies), (other_half, _) = self._halves
        order, floor = order_tokens(self._structure, frequencies, self._required)
        observed = count_tokens(self._embeddings, other_half) + _PRIOR_WEIGHT * self._prior
        missed = np.append(observed[order].flip(0).cumsum(0).flip(0).numpy(), 0) / (1 + _PRIOR_WEIGHT)
        probed_size = max(int((missed >= _PROBED_FREQUENCY).sum()) - 1, floor)
        model, adapt_runner = self._slice_dense(self._create_retokenizer(order, probed_size))
        batches, run_batch = self._trials.batches, adapt_runner(partial(run_forward, model))
        loss = get_distributed_context().run_on_main_rank(
            lambda: fmean(_compute_loss(run_batch(b), run_forward(self._dense, b), b) for b in batches)
        )
        probed_frequency = float(count_tokens(self._embeddings, batches)[order[probed_size:]].sum())
        return (missed[self._sizes] * max(loss, 1e-6) / max(probed_frequency, 1e-3)).tolist()

    def measure_loss(self, level: int) -> float | None:
        return 0.0 if not level else self._losses[level] if level < len(self._sizes) else None

    def get_shrinkage(self, level: int) -> Shrinkage:
        fraction = self._sizes[level] / self._embeddings.size if level else 1.0
        return Shrinkage(tensors=dict.fromkeys(self._embeddings.tensors, fraction))

    def _derive_context(self, level: int) -> tuple[Retokenizer, PruningContext]:
        context, retokenizer = self._context, self._create_retokenizer(self._order[0], self._sizes[level])
        (dense, adapt_runner), convert = self._slice_dense(retokenizer), retokenizer.convert_batch
        calibration, tokenizers = (
            context.calibration.map_batches(convert),
            context.tokenizers.replace_tokenizer(dense, retokenizer.tokenizer),
        )
        inputs = replace(
            context.build_inputs,
            calibration=calibration,
            get_tokenizer=tokenizers.get_tokenizer,
            parent=context.builder,
        )
        inner, classes = context.config.target.create_builder(inputs), retokenizer.kept_ids
        builder = RetokenizingBuilder(
            context.builder, inner, convert, adapt_runner, classes if self._embeddings.has_logits else None
        )
        evaluators = {split: replace(item, adapt_runner=adapt_runner) for split, item in context.evaluators.items()}
        trainer = replace(
            context.trainer,
            teacher=dense,
            data=context.trainer.data.map_batches(convert) if context.config.trains else context.trainer.data,
            validate=context.trainer.validate and evaluators["val"].score_in_pytorch,
            padding_values=None,
        )
        return retokenizer, replace(
            context,
            dense_model=dense,
            tapes=TapeCache(dense),
            calibration=calibration,
            tokenizers=tokenizers,
            builder=builder,
            evaluators=evaluators,
            trainer=trainer,
        )

    def apply_level(self, candidate: Candidate, level: int) -> Candidate:
        retokenizer, context = self._create_context(level)
        sizes = {"before": self._embeddings.size, "after": self._sizes[level]}
        sections = extend_section(candidate, "removed", vocabulary=sizes)
        return replace(
            candidate, model=self._slice_model(candidate.model, retokenizer), context=context, sections=sections
        )
