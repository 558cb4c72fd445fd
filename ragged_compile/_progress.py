"""Say on stderr that a compile is under way, once it has taken long enough to be noticed."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

VARIABLE = "RAGGED_COMPILE_QUIET"
PATIENCE_SECONDS = 2.0
REDRAW_SECONDS = 0.5

_CLEAR_LINE = "\r\x1b[K"


class _Notice:
    """A terminal gets one line that is redrawn, and a log a line at the start and at the end."""

    def __init__(self, task: str, step: str) -> None:
        self.task, self.step, self.count = task, step, ""
        self.start, self.is_over = time.monotonic(), threading.Event()
        self.is_shown = False
        self.is_terminal = False
        with contextlib.suppress(AttributeError, ValueError):
            self.is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    @property
    def elapsed(self) -> str:
        return f"{time.monotonic() - self.start:.0f} s"

    def show_until_over(self) -> None:
        if self.is_over.wait(PATIENCE_SECONDS):
            return
        self.is_shown = True
        self.write(f"{self.task}, which takes a while. {VARIABLE}=1 hides this.", "\n")
        while self.is_terminal and not self.is_over.is_set():
            self.write(f"{self.count}{self.step}, {self.elapsed} so far", "")
            self.is_over.wait(REDRAW_SECONDS)

    def write(self, text: str, end: str) -> None:
        line = f"ragged_compile: {text}"
        if self.is_terminal:
            # A line that wraps cannot be redrawn.
            line = _CLEAR_LINE + (line if end else line[: shutil.get_terminal_size().columns - 1])
        # A daemon may have no stderr.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(line + end)
            sys.stderr.flush()


_current: ContextVar[_Notice | None] = ContextVar("notice", default=None)


@contextlib.contextmanager
def announcing(task: str, first_step: str) -> Iterator[None]:
    """Inside another task, this is one of its steps."""
    is_quiet = os.environ.get(VARIABLE, "").lower() not in ("", "0", "false", "no", "off")
    if is_quiet or _current.get() is not None:
        step(first_step)
        yield
        return
    notice = _Notice(task, first_step)
    thread = threading.Thread(target=notice.show_until_over, daemon=True)
    thread.start()
    token, verdict = _current.set(notice), "stopped"
    try:
        yield
        verdict = "finished"
    finally:
        _current.reset(token)
        notice.is_over.set()
        thread.join()
        if notice.is_shown:
            notice.write(f"{verdict} {task} after {notice.elapsed}.", "\n")


def step(name: str) -> None:
    if (notice := _current.get()) is not None:
        notice.step = name


def count(text: str) -> None:
    """How far a task of several compiles has come."""
    if (notice := _current.get()) is not None:
        notice.count = f"{text}: "
