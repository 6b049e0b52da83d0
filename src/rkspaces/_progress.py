"""Progress bars for long calls. They are drawn only in a terminal or a notebook, and only if tqdm is installed."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from threading import get_ident
from time import monotonic
from typing import Any, Protocol

DELAY = 2.0
"""Seconds before a bar appears. Until then tqdm is not imported."""

_outermost_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


def _can_draw_bar() -> bool:
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    is_notebook = "ipykernel" in sys.modules
    return (is_terminal or is_notebook) and find_spec("tqdm") is not None


class Progress:
    """A step counter. Only the outermost one is drawn; nested counters refresh that bar's elapsed time."""

    def __init__(self, label: str, total: int | None) -> None:
        self._label = label
        self._total = total
        self._step_count = 0
        self._metrics: dict[str, float] = {}
        self._outermost = _outermost_progress.get() or self
        self._thread_id = get_ident()
        self._first_draw_time = monotonic() + DELAY
        self._bar: Any = None

    def advance(self, steps: int = 1, **metrics: float) -> None:
        """Count finished `steps`. The `metrics`, such as gap=1e-3, are shown beside the bar."""
        self._step_count += steps
        self._metrics = metrics or self._metrics
        if monotonic() >= self._outermost._first_draw_time and get_ident() == self._outermost._thread_id:
            self._outermost._draw_bar()

    def _draw_bar(self) -> None:
        if self._bar is None:
            if not _can_draw_bar():
                self._first_draw_time = math.inf
                return
            from tqdm.auto import tqdm

            self._bar = tqdm(desc=self._label, total=self._total, initial=self._step_count, leave=False, miniters=0)
        self._bar.set_postfix(self._metrics, refresh=False)
        self._bar.update(self._step_count - self._bar.n)

    def close(self) -> None:
        """Remove the bar, if one was drawn."""
        if self._bar is not None:
            self._bar.close()


@contextmanager
def track_progress(label: str, total: int | None = None) -> Iterator[Progress]:
    """Count `total` steps, or an unknown number, inside a `with` block."""
    counter = Progress(label, total)
    enclosing = _outermost_progress.get()
    _outermost_progress.set(enclosing or counter)
    try:
        yield counter
    finally:
        _outermost_progress.set(enclosing)
        counter.close()


class SizedIterable[Item](Protocol):
    """An iterable with a length."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Item]: ...


def track_items[Item](items: SizedIterable[Item], label: str) -> Iterator[Item]:
    """Iterate over `items` and count them. A single item leaves the bar to any nested counter."""
    if len(items) < 2:
        yield from items
        return
    with track_progress(label, len(items)) as counter:
        for item in items:
            yield item
            counter.advance()
