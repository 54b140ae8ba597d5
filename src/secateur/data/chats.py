"""Chats and prompt-completion pairs, encoded through the model's chat template."""

import json
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from secateur.core.errors import DataError
from secateur.data.columns import CHAT_COLUMNS, Row

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_DEFAULT_MAX_LENGTH, _BATCH_SIZE = 512, 4


def _parse_message(message: Any, where: str) -> dict[str, Any]:
    if isinstance(message, Mapping) and {"from", "value"} <= message.keys():
        message = {
            "role": _SHAREGPT_ROLES.get(str(message["from"]).lower(), message["from"]),
            "content": message["value"],
        }
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise DataError(f"A message on {where} is {repr(message)[:60]}, not an object with a role and content.")
    content = message.get("content") or ("" if "content" in message or message.get("tool_calls") else None)
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DataError(f"The content of a message on {where} is {repr(content)[:60]}, not text.")
    # Parquet fills the fields that a message lacks with None, which a template would print.
    fields = {key: value for key, value in message.items() if value is not None}
    return fields | {"role": message["role"].strip().lower(), "content": content}


def _parse_messages(cell: Any, where: str) -> list[dict[str, Any]]:
    if isinstance(cell, str):  # a CSV cell
        try:
            cell = json.loads(cell)
        except ValueError, RecursionError:
            raise DataError(f"The messages on {where} are text that is not a JSON list.") from None
    if not isinstance(cell, list | tuple) or not cell:
        raise DataError(f"The messages on {where} are {repr(cell)[:60]}, not a list with at least one message.")
    return [_parse_message(message, where) for message in cell]


@dataclass(frozen=True, eq=False)
class ChatEncoder:
    """One sample per chat, truncated to `max_length` and padded on the right."""

    tokenizer: Any
    max_length: int

    @classmethod
    def from_model(cls, model: Any, tokenizer: Any, max_length: int | None = None) -> ChatEncoder:
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _DEFAULT_MAX_LENGTH
        return cls(tokenizer, max_length or min(_DEFAULT_MAX_LENGTH, limit))

    def _tokenize_row(self, row: Row) -> list[int]:
        """`row` has the "chat", which is a prompt if it also has the completion as "pair", or else a "text"."""
        where, cells = row["where"], [row[role] for role in ("text", "chat", "pair") if role in row]
        is_text = all(isinstance(cell, str) for cell in cells)
        if "text" in row or ("pair" in row and is_text and not self.tokenizer.chat_template):
            return self.tokenizer("".join(cells), verbose=False)["input_ids"]
        if "pair" in row:
            turns = zip(["user", "assistant"], cells, strict=True)
            cells = [[{"role": role, "content": cell}] if isinstance(cell, str) else cell for role, cell in turns]
        messages = [message for cell in cells for message in _parse_messages(cell, where)]
        if not self.tokenizer.chat_template:
            raise DataError(f"{where.capitalize()} is a chat, but the model's tokenizer has no chat template.")
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        except (TemplateError, TypeError) as error:
            raise DataError(f"The model's chat template rejects the messages on {where}: {error}") from error
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_rows(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        sequences = [torch.tensor(self._tokenize_row(row)[: self.max_length], dtype=torch.long) for row in rows]
        if empty := [row["where"] for row, tokens in zip(rows, sequences, strict=True) if not len(tokens)]:
            raise DataError(f"The text on {empty[0]} is empty.")
        masks = [torch.ones_like(tokens) for tokens in sequences]
        return {"input_ids": pad_sequence(sequences, True), "attention_mask": pad_sequence(masks, True)}


def _convert_item(item: Any, where: str) -> Row | None:
    """An item of Python data as a row, or None if it is a batch."""
    if isinstance(item, str):
        return {"text": item, "where": where}
    if isinstance(item, Mapping):
        columns = next((names for names in CHAT_COLUMNS if set(names) <= item.keys()), None)
        return columns and dict(zip(["chat", "pair"], map(item.get, columns), strict=False), where=where)
    is_chat = (
        isinstance(item, list | tuple) and item and isinstance(item[0], Mapping) and {"role", "from"} & item[0].keys()
    )
    return {"chat": item, "where": where} if is_chat else None


def is_text_data(data: Any) -> bool:
    """Whether `data` is a list, or a data set, of chats or texts."""
    is_indexed = isinstance(data, Sequence) or (isinstance(data, Sized) and hasattr(data, "column_names"))
    return is_indexed and not isinstance(data, str) and len(data) > 0 and _convert_item(data[0], "") is not None


@dataclass(frozen=True, eq=False)
class ChatBatches(Sequence[dict[str, Tensor]]):
    """The items of `data`, encoded a batch at a time when they are read."""

    data: Any
    name: str
    encoder: ChatEncoder

    def __len__(self) -> int:
        return -(-len(self.data) // _BATCH_SIZE)

    def __getitem__(self, index: Any) -> Any:
        start, rows = range(0, len(self.data), _BATCH_SIZE)[index], []
        for item_index in range(start, min(start + _BATCH_SIZE, len(self.data))):
            where = f"item {item_index} of `{self.name}`"
            if (row := _convert_item(self.data[item_index], where)) is None:
                raise DataError(f"{where.capitalize()} is not a chat or a text, as the first item is.")
            rows.append(row)
        return self.encoder.encode_rows(rows)
