"""Keep Ctrl-C from being lost, or from being taken for the failure of a pass.

On its way out of torch, an interrupt may be turned into another error, or cleared by native code.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_raised: ContextVar[list[BaseException] | None] = ContextVar("interrupts", default=None)
_outer: ContextVar[BaseException | None] = ContextVar("handled", default=None)


def raise_if_interrupted(error: BaseException | None = None) -> None:
    """Raise any interrupt that `watching` has seen, or that lies behind this error."""
    pending: list[Any] = [error, *(_raised.get() or ())]
    seen = set()
    while pending:
        cause = pending.pop()
        if isinstance(cause, KeyboardInterrupt | SystemExit) and not _is_being_handled(cause):
            raise cause from None
        if isinstance(cause, BaseException) and id(cause) not in seen:
            seen.add(id(cause))
            pending += [cause.__cause__, cause.__context__, getattr(cause, "inner_exception", None)]


def _is_being_handled(interrupt: BaseException) -> bool:
    """A program may call a model from its own ``except KeyboardInterrupt``."""
    cause = _outer.get()
    while cause is not None and cause is not interrupt:
        cause = cause.__context__
    return cause is not None


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """The block ends with any interrupt that was raised inside it."""
    handler, raised = signal.getsignal(signal.SIGINT), []

    def note(number: int, frame: Any) -> None:
        try:
            handler(number, frame)  # type: ignore[misc,operator]
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    with contextlib.ExitStack() as stack:
        stack.callback(_raised.reset, _raised.set(raised))
        stack.callback(_outer.reset, _outer.set(sys.exception()))
        if callable(handler) and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, note)
        try:
            yield
        except Exception as error:
            raise_if_interrupted(error)
            raise
        raise_if_interrupted()
