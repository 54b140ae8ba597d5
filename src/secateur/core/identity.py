"""Whether a working directory belongs to this run, whichever release and Python made it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from types import FunctionType
from typing import Any

import numpy as np

from secateur.core.batch import call_with_arguments
from secateur.core.fingerprint import compute_fingerprint, describe_bytecode, describe_shallowly, describe_source
from secateur.core.introspection import CallableDescriber

_PYTHON = sys.implementation.cache_tag

_FORMAT_1_CALLS = [
    ("970002007c007c0164011900000000000000000069007c01640219000000000000000000a4018e015300", [0, 1]),
    ("970002007c007c0164011900000069007c01640219000000a4018e015300", [0, 1]),
    ("950055002200550153010500000030005501530205000000440136012400", [0, 1]),
    ("80005600210056015e002c1a000000000000000000002f0056015e012c1a00000000000000000000420104002300", [0]),
]
"""The bytecode and constants of `call_with_arguments` in Python 3.11 to 3.14, which format 1 digests."""


@dataclass(frozen=True)
class RunIdentity:
    parts: Mapping[str, Any]
    """What every format digests, under the keys "weights", "data" and "settings"."""
    added_parts: Mapping[str, Any]
    """What format 3 digests besides, under the same keys."""
    outputs: list[float]
    """Some outputs of the dense model, which expose a change to the code of its `forward`."""
    tolerance: float
    """The relative error in `outputs` that another device can cause."""

    def _compute_digests(self, encoding: str) -> dict[str, str]:
        return {
            name: compute_fingerprint([part, self.added_parts[name]], CallableDescriber(encoding == "source"))
            for name, part in self.parts.items()
        }

    def to_record(self) -> dict[str, Any]:
        digests = {encoding: self._compute_digests(encoding) for encoding in ("bytecode", "source")}
        return {"python": _PYTHON, **digests, "outputs": self.outputs}

    def find_differences(self, record: Mapping[str, Any], version: int) -> list[str]:
        """The names of the parts that differ from `record`, the identity in a journal of format `version`."""
        if version == 1:
            return [name for name, part in self.parts.items() if not _matches_format_1(part, record[name])]
        encoding = "bytecode" if record["python"] == _PYTHON else "source"
        if version == 2:
            describe_code = describe_bytecode if encoding == "bytecode" else describe_source
            describe = partial(describe_shallowly, describe_code=describe_code)
            digests = {name: compute_fingerprint(part, describe) for name, part in self.parts.items()}
        else:
            digests = self._compute_digests(encoding)
        names = [name for name, digest in digests.items() if digest != record[encoding][name]]
        if version > 2 and not names and not self._matches_outputs(np.array(record["outputs"])):
            return ["model code"]
        return names

    def _matches_outputs(self, stored: Any) -> bool:
        return len(stored) == len(self.outputs) and bool(
            np.linalg.norm(stored - self.outputs) <= self.tolerance * np.linalg.norm(stored)
        )


def _describe_format_1(call: tuple[str, list[int]], function: FunctionType) -> Any:
    if function is call_with_arguments:
        return ["call_with_arguments", bytes.fromhex(call[0]), (), call[1]]
    return describe_bytecode(function)


def _matches_format_1(item: Any, digest: str) -> bool:
    """Format 1 names neither its Python nor its NumPy, whose scalars once had a repr without the type."""
    for is_legacy, call in product([False, True], _FORMAT_1_CALLS):
        describe = partial(describe_shallowly, describe_code=partial(_describe_format_1, call))
        with np.printoptions(legacy="1.25" if is_legacy else False):
            if compute_fingerprint(item, describe) == digest:
                return True
    return False
