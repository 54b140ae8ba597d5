"""Measured latencies: cached for this machine, or read from another's file."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import torch
from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from secateur.core.distributed import get_distributed_context
from secateur.core.errors import BudgetError, CheckpointError
from secateur.core.files import PathLike, get_cache_directory, write_atomically
from secateur.core.fingerprint import compute_fingerprint
from secateur.quantization.recipe import Recipe

_FORMAT = 2
"""Format 2 adds `quantize` and `recipe`. A table without them is still written as format 1."""
_MAX_BYTES = 2**26
_TIMING_VERSION = 2
"""Incremented when the kernels or the timing method change, to invalidate cached latencies."""


class Machine(BaseModel):
    device: str
    processor: str
    dtype: str
    threads: int
    runtime: str
    version: str
    quantize: str | None = None


class _TableFile(BaseModel):
    format: int
    machine: Machine
    entries: dict[str, list[Annotated[float, Field(ge=0, allow_inf_nan=False)]]]
    recipe: Recipe | None = None


def describe_machine(device: torch.device, dtype: torch.dtype, runtime: str, version: str) -> Machine:
    host = f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"
    return Machine(
        device=device.type,
        processor=torch.cuda.get_device_name(device) if device.type == "cuda" else host,
        dtype=str(dtype).removeprefix("torch."),
        threads=torch.get_num_threads(),
        runtime=runtime,
        version=str(version),
    )


def _read_table(path: Path) -> _TableFile:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
        if content["format"] > _FORMAT:
            raise CheckpointError(f"The latency table '{path}' is from a newer Secateur.")
        return _TableFile.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = "it has the wrong fields" if isinstance(error, ValidationError | KeyError | TypeError) else error
        raise CheckpointError(f"'{path}' is not a latency table that `secateur profile` wrote: {cause}.") from error


class LatencyTable:
    """Lists of milliseconds, by a description of what was timed."""

    def __init__(self, machine: Machine, entries: dict[str, list[float]], path: Path, is_local: bool) -> None:
        self.machine, self.entries, self.path, self.is_local = machine, entries, path, is_local
        self.used_entries: dict[str, list[float]] = {}
        self.recipe: Recipe | None = None
        """The quantisation under which another machine's table was measured."""

    @classmethod
    def from_cache(cls, machine: Machine, settings: Sequence[object]) -> LatencyTable:
        """The table of `machine` under the `settings` that select its kernels."""
        directory = get_cache_directory()
        key = compute_fingerprint([_TIMING_VERSION, machine.model_dump(exclude_none=True), settings])[:16]
        table = cls(machine, {}, directory / f"latency-{key}.json", True)
        table.entries = table._read_cached_entries()
        return table

    @classmethod
    def from_file(cls, file: PathLike) -> LatencyTable:
        stored = _read_table(path := Path(file).expanduser())
        table = cls(stored.machine, stored.entries, path, is_local=False)
        table.recipe = stored.recipe
        return table

    def _read_cached_entries(self) -> dict[str, list[float]]:
        with suppress(CheckpointError):  # a cache that is missing or corrupt is measured again
            return _read_table(self.path).entries
        return {}

    def get_or_measure_latencies(
        self, key_parts: Sequence[Any], count: int, measure: Callable[[], Sequence[float]]
    ) -> list[float]:
        """`count` latencies, which are measured if the table lacks them."""
        key = " ".join(map(str, key_parts))

        def get_or_measure() -> list[float]:
            if len(self.entries.get(key, ())) == count:
                return self.entries[key]
            if not self.is_local:
                raise BudgetError(
                    f"The latency table '{self.path}' has no entry for this {key_parts[0]}. Profile the same "
                    "model, with the same structure and a first batch of the same shape."
                )
            self.entries[key] = [float(latency) for latency in measure()]
            self._store_entry(key)
            return self.entries[key]

        self.used_entries[key] = get_distributed_context().run_on_main_rank(get_or_measure)
        return self.used_entries[key]

    def _store_entry(self, key: str) -> None:
        """Merge with the entries that other runs have stored. Write errors are ignored, since this is a cache."""
        with suppress(OSError, CheckpointError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=60):
                self._write_entries(self.path, self._read_cached_entries() | {key: self.entries[key]})

    def _write_entries(self, path: Path, entries: dict[str, list[float]]) -> None:
        version = _FORMAT if self.machine.quantize else 1
        content = _TableFile(format=version, machine=self.machine, entries=entries, recipe=self.recipe)
        write_atomically(path, content.model_dump_json(exclude_none=True))

    def save_used_entries(self, file: PathLike) -> None:
        """Write the entries that have been looked up, for use on another machine."""
        self._write_entries(Path(file).expanduser(), self.used_entries)
