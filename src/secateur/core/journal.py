"""A working directory that lets a killed run resume."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from secateur.core.distributed import get_distributed_context
from secateur.core.errors import CheckpointError
from secateur.core.files import PathLike, write_atomically
from secateur.core.identity import RunIdentity
from secateur.core.serialization import deserialize_tree, serialize_tree

_FORMAT, _SNAPSHOT_FORMAT = 3, 1
_FILE = "journal.json"


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"The workdir's '{path}' cannot be read. Remove it to restart the run.") from error


class Journal:
    """Results that are slow to compute. A run is deterministic, so redoing it with these resumes it."""

    def __init__(self, workdir: PathLike | None = None) -> None:
        """Read the journal in `workdir`. Nothing is written until `bind_identity` has accepted the run."""
        self.is_main_rank = get_distributed_context().is_main_rank
        self.path = None if workdir is None else Path(workdir).expanduser() / _FILE
        self._header: dict[str, Any] = {}
        self.results: dict[str, Any] = {}
        if (path := self.path) is not None:
            self._header, self.results = get_distributed_context().run_on_main_rank(lambda: self._read_file(path))

    def _read_file(self, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        if not path.exists():
            return {}, {}
        with _wrap_read_errors(path):
            header = json.loads(path.read_bytes())
            if header["format"] > _FORMAT:
                raise CheckpointError(f"The workdir '{path.parent}' is from a newer Secateur.")
            results = header.pop("results").items()
            return header, {key: {name: float(v) for name, v in scores.items()} for key, scores in results}

    @property
    def uses_leading_samples(self) -> bool:
        """Whether the run began under format 1 or 2, and so calibrates on the first samples of its data."""
        return "origin" in self._header or self._header.get("format", _FORMAT) < 3

    def bind_identity(self, identity: RunIdentity) -> None:
        """Refuse a run other than the stored one, and migrate an older journal to the current format."""
        if (path := self.path) is not None:
            self._header = get_distributed_context().run_on_main_rank(lambda: self._check_identity(path, identity))
            self._write_file()

    def _check_identity(self, path: Path, identity: RunIdentity) -> dict[str, Any]:
        if not self._header:
            return {"format": _FORMAT, "identity": identity.to_record()}
        version = self._header["format"]
        with _wrap_read_errors(path):
            differences = identity.find_differences(self._header["identity"], version)
        if differences:
            caveat = ", or to one that passed a function under another Python" if version == 1 else ""
            raise CheckpointError(
                f"The workdir '{path.parent}' belongs to a run with other {' and '.join(differences)}"
                f"{caveat}. Choose another, or remove it."
            )
        if version == _FORMAT:
            return self._header
        return {"format": _FORMAT, "identity": identity.to_record(), "origin": self._header}

    def _write_file(self) -> None:
        if self.path is not None and self.is_main_rank:
            write_atomically(self.path, json.dumps(self._header | {"results": self.results}))

    def record_results(self, results: Mapping[str, Mapping[str, float]]) -> None:
        self.results.update(results)
        self._write_file()

    def get_snapshot_path(self, name: str) -> Path | None:
        return self.path and self.path.with_name(f"{name}.safetensors")

    def _get_snapshot_owner(self, tag: str) -> list[Any]:
        """Snapshots repeat the identity that the directory began with, so a migration leaves them valid."""
        return [self._header.get("origin", self._header)["identity"], tag]

    def save_snapshot(self, name: str, tag: str, state: Any) -> None:
        """Replace the stored state of one stage. `tag` identifies the inputs of that stage."""
        if (path := self.get_snapshot_path(name)) and self.is_main_rank:
            snapshot = {"format": _SNAPSHOT_FORMAT, "made_for": self._get_snapshot_owner(tag), "state": state}
            write_atomically(path, serialize_tree(snapshot))

    def load_snapshot(self, name: str, tag: str) -> Any:
        """The stored state, if it was made for this run and tag."""

        def read_state() -> Any:
            if (path := self.get_snapshot_path(name)) is None or not path.exists():
                return None
            with _wrap_read_errors(path):
                snapshot = deserialize_tree(path.read_bytes())
                return snapshot["state"] if snapshot["made_for"] == self._get_snapshot_owner(tag) else None

        return get_distributed_context().run_on_main_rank(read_state)
