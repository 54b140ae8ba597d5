"""The `Table` base class of all row readers, and detection of the image, text, input and label columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from secateur.core.errors import DataError, SecateurError, describe_error
from secateur.data.options import ReaderOptions, format_names

type Roles = dict[str, tuple[int, ...]]
"""The column indices of each role."""
type Row = dict[str, Any]
"""The cell of each requested role, its location for messages ("where"), and the "table" and "roles" of the read."""

# Preferred and fallback column names by role. The fallbacks apply only if no preferred name matches.
_COLUMN_NAMES = {
    "image": ("image img", "images picture photo image_path file_name filepath path file"),
    "text": ("sentence text review content", "texts document passage comment tweet body query question"),
    "input": ("x input inputs features data", "images image pixel_values text texts arr_0"),
    "label": ("label labels class target", "y category sentiment class_name targets"),
}
CHAT_COLUMNS = ("messages",), ("conversations",), ("prompt", "completion")
_TEXT_PAIR_NAMES = (
    *("sentence1 sentence2", "sentence_a sentence_b", "text1 text2", "text_a text_b", "text text_pair"),
    *("premise hypothesis", "question1 question2", "question sentence", "question passage"),
    *("question answer", "query passage", "query document"),
)


def _normalize_name(name: str) -> str:
    """`name` without case and separators."""
    return "".join(filter(str.isalnum, name.casefold()))


def _get_requested_names(reader_options: ReaderOptions, role: str) -> Sequence[str]:
    names = getattr(reader_options, f"{role}_column") or []
    return [names] if isinstance(names, str) else names


def find_candidate_columns(columns: Sequence[str], role: str, reader_options: ReaderOptions) -> list[tuple[int, ...]]:
    """The candidates for `role`, as tuples of column indices. A text pair has two indices."""
    keys = [_normalize_name(column) for column in columns]

    def find_indices(name: str) -> list[int]:
        exact = [index for index, column in enumerate(columns) if column == name]
        return exact if requested and exact else [i for i, key in enumerate(keys) if key == _normalize_name(name)]

    def find_combinations(names: Sequence[str]) -> list[tuple[int, ...]]:
        return list(product(*map(find_indices, names)))

    if requested := _get_requested_names(reader_options, role):
        return find_combinations(requested)
    preferred, fallback = ([[name] for name in names.split()] for names in _COLUMN_NAMES[role])
    pairs = [pair.split() for pair in _TEXT_PAIR_NAMES] if role == "text" else []
    paired = [choice for pair in pairs for choice in find_combinations(pair)]
    single = [choice for name in preferred for choice in find_combinations(name)]
    candidates = paired + [choice for choice in single if not any(choice[0] in pair for pair in paired)]
    return sorted(candidates or [choice for name in fallback for choice in find_combinations(name)])


def find_chat_names(columns: Iterable[str]) -> tuple[str, ...]:
    """The normalised names of the columns that hold a chat, if there are any."""
    keys = set(map(_normalize_name, columns))
    return next((names for names in CHAT_COLUMNS if keys.issuperset(names)), ())


def select_items[Item](items: Iterable[Item], indices: Sequence[int] | None) -> Iterator[Item]:
    """The items at `indices`, which must be ascending. Iteration stops after the last index."""
    if indices is None:
        yield from items
        return
    numbered = enumerate(items)
    for index in indices:
        match = next((pair for pair in numbered if pair[0] == index), None)
        if match is None:
            raise DataError("The data changed while it was being read.")
        yield match[1]


class Table(ABC):
    """Rows that are re-read on every pass, so that none is kept in memory."""

    columns: list[str]
    length: int
    nbytes: int
    """The approximate size of all rows in memory."""

    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        self.path, self.reader_options = path, reader_options

    def __len__(self) -> int:
        return self.length

    @abstractmethod
    def read_cells(self, columns: list[int], row_indices: Sequence[int] | None) -> Iterator[tuple[str, Sequence[Any]]]:
        """The location and the cells in `columns` of each row in `row_indices`, or of every row if that is None."""

    def get_class_names(self, column: int) -> list[str]:
        """The class name of each integer label in `column`, if the file's metadata has them."""
        return []

    def find_columns(self, role: str, required: bool = False) -> tuple[int, ...]:
        candidates = find_candidate_columns(self.columns, role, self.reader_options)
        requested = _get_requested_names(self.reader_options, role)
        if len(candidates) > 1:
            choices = " and ".join("+".join(repr(self.columns[index]) for index in choice) for choice in candidates)
            raise DataError(
                f"In '{self.path}', {'both' if len(candidates) == 2 else 'all of'} {choices} could be the {role}. "
                + ("Rename one." if requested else f"Choose with --{role}-column.")
            )
        if not candidates and (required or requested):
            expected = " and ".join(map(repr, requested)) if requested else " or ".join(_COLUMN_NAMES[role][0].split())
            raise DataError(
                f"'{self.path}' has no column named {expected}, for the {role}. "
                f"It has {format_names(self.columns, 12)}. Choose with --{role}-column."
            )
        if candidates and role == "text":
            self.check_has_text(candidates[0])
        return candidates[0] if candidates else ()

    def find_chat_columns(self) -> tuple[int, ...]:
        keys, names = list(map(_normalize_name, self.columns)), find_chat_names(self.columns)
        if repeated := [name for name in names if keys.count(name) > 1]:
            raise DataError(f"'{self.path}' has several columns named {repeated[0]!r}. Rename all but one.")
        return tuple(map(keys.index, names))

    def check_has_text(self, columns: Sequence[int]) -> None:
        """Raise if one of `columns` is blank in every row. Reading stops at the first cell with content."""
        for column in columns:
            texts = (row["text"] for row in self.read_rows({"text": (column,)}))
            if not any(text is not None and str(text).strip() for text in texts):
                raise DataError(
                    f"The text column {self.columns[column]!r} of '{self.path}' is empty in all {len(self)} "
                    "rows. Fill it, or choose another column."
                )

    def read_rows(self, roles: Roles, row_indices: Sequence[int] | None = None) -> Iterator[Row]:
        """Rows in the file's order. The second column of a role is its "pair"."""
        columns: dict[str, int] = {}
        for role, indices in roles.items():
            columns.update(zip((role, "pair"), indices, strict=False))
        try:
            for where, cells in self.read_cells(list(columns.values()), row_indices):
                yield dict(zip(columns, cells, strict=True), where=where, table=self, roles=roles)
        except SecateurError:
            raise
        except Exception as error:
            raise DataError(f"Cannot read '{self.path}': {describe_error(error)}") from error

    def __iter__(self) -> Iterator[Row]:
        return self.read_rows({role: self.find_columns(role) for role in ("image", "text", "label")})
