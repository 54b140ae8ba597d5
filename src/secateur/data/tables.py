"""Selecting the `Table` reader for a path or a data set name."""

import re
from collections.abc import Callable
from pathlib import Path

from secateur.core.errors import DataError, SecateurError, describe_error
from secateur.core.files import PathLike
from secateur.data.arrays import ArrayTable
from secateur.data.arrow import SAVED_DATASET_FILES, HuggingFaceTable, ParquetTable
from secateur.data.columns import Table
from secateur.data.image_folder import ImageFolder, has_image_files
from secateur.data.json_records import open_json
from secateur.data.lines import DelimitedTable, PlainTextTable, open_text_table
from secateur.data.options import ReaderOptions

_READERS: dict[str, Callable[[Path, ReaderOptions], Table]] = {
    ".parquet": ParquetTable,
    **dict.fromkeys([".csv", ".tsv"], DelimitedTable),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], open_json),
    ".txt": open_text_table,
    **dict.fromkeys([".tokens", ".raw", ".md"], PlainTextTable),
    **dict.fromkeys([".npy", ".npz"], ArrayTable),
}
_NAME_AND_SELECTOR = re.compile(r"(.+?)((?::[\w.-]+){0,2})", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _create_table(source: str, reader_options: ReaderOptions, default_split: str | None) -> Table:
    path = Path(source).expanduser()
    if path.is_file():
        if path.suffix.lower() not in _READERS:
            raise DataError(f"Cannot read '{path}': its name must end in one of {', '.join(_READERS)}.")
        return _READERS[path.suffix.lower()](path, reader_options)
    if path.is_dir() and not any((path / name).exists() for name in SAVED_DATASET_FILES) and has_image_files(path):
        return ImageFolder(path, reader_options)
    # Not `str(path)`, which on Windows replaces the slash of OWNER/NAME.
    match = _NAME_AND_SELECTOR.fullmatch(source)
    name, selector = (match[1], match[2]) if match else (source, "")
    if path.is_dir():
        name, selector = str(path), ""
    local_path = Path(name).expanduser()
    if local_path.is_dir() and not any(local_path.iterdir()):
        raise DataError(f"'{source}' is an empty directory.")
    if local_path.is_dir():
        return HuggingFaceTable(str(local_path), selector.split(":")[1:], reader_options, default_split)
    if _HUB_NAME.fullmatch(name) and local_path.suffix.lower() not in _READERS and not local_path.parent.exists():
        return HuggingFaceTable(name, selector.split(":")[1:], reader_options, default_split)
    raise DataError(f"'{source}' is not a file or a directory." if path.exists() else f"'{source}' does not exist.")


def open_table(source: PathLike, options: ReaderOptions | None = None, default_split: str | None = None) -> Table:
    """`default_split` applies to a data set with several splits if `source` names none."""
    try:
        table = _create_table(str(source), options or ReaderOptions(), default_split)
    except SecateurError:
        raise
    except Exception as error:  # each library raises different exception types
        raise DataError(f"Cannot read '{source}': {describe_error(error)}") from error
    if not len(table):
        raise DataError(f"'{source}' has no rows.")
    return table
