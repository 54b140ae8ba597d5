"""The dependencies between a tokenizer's tokens, and the tokenizer that has only some of them."""

import copy
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from secateur.core.errors import ModelError

_MODEL_TYPES = "BPE", "WordPiece", "Unigram"
_FILE = "tokenizer.json"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def _is_byte_token(token: str) -> bool:
    return len(token) == len("<0x00>") and token.startswith("<0x")


def _renumber_processor(processor: Any, new_ids: Mapping[int, int]) -> None:
    """Update the ids of the special tokens that a post-processor adds."""
    for part in processor.get("processors", []):
        _renumber_processor(part, new_ids)
    for token in processor.get("special_tokens", {}).values():
        token["ids"] = [new_ids[token_id] for token_id in token["ids"]]
    for name in processor.keys() & {"cls", "sep"}:
        processor[name][1] = new_ids[processor[name][1]]


def copy_backend(tokenizer: Any) -> Any:
    """Without the padding and truncation that a tokenizer retains from its last call."""
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    return backend


class TokenizerStructure:
    """A transformers tokenizer, as its tokenizer.json describes it."""

    def __init__(self, tokenizer: Any) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._serialized = backend.to_str() if backend is not None else '{"model": {}}'
        self._description = json.loads(self._serialized)
        self.tokenizer, self._model = tokenizer, self._description["model"]
        if self._model.get("type") not in _MODEL_TYPES:
            raise ModelError(
                f"structure='vocabulary' needs a {', '.join(_MODEL_TYPES[:-1])} or {_MODEL_TYPES[-1]} tokenizer from "
                f"the tokenizers library, not this {type(tokenizer).__name__}."
            )
        self.backend = copy_backend(tokenizer)
        self.added_ids = {token["id"] for token in self._description["added_tokens"]}
        self.ids: dict[str, int] = self.backend.get_vocab()
        self.tokens = {token_id: token for token, token_id in self.ids.items()}
        self._is_byte_level = '"ByteLevel"' in json.dumps(self._description["pre_tokenizer"])
        self._prefix: str = self._model.get("continuing_subword_prefix") or ""
        self._suffix: str = self._model.get("end_of_word_suffix") or ""

    def _join_pair(self, left: str, right: str) -> str:
        return left + right.removeprefix(self._prefix)

    def is_word_continuation(self, token_id: int) -> bool:
        return bool(self._prefix) and self.tokens[token_id].startswith(self._prefix)

    def count_bytes(self, token_id: int) -> int:
        """Of the UTF-8 text that the token stands for."""
        token = self.tokens.get(token_id, "")
        if self._is_byte_level and token_id not in self.added_ids:
            return len(token)
        return 1 if _is_byte_token(token) else len(token.replace(_SPACE, " ").removeprefix(self._prefix).encode())

    def split_characters(self, token: str) -> list[str]:
        """The single-character tokens that spell `token`."""
        is_inner = bool(self._prefix) and token.startswith(self._prefix) and token != self._prefix
        is_final = bool(self._suffix) and token.endswith(self._suffix) and token != self._suffix
        text = token[is_inner * len(self._prefix) : len(token) - is_final * len(self._suffix)]
        parts = [self._prefix * (is_inner or index > 0) + character for index, character in enumerate(text)]
        return [*parts[:-1], parts[-1] + self._suffix * is_final] if parts else []

    def _find_last_merge(self, token: str, ranks: Mapping[tuple[str, str], int]) -> tuple[str, str] | None:
        parts = self.split_characters(token)
        while merges := [(ranks[pair], index) for index, pair in enumerate(pairwise(parts)) if pair in ranks]:
            if len(parts) == 2:
                return parts[0], parts[1]
            index = min(merges)[1]
            parts[index : index + 2] = [self._join_pair(*parts[index : index + 2])]
        return None

    @cached_property
    def parents(self) -> dict[int, list[int]]:
        """For BPE, the two tokens that are merged into each token. Text cannot reach it without them."""
        ranks = {(left, right): rank for rank, (left, right) in enumerate(self._model.get("merges", []))}
        options: dict[str, list[tuple[str, str]]] = {}
        for pair in ranks:
            options.setdefault(self._join_pair(*pair), []).append(pair)
        # A tokenizer that was converted from SentencePiece or tiktoken lists every way to split a token.
        pairs = {
            token: (len(merges) > 1 and self._find_last_merge(token, ranks)) or merges[0]
            for token, merges in options.items()
        }
        return {self.ids[token]: [self.ids[part] for part in pair] for token, pair in pairs.items()}

    def list_required_ids(self) -> Iterator[int]:
        """The tokens without which some text would become unknown, and the added ones."""
        yield from self.added_ids
        has_byte_tokens = bool(self._model.get("byte_fallback"))
        for token, token_id in self.ids.items():
            if has_byte_tokens:
                is_required = _is_byte_token(token) or token == _SPACE
            else:
                characters = self.split_characters(token)
                is_required = len(characters) == 1 or not all(part in self.ids for part in characters)
            if is_required or token == self._model.get("unk_token") or token_id == self._model.get("unk_id"):
                yield token_id

    def list_by_frequency(self) -> list[int]:
        """The ids, most frequent first in the text that the tokenizer was trained on."""
        if self._model["type"] != "Unigram":
            return sorted(self.tokens)  # BPE and WordPiece number their tokens in the order of learning them
        scores = [score for _, score in self._model["vocab"]]
        return sorted(self.tokens, key=lambda token_id: -scores[token_id] if token_id < len(scores) else 0)

    def _describe_subset(self, new_ids: Mapping[int, int]) -> dict[str, Any]:
        description = json.loads(self._serialized)
        model = description["model"]
        if model["type"] == "Unigram":
            model["vocab"] = [entry for token_id, entry in enumerate(model["vocab"]) if token_id in new_ids]
            model["unk_id"] = new_ids.get(model["unk_id"])
        else:
            model["vocab"] = {token: new_ids[old] for token, old in model["vocab"].items() if old in new_ids}
        if "merges" in model:
            kept = model["vocab"].keys()
            model["merges"] = [pair for pair in model["merges"] if {*pair, self._join_pair(*pair)} <= kept]
        for token in description["added_tokens"]:
            token["id"] = new_ids[token["id"]]
        _renumber_processor(description["post_processor"] or {}, new_ids)
        if padding := description["padding"]:
            padding["pad_id"] = new_ids[padding["pad_id"]]
        return description

    def create_subset(self, kept_ids: Sequence[int]) -> Any:
        """A tokenizer of the same class in which `kept_ids[i]` has the id i. It is read back from saved files."""
        new_ids = {old: new for new, old in enumerate(kept_ids)}
        with tempfile.TemporaryDirectory() as name:
            self.tokenizer.save_pretrained(directory := Path(name))
            for path in directory.iterdir():
                if path.name in {*self.tokenizer.vocab_files_names.values(), "added_tokens.json"}:
                    path.unlink()
            (directory / _FILE).write_text(json.dumps(self._describe_subset(new_ids)), encoding="utf-8")
            config_path = directory / "tokenizer_config.json"
            config = json.loads(config_path.read_bytes())
            config.pop("added_tokens_decoder", None)  # it repeats tokenizer.json, by the old ids
            config_path.write_text(json.dumps(config), encoding="utf-8")
            subset = type(self.tokenizer).from_pretrained(directory)
        if subset.get_vocab() != {self.tokens[old]: new for old, new in new_ids.items() if old in self.tokens}:
            raise ModelError(f"{type(self.tokenizer).__name__} fixes the ids of some tokens, so none can be removed.")
        subset.name_or_path = ""
        return subset
