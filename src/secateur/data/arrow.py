"""Rows from Parquet files and Hugging Face data sets."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from secateur.core.errors import DataError, import_optional
from secateur.data.columns import Table
from secateur.data.options import ReaderOptions, format_names

_CHUNK_ROWS = 256
_BUFFER_BYTES = 2**20
SAVED_DATASET_FILES = "state.json", "dataset_dict.json"


class ParquetTable(Table):
    def __init__(self, path: Path, reader_options: ReaderOptions) -> None:
        super().__init__(path, reader_options)
        with self._open_file() as file:
            self.schema, self.length = file.schema_arrow, file.metadata.num_rows
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        self.columns, self.row_group_sizes = self.schema.names, [group.num_rows for group in groups]
        self.nbytes = sum(group.total_byte_size for group in groups)

    def _open_file(self) -> Any:
        # With a buffer, a row group is streamed instead of being read whole.
        parquet = import_optional("pyarrow.parquet", "data")
        return parquet.ParquetFile(self.path, buffer_size=_BUFFER_BYTES, pre_buffer=False)

    def get_class_names(self, column: int) -> list[str]:
        info = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        feature = info.get("features", {}).get(self.columns[column])
        return feature.get("names", []) if isinstance(feature, dict) else []

    def read_cells(self, columns: list[int], row_indices: Sequence[int] | None) -> Iterator[tuple[str, list[Any]]]:
        names = [self.columns[column] for column in columns]
        indices = range(len(self)) if row_indices is None else row_indices

        def select_indices(start: int, size: int) -> Sequence[int]:
            return indices[bisect_left(indices, start) : bisect_left(indices, start + size)]

        start = 0
        with self._open_file() as file:
            for group, size in enumerate(self.row_group_sizes):
                if not select_indices(start, size):
                    start += size
                    continue
                for chunk in file.iter_batches(_CHUNK_ROWS, [group], list(set(names)), use_threads=False):
                    for index in select_indices(start, len(chunk)):
                        # `take` has no kernel for string_view and binary_view. `slice` works on every type.
                        row = chunk.slice(index - start, 1).to_pylist()[0]
                        yield f"row {index + 1} of '{self.path}'", [row[name] for name in names]
                    start += len(chunk)


class HuggingFaceTable(Table):
    """`NAME`, `NAME:SPLIT` or `NAME:CONFIG:SPLIT`, where the name may be a directory."""

    def __init__(self, name: str, selector: list[str], options: ReaderOptions, default_split: str | None) -> None:
        super().__init__(Path(":".join([name, *selector])), options)
        datasets = import_optional("datasets", "datasets")
        if any((Path(name) / marker).exists() for marker in SAVED_DATASET_FILES):
            dataset = datasets.load_from_disk(name, keep_in_memory=False)
        else:
            dataset = datasets.load_dataset(name, *selector[:-1])
        if isinstance(dataset, dict):
            split = selector[-1] if selector else next(iter(dataset)) if len(dataset) == 1 else default_split
            if split not in dataset:
                raise DataError(f"'{name}' has the splits {format_names(dataset)}. Name one, as in {name}:SPLIT.")
            dataset = dataset[split]
        elif selector:
            raise DataError(f"'{name}' has no splits, so omit ':{selector[-1]}'.")
        self.features, self.data = dataset.features, dataset.with_format("arrow")
        self.columns, self.length, self.nbytes = dataset.column_names, len(dataset), dataset.data.nbytes

    def get_class_names(self, column: int) -> list[str]:
        return getattr(self.features[self.columns[column]], "names", [])

    def read_cells(self, columns: list[int], row_indices: Sequence[int] | None) -> Iterator[tuple[str, list[Any]]]:
        names = [self.columns[column] for column in columns]
        indices = range(len(self)) if row_indices is None else row_indices
        data = self.data.select_columns(list(set(names)))
        for start in range(0, len(indices), _CHUNK_ROWS):
            chunk_indices = indices[start : start + _CHUNK_ROWS]
            for index, row in zip(chunk_indices, data[list(chunk_indices)].to_pylist(), strict=True):
                yield f"row {index + 1} of '{self.path}'", [row[name] for name in names]
