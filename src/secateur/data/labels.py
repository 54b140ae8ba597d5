"""Mapping a data set's labels to the model's class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from secateur.core.errors import DataError, SecateurError, describe_error, import_optional
from secateur.data.columns import Row
from secateur.data.lines import read_lines
from secateur.data.models import LoadedModel
from secateur.data.options import ReaderOptions, format_names, warn

_IMAGENET_CLASSES = 1000
# An integer as a spreadsheet may format it. Exactly three zeros could follow a thousands separator.
_INTEGER = re.compile(r"\+?(\d{1,12})([.,]0{1,2}|[.,]0{4,}|[.,]0+e\+?0+|e\+?0+)?")
_TRUE_NAME = re.compile(r"true|yes|pos|positive|1")
_FALSE_NAME = re.compile(r"false|no|neg|negative|0|(no|not|non) .+")
_ERROR_HINT = "Give the data's names in the model's order with --classes, or ignore the labels with --no-labels."


def _normalize_label(label: Any) -> str:
    label = label.item() if isinstance(label, np.ndarray) and label.size == 1 else label
    text = unicodedata.normalize("NFKC", str(label))  # macOS stores directory names in decomposed form
    text = re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", text.strip().casefold())
    return str(int(match[1])) if (match := _INTEGER.fullmatch(text)) else text


def _parse_class_names(classes: str, encoding: str) -> list[str]:
    try:
        is_file = "," not in classes or (len(classes) < 255 and Path(classes).is_file())
        names = list(read_lines(Path(classes), encoding)) if is_file else classes.split(",")
    except OSError as error:
        raise DataError(f"--classes takes comma-separated names, or a file. {describe_error(error)}") from error
    return [name.strip() for name in names if name.strip()]


def _load_imagenet_info() -> Any:
    return import_optional("timm.data", "timm").ImageNetInfo()


def get_class_names(loaded: LoadedModel, reader_options: ReaderOptions) -> list[str]:
    """The names of the model's classes, in order. Empty if its config has only placeholders."""
    if reader_options.classes:
        return _parse_class_names(reader_options.classes, reader_options.encoding)
    model = loaded.model
    if loaded.torchvision_weights:
        output_sizes = [module.out_features for module in model.modules() if hasattr(module, "out_features")]
        is_imagenet = getattr(model, "num_classes", output_sizes[-1] if output_sizes else 0) == _IMAGENET_CLASSES
        return loaded.torchvision_weights.meta["categories"] if is_imagenet else []
    if config := getattr(model, "pretrained_cfg", None):
        names = config.get("label_names") or []
        names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
        count = getattr(model, "num_classes", 0)
        if not names and count == _IMAGENET_CLASSES:
            return _load_imagenet_info().label_descriptions()
        return list(map(str, names)) if len(names) == count else []
    id2label = getattr(getattr(model, "config", None), "id2label", None) or {}
    names = [str(id2label.get(index, f"LABEL_{index}")) for index in range(len(id2label))]
    return [] if all(name == f"LABEL_{index}" for index, name in enumerate(names)) else names


class ClassIndex:
    """Maps a label to a class index: names by lookup, and numbers as indices unless the file names them."""

    def __init__(self, names: Sequence[str], count: int, path: Path) -> None:
        if names and len(names) != count and not (len(names) == 1 and count == 2):
            raise DataError(f"There are {len(names)} class names ({format_names(names)}) for {count} classes.")
        self.names, self.count, self.path = list(names) if len(names) == count else [], count, path
        self.indices_by_name: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(self.names):
            self.indices_by_name[_normalize_label(name)].add(index)
        aliases = [(f"label_{index}", index) for index in range(count)]
        aliases += [(part, index) for index, name in enumerate(self.names) for part in name.split(",")]
        if count == _IMAGENET_CLASSES and self.names and self.names[0].startswith("tench"):
            with suppress(SecateurError):  # without timm, WordNet IDs are rejected like any unknown name
                info = _load_imagenet_info()
                for index, name in enumerate(info.label_descriptions()):
                    aliases += [(alias, index) for alias in (info.index_to_label_name(index), name, *name.split(","))]
        exact_names = set(self.indices_by_name)
        for alias, index in aliases:
            if _normalize_label(alias) not in exact_names:
                self.indices_by_name[_normalize_label(alias)].add(index)
        self.index_by_label: dict[str, int] = {}

    def __call__(self, row: Row) -> int:
        return self.index_by_label[_normalize_label(row["label"])]

    def _map_booleans(self) -> dict[str, int]:
        """The indices of False and True: 0 and 1, unless the names of the two classes imply the reverse."""
        keys = [_normalize_label(name) for name in self.names]
        true_indices = {index for index, key in enumerate(keys) if _TRUE_NAME.fullmatch(key)}
        true_indices |= {1 - index for index, key in enumerate(keys) if _FALSE_NAME.fullmatch(key)}
        if keys and len(true_indices) != 1:
            warn(
                f"In '{self.path}', False is taken as {self.names[0]!r} and True as {self.names[1]!r}. "
                "For the reverse, pass --classes true,false."
            )
        return {"false": 1, "true": 0} if true_indices == {0} else {"false": 0, "true": 1}

    def _find_by_name(self, name: str) -> int | None:
        indices = self.indices_by_name.get(_normalize_label(name), set())
        return min(indices) if len(indices) == 1 else None

    def _find_by_number(self, key: str) -> int | None:
        return int(key) if key.isdecimal() and int(key) < self.count else None

    def _match_prefixes(self, names: Sequence[str]) -> list[int] | None:
        """Match `names` by prefix, such as "neg" and "pos". Only a one-to-one match of all classes rules out chance."""
        if len(names) != len(self.names):
            return None
        model_keys = [_normalize_label(name) for name in self.names]
        matches = [
            [index for index, other in enumerate(model_keys) if other.startswith(key) or key.startswith(other)]
            for key in map(_normalize_label, names)
        ]
        is_one_to_one = sorted(matches) == [[index] for index in range(self.count)]
        return [index for (index,) in matches] if is_one_to_one else None

    def _match_classes(self, names: Sequence[str], numbered: bool) -> list[int]:
        """The model's index for each of `names`, which are in label order if `numbered`, and else alphabetical."""
        indices = [self._find_by_name(name) for name in names]
        if None in indices and all(_normalize_label(name).isdecimal() for name in names):
            indices = [self._find_by_number(_normalize_label(name)) for name in names]
            if not (self.names or numbered or None in indices) and indices != sorted(indices, key=lambda i: i or 0):
                warn(f"The directories of '{self.path}' are taken as class indices, not in alphabetical order.")
        if None not in indices:
            return [index for index in indices if index is not None]
        if abbreviated := self._match_prefixes(names):
            return abbreviated
        unknown = [name for name, index in zip(names, indices, strict=True) if index is None]
        is_same_order = all(index in (None, position) for position, index in enumerate(indices))
        if len(names) == self.count and (is_same_order if numbered else not self.names):
            # If at least 90% of the names match, the rest are duplicates, such as ImageNet's two "crane" classes.
            if len(unknown) * 10 > len(names) and (self.names or not numbered):
                warn(
                    f"The model does not know the classes of '{self.path}' by name. They are taken to be in "
                    f"this order: {format_names(names)}. If the model's order differs, give it with --classes."
                )
            return list(range(self.count))
        model_names = format_names(self.names) if self.names else "which have no names"
        raise DataError(
            f"'{self.path}' has {len(names)} classes, of which {format_names(unknown)} cannot be mapped to the "
            f"model's {self.count} ({model_names}). {_ERROR_HINT}"
        )

    def map_directories(self, directories: Sequence[str]) -> None:
        indices = self._match_classes(directories, numbered=False)
        self.index_by_label = dict(zip(map(_normalize_label, directories), indices, strict=True))
        if len(self.index_by_label) < len(directories):
            raise DataError(f"Some directories of '{self.path}' name the same class: {format_names(directories)}.")
        self._fill_missing_names(directories, indices)
        self._warn_if_renumbered()

    def _warn_if_renumbered(self) -> None:
        """Warn if the labels are 0 to n for fewer classes than the model has: they may denote other classes."""
        label_count = len(self.index_by_label)
        if 1 < label_count < self.count and self.index_by_label == {str(i): i for i in range(label_count)}:
            warn(
                f"'{self.path}' has only the labels 0 to {label_count - 1}, which are taken as the first "
                f"of the model's {self.count} classes. If they mean other classes, scores are wrong."
            )

    def _fill_missing_names(self, names: Sequence[str], indices: list[int]) -> None:
        if not self.names and sorted(indices) == list(range(self.count)):
            self.names = [name for _, name in sorted(zip(indices, names, strict=True))]

    def map_column(self, rows: Iterable[Row], file_names: Sequence[str]) -> None:
        """Map every label in `rows`, so that an invalid one raises before pruning starts."""
        if file_names:
            indices = self._match_classes(file_names, numbered=True)
            self.index_by_label = {str(number): index for number, index in enumerate(indices)}
            self._fill_missing_names(file_names, indices)
        first_rows: dict[str, Row] = {}
        for row in rows:
            if (key := _normalize_label(row["label"])) not in self.index_by_label and key not in first_rows:
                first_rows[key] = row
                if len(first_rows) > 2 * self.count + len(self.indices_by_name):
                    break  # more labels than can be valid, so one raises below
        numbers = [key for key in first_rows if key.isdecimal()]
        # A model's classes may be named 1 to 5, for example. Numbers are then all names or all indices.
        are_names = all(self._find_by_name(key) is not None for key in numbers)
        as_indices = [self._find_by_number(key) for key in numbers]
        if are_names and None not in as_indices and as_indices != list(map(self._find_by_name, numbers)):
            warn(f"The numbers in '{self.path}' are taken as the model's class names, not as its indices.")
        abbreviated = dict(zip(first_rows, self._match_prefixes(list(first_rows)) or [], strict=False))
        is_boolean = self.count == 2 and not file_names and first_rows.keys() <= {"false", "true"}
        inferred = self._map_booleans() if is_boolean else abbreviated
        for key, row in first_rows.items():
            if key.isdecimal():
                index = None if file_names else self._find_by_name(key) if are_names else self._find_by_number(key)
            else:
                index = inferred.get(key, self._find_by_name(key))
            if index is None:
                raise self._create_label_error(row, len(file_names) or self.count)
            self.index_by_label[key] = index
        if not file_names:
            self._warn_if_renumbered()

    def _create_label_error(self, row: Row, count: int) -> DataError:
        label = f"The label {str(row['label'])[:60]!r} on {row['where']}"
        if len(indices := self.indices_by_name.get(_normalize_label(row["label"]), set())) > 1:
            return DataError(f"{label} names several classes. Use an index: {format_names(sorted(indices))}.")
        known = f" or one of {format_names(self.names)}" if self.names else ", and the model's classes have no names"
        return DataError(f"{label} is not an integer from 0 to {count - 1}{known}. {_ERROR_HINT}")
