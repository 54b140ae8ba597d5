"""Encoding the text of a batch again, with a tokenizer that lacks some of its tokens."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor

from secateur.core.batch import IGNORE_INDEX, Batch
from secateur.core.nested import list_tensors, map_tensors
from secateur.vocabulary.embeddings import Embeddings
from secateur.vocabulary.tokenizer import TokenizerStructure, copy_backend

type Pieces = list[tuple[int, int]]
"""New token ids, each with the index of the original token in which it starts."""


class Retokenizer:
    def __init__(self, structure: TokenizerStructure, embeddings: Embeddings, kept_ids: Sequence[int]) -> None:
        self.structure, self.embeddings, self.kept_ids = structure, embeddings, kept_ids
        self.new_ids = {old: new for new, old in enumerate(kept_ids)}
        self.tokenizer = structure.create_subset(kept_ids)

    @cached_property
    def _backend(self) -> Any:
        return copy_backend(self.tokenizer)

    def _split_token(self, token_id: int) -> list[int]:
        if token_id in self.new_ids or token_id not in self.structure.tokens:
            return [self.new_ids.get(token_id, 0)]
        pieces = [piece.id for piece in self._backend.model.tokenize(self.structure.tokens[token_id])]
        is_inner = self.structure.is_word_continuation(token_id)
        characters = self.structure.split_characters(self.structure.tokens[token_id])
        return list(map(self._backend.token_to_id, characters)) if is_inner else pieces or [0]

    def _encode_run(self, ids: list[int]) -> Pieces:
        if not all(token_id in self.new_ids for token_id in ids):
            text = self.structure.backend.decode(ids, skip_special_tokens=False)
            old, new = (b.encode(text, add_special_tokens=False) for b in (self.structure.backend, self._backend))
            if old.ids == ids and len(new.ids) >= len(ids):
                return self._align_pieces(old, new)
        # Ids that no text encodes to, such as those of a window that ends inside a character, are split one by one.
        return [(piece, index) for index, token_id in enumerate(ids) for piece in self._split_token(token_id)]

    def _align_pieces(self, old: Any, new: Any) -> Pieces:
        starts, pieces = [start for start, _ in old.offsets], list[tuple[int, int]]()
        for token_id, (start, _) in zip(new.ids, new.offsets, strict=True):
            # The tokens that share one character have equal offsets, and are paired in order.
            last, following = max(bisect_right(starts, start) - 1, 0), pieces[-1][1] + 1 if pieces else 0
            pieces.append((token_id, following if following <= last and starts[following] == start else last))
        return pieces

    def encode_sequence(self, ids: Sequence[int], is_text: Sequence[bool]) -> Pieces:
        """Special tokens, and the positions that are not `is_text`, separate the texts."""
        pieces: Pieces = []
        special_ids = self.structure.added_ids
        for is_run, group in groupby(range(len(ids)), lambda index: is_text[index] and ids[index] not in special_ids):
            indices = list(group)
            if is_run:
                pieces += [(piece, indices[0] + index) for piece, index in self._encode_run([ids[i] for i in indices])]
            else:
                pieces += [(self.new_ids.get(ids[index], 0), index) for index in indices]
        return pieces

    def get_tokens(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The ids of `batch`, and the mask of those that are not padding."""
        tokens = list_tensors(batch.inputs)[self.embeddings.input_position].cpu()
        masks = (mask.cpu() for mask in batch.get_token_masks() if mask.shape == tokens.shape)
        return tokens, next(masks, torch.ones_like(tokens, dtype=torch.bool))

    def truncate_pieces(self, pieces: Pieces, is_text: Sequence[bool], length: int) -> Pieces:
        """Drop padding first, and then the end of the text, before any special token that closes it."""
        padding = [index for index, (_, source) in enumerate(pieces) if not is_text[source]]
        text = [i for i, (token_id, source) in enumerate(pieces) if is_text[source]]
        is_closed = bool(text) and self.kept_ids[pieces[text[-1]][0]] in self.structure.added_ids
        dropped = set([*padding[::-1], *text[: len(text) - is_closed][::-1]][: max(len(pieces) - length, 0)])
        return [piece for index, piece in enumerate(pieces) if index not in dropped]

    def replace_tokens(self, batch: Batch, rows: Sequence[Pieces]) -> Batch:
        """`batch` with `rows`, which are equally long. Other per-token tensors follow the original tokens."""
        (tokens, _), positions = self.get_tokens(batch), count()
        ids, sources = torch.tensor(rows).unbind(2)

        def follow_tokens(tensor: Tensor) -> Tensor:
            return tensor.gather(1, sources.to(tensor.device)) if tensor.shape == tokens.shape else tensor

        def convert_input(tensor: Tensor) -> Tensor:
            is_ids = next(positions) == self.embeddings.input_position
            return ids.to(tensor).contiguous() if is_ids else follow_tokens(tensor)

        labels = map_tensors(follow_tokens, batch.labels)
        if self.embeddings.has_logits and isinstance(labels, Tensor) and labels.shape == ids.shape:
            is_token, labels = labels.cpu() == follow_tokens(tokens), labels.cpu().clone()
            labels = ids.where(is_token, labels.apply_(lambda label: self.new_ids.get(label, IGNORE_INDEX)))
        return replace(batch, inputs=map_tensors(convert_input, batch.inputs), labels=labels)

    def convert_batch(self, batch: Batch) -> Batch:
        """A batch of the same shape, for calibrating, training and timing."""
        tokens, mask = self.get_tokens(batch)
        rows = zip(tokens.tolist(), mask.tolist(), strict=True)
        pieces = [self.truncate_pieces(self.encode_sequence(ids, text), text, len(ids)) for ids, text in rows]
        return self.replace_tokens(batch, pieces)
