"""Rows from JSON files: one object on each line, or one array of objects."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from secateur.core.errors import DataError
from secateur.data.columns import Table
from secateur.data.lines import TextTable, open_text, read_lines
from secateur.data.options import ReaderOptions

_MAX_KEYS = 1000
_PREFIX_LENGTH = 4096
_EXPECTED_LAYOUT = "Expected one whole object on each line, or one array of objects."


class _JsonRecords(TextTable):
    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        self.keys: dict[str, None] = {}
        super().__init__(path, reader_options)
        self.columns = list(self.keys)

    @abstractmethod
    def _parse_values(self) -> Iterator[tuple[int, Any]]:
        """Each JSON value that should be a record, with its number."""

    def _read_records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in self._parse_values():
            if not isinstance(record, dict):
                raise DataError(
                    f"{self.record_name.title()} {number} of '{self.path}' is a {type(record).__name__}, not "
                    f"a JSON object. {_EXPECTED_LAYOUT}"
                )
            if len(self.keys) < _MAX_KEYS:
                self.keys.update(dict.fromkeys(record))
            yield number, record

    def _get_cell(self, record: dict[str, Any], column: int, where: str) -> Any:
        if self.columns[column] not in record:
            raise DataError(f"There is no {self.columns[column]!r} on {where}.")
        return record[self.columns[column]]


def _parse_json(text: str, path: Path, line_number: int | None = None) -> Any:
    """`text` is the line of `path` at `line_number`, or else the whole file."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"Line {line_number or getattr(error, 'lineno', 1)} of '{path}' is not valid JSON "
            f"({getattr(error, 'msg', error)}). {_EXPECTED_LAYOUT}"
        ) from error


class JsonLines(_JsonRecords):
    def _parse_values(self) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(read_lines(self.path, self.reader_options.encoding), 1):
            if line.strip():
                yield number, _parse_json(line, self.path, number)


class JsonArray(_JsonRecords):
    """The array is held in memory, since `json` has no incremental parser."""

    record_name = "record"

    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        with open_text(path, reader_options.encoding) as file:
            self.values = _parse_json(file.read().lstrip("\ufeff"), path)
        super().__init__(path, reader_options)

    def _parse_values(self) -> Iterator[tuple[int, Any]]:
        return enumerate(self.values, 1)


def open_json(path: Path, reader_options: ReaderOptions) -> Table:
    with open_text(path, reader_options.encoding) as file:
        prefix = file.read(_PREFIX_LENGTH)
    is_array = prefix.lstrip("\ufeff \t\n").startswith("[") and "\0" not in prefix  # `read_lines` reports a NUL
    return (JsonArray if is_array else JsonLines)(path, reader_options)
