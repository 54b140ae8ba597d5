"""The host CPU's vector features, and cached compilation for it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

_, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
"""Floats in a vector register."""
REGISTERS = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16

_SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def compile_cfunc(function: Callable[..., Any], signature: Any, variant: str = "") -> Any:
    """A function that native code can call, from the disk cache if it is there."""
    # Numba names cache files after the function, and would miss a change in any source file but its own.
    function.__qualname__ = f"{function.__name__}{variant}_{_SOURCE_HASH.hexdigest()[:12]}"
    compile_cached = numba.cfunc(signature, cache=True, error_model="numpy")
    try:
        try:
            return compile_cached(function)
        except EOFError, UnpicklingError:  # An empty or truncated cache file, as a power failure leaves.
            FunctionCache(function).flush()
            return compile_cached(function)
    except RuntimeError, OSError:  # No cache directory is writable.
        return numba.cfunc(signature, error_model="numpy")(function)
