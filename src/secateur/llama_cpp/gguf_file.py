"""A finished GGUF file, kept in a temporary directory until the user names its path."""

import shutil
import tempfile
import weakref
from functools import cached_property
from pathlib import Path


class GgufFile:
    suffix = ".gguf"
    restrictions: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="secateur-")) / "model.gguf"
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)

    def __deepcopy__(self, memo: object) -> GgufFile:
        return self  # a copy would not keep the directory alive

    @property
    def byte_count(self) -> int:
        return self.path.stat().st_size

    @cached_property
    def _header_bytes(self) -> int:
        from gguf import GGUFReader

        return int(GGUFReader(self.path).data_offset)

    def count_weight_bytes(self) -> int:
        return self.byte_count - self._header_bytes

    def write_to(self, path: Path) -> None:
        shutil.copyfile(self.path, path)
