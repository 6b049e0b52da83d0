"""Progress bars."""

import io
import sys
from types import SimpleNamespace

import pytest

from rkspaces import _progress
from rkspaces._progress import track_items, track_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def capture_progress_output(monkeypatch, stream, delay=0):
    """Run nested loops with `stream` as the standard error, and return what was written to it."""
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "DELAY", delay)
    assert [j for _ in track_items(range(3), "outer") for j in track_items(range(2), "inner")] == [0, 1] * 3
    return stream.getvalue()


def test_nested_progress_draws_one_bar(monkeypatch):
    output = capture_progress_output(monkeypatch, Terminal())
    assert "outer" in output and "/3" in output and "inner" not in output


def test_progress_writes_nothing_to_pipe(monkeypatch):
    assert not capture_progress_output(monkeypatch, io.StringIO())


def test_progress_writes_nothing_before_delay(monkeypatch):
    assert not capture_progress_output(monkeypatch, Terminal(), delay=600)


def test_progress_writes_nothing_without_tqdm(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert not capture_progress_output(monkeypatch, Terminal())


def test_progress_recovers_after_exception(monkeypatch):
    with pytest.raises(KeyboardInterrupt), track_progress("failed"):
        for _ in track_items(range(3), "inner"):
            raise KeyboardInterrupt
    assert "outer" in capture_progress_output(monkeypatch, Terminal())


def test_progress_writes_nothing_to_stream_without_isatty(monkeypatch):
    buffer = io.StringIO()
    adapter = SimpleNamespace(write=buffer.write, flush=buffer.flush, getvalue=buffer.getvalue)
    assert not capture_progress_output(monkeypatch, adapter)
