"""Rows from NumPy files, which are memory-mapped."""

import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from secateur.core.errors import DataError
from secateur.data.columns import Roles, Table, find_candidate_columns
from secateur.data.options import ReaderOptions


def _open_memmap(path: Path | str, origin: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise DataError(f"'{origin}' is damaged, or holds Python objects, which are not read: {error}") from error


class ArrayTable(Table):
    """The array of an .npy file, or the arrays of an .npz file. The first axis indexes samples."""

    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        if path.suffix.lower() == ".npy":
            reader_options, arrays = ReaderOptions(), {"input": _open_memmap(path, path)}
        else:
            # An archive's members may be compressed, so they are extracted before they are memory-mapped.
            directory = tempfile.mkdtemp(prefix="secateur-")
            weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
            with zipfile.ZipFile(path) as archive:
                arrays = {
                    name.removesuffix(".npy"): _open_memmap(archive.extract(name, directory), path)
                    for name in archive.namelist()
                }
        super().__init__(path, reader_options)
        self.columns, self.arrays = list(arrays), list(arrays.values())
        self.nbytes = sum(array.nbytes for array in self.arrays)
        self.length = max((len(array) for array in self.arrays if array.ndim), default=0)

    def find_inputs(self, parameters: Sequence[str]) -> Roles:
        """The arrays that are named after `forward`'s parameters, or else the one "input"."""
        label_columns = {column for (column,) in find_candidate_columns(self.columns, "label", self.reader_options)}
        others: Roles = {name: (column,) for column, name in enumerate(self.columns) if column not in label_columns}
        inputs = {name: indices for name, indices in others.items() if name in parameters}
        if self.reader_options.input_column or not inputs:
            is_single = len(others) == 1 and not self.reader_options.input_column
            inputs = {"input": next(iter(others.values())) if is_single else self.find_columns("input", required=True)}
        (first,) = next(iter(inputs.values()))
        self.length = len(self.arrays[first]) if self.arrays[first].ndim else 0
        if self.arrays[first].dtype.kind == "U":
            self.check_has_text([first])
        return inputs

    def read_cells(self, columns: list[int], row_indices: Sequence[int] | None) -> Iterator[tuple[str, list[Any]]]:
        for column in columns:
            if self.arrays[column].shape[:1] != (len(self),):
                raise DataError(
                    f"'{self.path}' has {len(self)} samples, but its {self.columns[column]!r} has the shape "
                    f"{self.arrays[column].shape}."
                )
        for index in range(len(self)) if row_indices is None else row_indices:
            yield f"row {index + 1} of '{self.path}'", [self.arrays[column][index] for column in columns]
