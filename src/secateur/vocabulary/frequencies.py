"""How often each token is needed, and the order in which tokens are removed."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from secateur.core.batch import Batch
from secateur.core.batching import run_forward
from secateur.core.nested import list_tensors
from secateur.vocabulary.embeddings import Embeddings
from secateur.vocabulary.tokenizer import TokenizerStructure

_ZIPF_OFFSET = 300
_PREDICTED_TOKENS = 2**12


def count_tokens(embeddings: Embeddings, batches: Sequence[Batch]) -> Tensor:
    """The relative frequency of each token, without padding."""
    counts = torch.zeros(embeddings.size)
    for batch in batches:
        tokens = list_tensors(batch.inputs)[embeddings.input_position].flatten().cpu()
        mask = batch.get_row_mask(len(tokens))
        counts += torch.bincount(tokens if mask is None else tokens[mask.cpu()], minlength=embeddings.size)
    return counts / counts.sum().clamp(min=1)


def predict_frequencies(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    """A language model's mean prediction, which covers the tokens that text like `batches` has, but they lack."""
    total, token_count = torch.zeros(()), 0
    for batch in batches:
        logits = batch.select_output(run_forward(model, batch))
        mask = batch.get_position_mask(logits)
        rows = logits.flatten(0, -2) if mask is None else logits[mask]
        total, token_count = total + rows.float().softmax(-1).sum(0).cpu(), token_count + len(rows)
        if token_count >= _PREDICTED_TOKENS:
            break
    return total / max(token_count, 1)


def estimate_prior(structure: TokenizerStructure, size: int) -> Tensor:
    """Zipf's law over the tokenizer's own order, which stands for text from other domains."""
    ids = torch.tensor(structure.list_by_frequency())
    prior = torch.zeros(size).index_copy_(0, ids, 1 / (torch.arange(len(ids)) + _ZIPF_OFFSET))
    return prior / prior.sum()


def order_tokens(
    structure: TokenizerStructure, frequencies: Tensor, required: Iterable[int]
) -> tuple[NDArray[np.int64], int]:
    """The ids, most needed first, and how many must be kept. Every prefix contains the parents of its tokens."""
    scores = frequencies.double().numpy()
    lengths = np.array([len(structure.tokens.get(token_id, "")) for token_id in range(len(scores))])
    scores[lengths == 0] = -1  # rows that the model embeds beyond the tokenizer's tokens
    scores[list(required)] = np.inf
    for token_id in sorted(structure.parents, key=lambda token_id: -lengths[token_id]):
        for parent in structure.parents[token_id]:
            scores[parent] = max(scores[parent], scores[token_id])
    return np.lexsort([lengths, -scores]), int(np.isinf(scores).sum())
