"""Rows from text files: delimited and plain."""

import csv
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any, TextIO

from secateur.core.errors import DataError
from secateur.data.columns import Table, find_candidate_columns, find_chat_names, select_items
from secateur.data.options import ReaderOptions, format_names, warn

MAX_LINE = 2**24
_HEADER_SEARCH_LINES = 20
_SAMPLE_LINES = 100
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')

# A line with a tab inside, a word after its last or before its first delimiter, or a fastText label.
_LABELLED_LINE = re.compile(r"\t|[,;|][\w-]+$|^[\w-]+[,;|]\S|^__label__", re.ASCII)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open `path`. A decoding error in the block becomes a DataError."""
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise DataError(
            f"'{path}' is not {name} text. Save it as {name}, or pass its --encoding, such as cp1252 or utf-16."
        ) from error


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for line_number in count(1):
            if not (line := file.readline(MAX_LINE + 1)):
                return
            if len(line) > MAX_LINE:
                raise DataError(f"Line {line_number} of '{path}' is over the limit of {MAX_LINE:,} characters.")
            if "\0" in line:
                raise DataError(f"Line {line_number} of '{path}' has a NUL byte. For UTF-16, add --encoding utf-16.")
            yield line.lstrip("\ufeff")  # concatenated files have a byte-order mark in the middle


class TextTable(Table):
    record_name = "line"

    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        super().__init__(path, reader_options)
        self.length, self.nbytes = sum(1 for _ in self._read_records()), path.stat().st_size

    @abstractmethod
    def _read_records(self) -> Iterator[tuple[int, Any]]:
        """The rows that are not blank, with their line numbers."""

    def _get_cell(self, record: Any, column: int, where: str) -> Any:
        return record[column]

    def read_cells(self, columns: list[int], row_indices: Sequence[int] | None) -> Iterator[tuple[str, list[Any]]]:
        for line_number, record in select_items(self._read_records(), row_indices):
            where = f"{self.record_name} {line_number} of '{self.path}'"
            yield where, [self._get_cell(record, column, where) for column in columns]


class PlainTextTable(TextTable):
    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        self.columns = ["text"]
        super().__init__(path, ReaderOptions(encoding=reader_options.encoding))

    def _read_records(self) -> Iterator[tuple[int, list[str]]]:
        for line_number, line in enumerate(read_lines(self.path, self.reader_options.encoding), 1):
            if line.strip():
                yield line_number, [line.strip()]


def _has_inputs(names: list[str], reader_options: ReaderOptions) -> bool:
    return bool(find_chat_names(names)) or any(
        find_candidate_columns(names, role, reader_options) for role in ("text", "image")
    )


def _find_header(path: Path, reader_options: ReaderOptions, delimiters: str) -> tuple[int, str, list[str]] | None:
    """The line number, delimiter and column names of the most probable header row."""
    csv.field_size_limit(MAX_LINE)
    best_score, header = (0, False), None
    for line_number, line in enumerate(islice(read_lines(path, reader_options.encoding), _HEADER_SEARCH_LINES), 1):
        for delimiter in delimiters:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
            has_inputs = _has_inputs(cells, reader_options)
            score = (has_inputs + bool(find_candidate_columns(cells, "label", reader_options)), len(cells) > 1)
            if score[0] and score > best_score:
                best_score, header = score, (line_number, delimiter, cells)
    return header


class DelimitedTable(TextTable):
    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        header = _find_header(path, reader_options, ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|")
        first_lines = [line.strip() for line in islice(read_lines(path, reader_options.encoding), _HEADER_SEARCH_LINES)]
        if header is None:
            raise DataError(
                f"'{path}' has no header with a known column, such as text, image or label, in its first "
                f"{_HEADER_SEARCH_LINES} lines. It starts with {format_names(filter(None, first_lines), 1)}. "
                "Add one, or choose with --text-column or --image-column."
            )
        self.header_line, self.delimiter, self.columns = header
        if titles := [line for line in first_lines[: self.header_line - 1] if line.strip(f'{self.delimiter}" ')]:
            warn(f"Skipped above the header of '{path}': {format_names(titles)}.")
        self.path, self.reader_options = path, reader_options
        self.is_raw = self.delimiter == "\t" and not self._needs_quoting()
        super().__init__(path, reader_options)

    def _needs_quoting(self) -> bool:
        """Whether a TSV matches its header better if quoted cells may contain tabs and line breaks."""
        column_count = len(self.columns)

        def count_mismatches(is_raw: bool) -> int:
            rows = self._parse_rows(is_raw)
            return sum(len(cells) < column_count or any(cells[column_count:]) for _, cells in rows)

        raw_mismatch_count = count_mismatches(is_raw=True)
        if not raw_mismatch_count and column_count > 1:
            return False
        try:
            quoted_mismatch_count = count_mismatches(is_raw=False)
        except DataError:  # an unbalanced quote, which no CSV writer produces
            return False
        if column_count == 1 and not raw_mismatch_count:
            for line_number, cells in self._parse_rows(is_raw=False):
                if "\n" in cells[0]:
                    raise DataError(
                        f"The quote on line {line_number} of '{self.path}' closes on a later line. With one "
                        "column, that may be one cell or several rows. Add a second column, such as an ID."
                    )
        return quoted_mismatch_count < raw_mismatch_count

    def _parse_rows(self, is_raw: bool) -> Iterator[tuple[int, list[str]]]:
        """With `is_raw`, each line is a row, and a quote only counts if it encloses the whole cell."""
        reader = csv.reader(
            islice(read_lines(self.path, self.reader_options.encoding), self.header_line, None),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL,
            skipinitialspace=self.delimiter != "\t",
            strict=True,
        )
        line_number = self.header_line + 1
        try:
            for cells in reader:
                if is_raw:
                    cells = [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(c)) else c for c in cells]
                if any(cells := [cell.strip() for cell in cells]):
                    yield line_number, cells
                line_number = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"Line {line_number} of '{self.path}' has a stray or unclosed quote.") from error

    def _read_records(self) -> Iterator[tuple[int, list[str]]]:
        for line_number, cells in self._parse_rows(self.is_raw):
            if any(cells[len(self.columns) :]):
                raise self._create_cell_count_error(cells, f"line {line_number} of '{self.path}'")
            yield line_number, cells

    def _get_cell(self, record: list[str], column: int, where: str) -> str:
        if column >= len(record):
            raise self._create_cell_count_error(record, where)
        return record[column]

    def _create_cell_count_error(self, cells: list[str], where: str) -> DataError:
        return DataError(
            f"There are {len(cells)} cells on {where}, and {len(self.columns)} in the header. "
            f"A cell that contains {self.delimiter!r} or a line break needs quotes."
        )


def open_text_table(path: Path, reader_options: ReaderOptions) -> Table:
    """Spreadsheets save tables as .txt. Prose has commas, so without a label column only a tab delimits."""
    if header := _find_header(path, reader_options, "\t,;|"):
        _, delimiter, names = header
        has_labels = find_candidate_columns(names, "label", reader_options)
        if _has_inputs(names, reader_options) and (has_labels or (delimiter == "\t" and sum(map(bool, names)) > 1)):
            return DelimitedTable(path, reader_options)
    sample = list(islice(filter(None, map(str.strip, read_lines(path, reader_options.encoding))), _SAMPLE_LINES))
    labelled_lines = list(filter(_LABELLED_LINE.search, sample))
    if 2 * len(labelled_lines) > len(sample):
        raise DataError(
            f"'{path}' has delimited columns, as in {format_names(labelled_lines[:1])}, but no header with a known "
            "column. Add one that names them, such as text and label, or choose with --text-column and "
            "--label-column. To read each whole line as one text, give the file the extension .raw."
        )
    return PlainTextTable(path, reader_options)
