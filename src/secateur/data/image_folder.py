"""Rows from a directory of images, with one subdirectory per class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from secateur.core.errors import DataError
from secateur.data.columns import Table, select_items
from secateur.data.images import EXTENSIONS
from secateur.data.options import ReaderOptions, format_names, warn

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}
_ROW_BYTES = 512


def _list_files(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """The files that are not hidden, in sorted order. Symbolic links are followed, unless they form a cycle."""
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    with os.scandir(directory) as entries:
        children = sorted((entry.name, entry.path, entry.is_dir()) for entry in entries)
    for name, path, is_directory in children:
        if not name.startswith(".") and name.lower() not in _IGNORED_NAMES:
            yield from _list_files(path, (*ancestors, real_path)) if is_directory else [path]


def _is_image_file(file: str) -> bool:
    return file.lower().endswith(EXTENSIONS)


def has_image_files(directory: Path) -> bool:
    return any(map(_is_image_file, _list_files(str(directory))))


class ImageFolder(Table):
    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        super().__init__(path, ReaderOptions())
        self.length, skipped_count, first_skipped, classes = 0, 0, "", set()
        for file in _list_files(str(path)):
            if _is_image_file(file):
                self.length += 1
                classes.add(self._get_class_name(file))
            else:
                skipped_count, first_skipped = skipped_count + 1, first_skipped or file
        if skipped_count:
            warn(f"Skipped {skipped_count} of the files in '{path}', such as '{first_skipped}': no image extension.")
        self.class_directories = sorted(classes - {""})
        if len(splits := [name for name in self.class_directories if name.lower() in _SPLITS]) > 1:
            raise DataError(f"'{path}' holds the splits {format_names(splits)}. Name one: '{path / splits[0]}'.")
        self.columns = ["image", "label"] if self.class_directories else ["image"]
        self.nbytes = self.length * _ROW_BYTES

    def _get_class_name(self, file: str) -> str:
        return file[len(str(self.path)) :].lstrip(os.sep).rpartition(os.sep)[0].partition(os.sep)[0]

    def read_cells(self, columns: list[int], row_indices: Sequence[int] | None) -> Iterator[tuple[str, list[Any]]]:
        for file in select_items(filter(_is_image_file, _list_files(str(self.path))), row_indices):
            row = Path(file), self._get_class_name(file)
            if 1 in columns and not row[1]:
                raise DataError(f"'{file}' is outside the class directories, so it has no label. Move it.")
            yield f"'{file}'", [row[column] for column in columns]
