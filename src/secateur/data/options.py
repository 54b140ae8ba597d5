"""The options of the data readers, and helpers for their messages."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

warn = logging.getLogger("secateur").warning


@dataclass(frozen=True)
class ReaderOptions:
    """One field for each of the command line's data flags."""

    batch_size: int = 32
    image_column: str | None = None
    text_column: Sequence[str] | None = None
    input_column: str | None = None
    label_column: str | None = None
    labels: bool = True
    classes: str | None = None
    encoding: str = "utf-8-sig"
    max_length: int | None = None
    image_size: str | None = None
    mean: str | None = None
    std: str | None = None


def format_names(names: Iterable[object], limit: int = 6) -> str:
    """The first `limit` names, comma-separated, for a message."""
    shown = [repr(name)[:60] for name in islice(names, limit + 1)]
    return ", ".join([*shown[:limit], "..."] if len(shown) > limit else shown) or "none"
