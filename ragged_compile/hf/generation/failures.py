"""Remember which kinds of call failed to compile, so that each call does not wait to find out."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from ragged_compile._torch.tracing import CompileError, TooManyGraphs, cause_of

from .checks import Unsupported
from .graphs import MOST_GRAPHS

# After its nth failure in a row, a kind of call is tried again once in BACKOFF ** (n - 1) calls.
BACKOFF = 32


@dataclass
class _Failure:
    reason: str
    times: int
    calls_to_skip: int


class Failures:
    def __init__(self) -> None:
        self._by_kind: dict[Hashable, _Failure] = {}

    def check(self, kind: Hashable) -> None:
        """Refuse a call that is not due for another try."""
        failure = self._by_kind.get(kind)
        if failure is not None and failure.calls_to_skip > 0:
            failure.calls_to_skip -= 1
            raise Unsupported(failure.reason)

    def add(self, kind: Hashable, error: Exception) -> None:
        """Only a failed compile is costly to repeat."""
        if isinstance(error, CompileError):
            earlier = self._by_kind[kind].times if kind in self._by_kind else 0
            self._by_kind[kind] = _Failure(reason_for(error), earlier + 1, BACKOFF**earlier - 1)

    def forget(self, kind: Hashable) -> None:
        self._by_kind.pop(kind, None)


def reason_for(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, TooManyGraphs):
        return f"its layers already have {MOST_GRAPHS} graphs, and this call needs another"
    return f"a layer could not be compiled for this call ({cause_of(error)})"
