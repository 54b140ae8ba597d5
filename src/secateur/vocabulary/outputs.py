"""Running a model that has fewer tokens on batches in the original ids, with outputs in the original layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from secateur.core.batch import Batch, Runner
from secateur.core.nested import list_tensors, map_tensors
from secateur.vocabulary.retokenization import Pieces, Retokenizer

_MAX_LOG_PROBABILITY = -1e-6


def find_token_outputs(run_batch: Runner, retokenizer: Retokenizer, batch: Batch) -> list[bool]:
    """Compare two lengths, since a class count can equal one."""
    sample = batch.select_samples(slice(1))
    outputs = (list_tensors(run_batch(retokenizer.replace_tokens(sample, [[(0, 0)] * length]))) for length in (2, 3))
    return [(short.shape[1:2], long.shape[1:2]) == ((2,), (3,)) for short, long in zip(*outputs, strict=True)]


def _set_log_probabilities(logits: Tensor, targets: Tensor, values: Tensor) -> Tensor:
    """Change the logit of each row's target so that its log-probability is that row's of `values`."""
    targets, values = targets.to(logits.device), values.to(logits.device).clamp(max=_MAX_LOG_PROBABILITY)[:, None]
    others = logits.scatter_(1, targets[:, None], -torch.inf).logsumexp(1, keepdim=True)
    return logits.scatter_(1, targets[:, None], others + values - (-values.expm1()).log())


@dataclass(frozen=True, eq=False)
class RetokenizingRunner:
    """Each sample is run alone, since the samples of a batch grow by different amounts.

    For a causal language model, the probability of each actual token is that of all the new tokens that spell it. So
    both models are scored on the same text.
    """

    retokenizer: Retokenizer
    run_batch: Runner
    max_length: int | None
    token_outputs: Sequence[bool]
    """For each tensor in the outputs, whether its second dimension follows the tokens."""

    def _run_pieces(self, sample: Batch, pieces: Pieces) -> Any:
        return self.run_batch(self.retokenizer.replace_tokens(sample, [pieces]))

    def _run_causal(self, sample: Batch, pieces: Pieces) -> Any:
        """A text that has outgrown the context continues in windows that overlap by half."""
        limit = self.max_length or len(pieces)
        outputs = self._run_pieces(sample, pieces[:limit])
        first, parts = sample.select_output(outputs), []
        for start in range(limit, len(pieces), step := max(limit // 2, 1)):
            stop = min(start + step, len(pieces))
            parts.append(sample.select_output(self._run_pieces(sample, pieces[stop - limit : stop]))[:, start - stop :])
        return map_tensors(lambda tensor: torch.cat([first, *parts], 1) if tensor is first else tensor, outputs)

    def _widen_logits(self, logits: Tensor) -> Tensor:
        """A removed token is as unlikely as the least likely kept one."""
        widened = logits.amin(-1, keepdim=True).repeat_interleave(self.retokenizer.embeddings.size, -1)
        return widened.index_copy_(-1, torch.tensor(self.retokenizer.kept_ids, device=logits.device), logits)

    def _run_sample(self, sample: Batch) -> Any:
        tokens, mask = (tensor[0] for tensor in self.retokenizer.get_tokens(sample))
        is_text, is_causal = mask.tolist(), sample.task.get_prompt(sample) is not None
        pieces = self.retokenizer.encode_sequence(tokens.tolist(), is_text)
        text_length = max(sum(is_text[source] for _, source in pieces), 1)
        length = text_length if is_causal else min(text_length, self.max_length or text_length)
        pieces = self.retokenizer.truncate_pieces(pieces, is_text, length)
        outputs = self._run_causal(sample, pieces) if is_causal else self._run_pieces(sample, pieces)
        ids, sources = torch.tensor(pieces).T.contiguous()
        # A causal model has read a token at its last piece. An encoder labels a word at its first.
        positions = torch.searchsorted(sources, torch.arange(len(tokens)), right=is_causal) - int(is_causal)

        def restore_layout(tensor: Tensor) -> Tensor:
            if not next(token_outputs):
                return tensor
            restored = tensor[:, positions.clamp(0, length - 1).to(tensor.device)]
            if not self.retokenizer.embeddings.has_logits or tensor.shape[-1] != len(self.retokenizer.kept_ids):
                return restored
            restored = self._widen_logits(restored.float())
            if is_causal:
                scores = tensor[0, :-1].float().log_softmax(1).gather(1, ids[1:, None].to(tensor.device))[:, 0].cpu()
                totals = torch.zeros(len(tokens)).index_add_(0, sources[1:], scores)
                rows = (mask[:-1] & mask[1:]).nonzero()[:, 0]
                restored[0, rows] = _set_log_probabilities(restored[0, rows], tokens[rows + 1], totals[rows + 1])
            return restored

        token_outputs = iter(self.token_outputs)
        return map_tensors(restore_layout, outputs)

    def __call__(self, batch: Batch) -> Any:
        samples = [self._run_sample(batch.select_samples(slice(index, index + 1))) for index in range(len(batch))]
        columns = zip(*map(list_tensors, samples), strict=True)
        tensors = (torch.cat(column) if column[0].ndim else column[0] for column in columns)
        return map_tensors(lambda _: next(tensors), samples[0])
