"""Results on stdout; progress and errors on stderr."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CHECK_FAILED = 1  # the exit status when there are too many graphs, or outputs differ


class CommandError(Exception):
    """A fault in what the user asked for. It is shown as one line, without a traceback."""


class Console:
    def __init__(self) -> None:
        self.stdout, self.stderr = sys.stdout, sys.stderr

    def result(self, text: str, path: Path | None = None) -> None:
        if path is None:
            encoding = self.stdout.encoding or "utf-8"
            text = text.encode(encoding, "backslashreplace").decode(encoding)
            print(text, file=self.stdout, flush=True)
            return
        try:
            path.write_text(text + "\n", encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror}") from None
        self.note(f"wrote {path}")

    def note(self, text: str) -> None:
        print(text, file=self.stderr, flush=True)

    @contextmanager
    def progress(self, text: str, *, live: bool = True) -> Iterator[None]:
        """Name a slow step. On a terminal the line counts seconds, and is erased afterwards."""
        if not (live and self.stderr.isatty()):
            self.note(f"{text} ...")
            yield
            return
        start, done = time.monotonic(), threading.Event()

        def tick() -> None:
            while True:
                seconds = time.monotonic() - start
                print(f"{text} ... {seconds:.0f} s", end="\r", file=self.stderr, flush=True)
                if done.wait(1):
                    return

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
            print("\x1b[K", end="", file=self.stderr, flush=True)
