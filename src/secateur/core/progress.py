"""Progress bars, on standard error and only in a terminal or notebook."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_bars: ContextVar[Progress | None] = ContextVar("bars", default=None)


@contextmanager
def show_progress(enabled: bool) -> Iterator[None]:
    console = Console(stderr=True)
    if not enabled or _bars.get() or not (console.is_terminal or console.is_jupyter):
        yield
        return
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars, _bars.set(bars):
        yield


def track_progress[Item](items: Iterable[Item], description: str, total: int = 0) -> Iterable[Item]:
    bars = _bars.get()
    return bars.track(items, total=total or None, description=description) if bars else items
