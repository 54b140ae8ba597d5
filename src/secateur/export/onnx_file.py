"""A finished ONNX file, held in memory until the user names its path."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from secateur.core.settings import CPU
from secateur.export.session import load_graph, open_session, save_graph

ONNX_NAME = "model.onnx"


@contextmanager
def use_temporary_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        yield Path(directory) / ONNX_NAME


@dataclass(frozen=True, eq=False)
class OnnxFile:
    contents: dict[str, bytes] = field(repr=False)
    """By file name: the graph, and its weights if they are too large for one file."""
    restrictions: tuple[str, ...] = ()
    quantize_graph: Callable[[Path, Any], None] | None = field(default=None, repr=False)
    """For an int8 file, a `GraphTransform` that quantises other graphs of its model likewise."""
    suffix = ".onnx"

    @classmethod
    def from_path(cls, path: Path) -> OnnxFile:
        return cls({file.name: file.read_bytes() for file in path.parent.glob(f"{ONNX_NAME}*")})

    @classmethod
    def from_graph(cls, model: Any) -> OnnxFile:
        with use_temporary_path() as path:
            save_graph(model, path)
            return cls.from_path(path)

    @property
    def byte_count(self) -> int:
        return sum(map(len, self.contents.values()))

    def count_weight_bytes(self) -> int:
        return sum(value.const_value.nbytes for value in self.load_graph().graph.initializers.values())

    def load_graph(self) -> Any:
        with use_temporary_path() as path:
            self.write_to(path)
            return load_graph(path)

    def write_to(self, path: Path) -> None:
        if len(self.contents) == 1 or path.name == ONNX_NAME:
            for name, content in self.contents.items():
                path.with_name(name.replace(ONNX_NAME, path.name)).write_bytes(content)
        else:  # the graph names the file of its weights
            save_graph(self.load_graph(), path)

    def open_session(self, device: torch.device = CPU) -> Any:
        with use_temporary_path() as path:
            self.write_to(path)
            return open_session(path, device)
