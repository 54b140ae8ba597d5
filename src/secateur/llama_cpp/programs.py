"""Finding and running llama.cpp's programs."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from secateur.core.errors import ModelError, SecateurError

_LOG_LINE_COUNT = 3


def find_program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise SecateurError(
            f"runtime='llama.cpp' needs {name} on PATH. Install llama.cpp, for example with "
            "`conda install -c conda-forge llama.cpp`."
        )
    return str(Path(path).absolute())


def get_environment() -> dict[str, str]:
    """Without the LLAMA_ variables, which could name another model, host or log file."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}


def summarize_log(log: bytes) -> str:
    lines = log.decode(errors="replace").strip().splitlines()
    errors = [line for line in lines if "error" in line.lower() or "assert" in line.lower()]
    return " ".join(errors[:_LOG_LINE_COUNT] or lines[-_LOG_LINE_COUNT:])


def run_program(name: str, arguments: Iterable[object], working_directory: Path) -> None:
    command = [find_program(name), *map(str, arguments)]
    process = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=get_environment(), cwd=working_directory
    )
    if process.returncode:
        raise ModelError(f"{name} failed: {summarize_log(process.stderr + process.stdout)}")


def describe_build() -> str:
    """Changes whenever llama-server is replaced."""
    status = Path(find_program("llama-server")).stat()
    return f"{status.st_size}-{status.st_mtime_ns}"
