"""Count the graphs that a block of code compiles, and say why each was needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Literal

from ragged_compile._torch import recompiles
from ragged_compile._torch.patches.compile_events import Attempt, watch
from ragged_compile.testing import causes

Kind = Literal["first", "graph break", "recompile", "fallback"]

HEADLINES: dict[Kind, str] = {
    "first": "compiled",
    "graph break": "compiled another part,",
    "recompile": "recompiled",
    "fallback": "hit the recompile limit and fell back to eager in",
}


@dataclass(frozen=True)
class Compilation:
    """One new graph, or one fall back to eager at the recompile limit."""

    kind: Kind
    call: int  # counts the calls to compiled functions inside the block, from 1
    function: str
    location: str  # "file:line" of the function
    change: str = ""  # such as "x: size of dimension 0 went from 8 to 1"
    advice: str = ""
    guard: str = ""  # torch's own words

    def __str__(self) -> str:
        lines = [f"call {self.call} {HEADLINES[self.kind]} {self.function} ({self.location})"]
        if self.change:
            lines += [f"  {self.change}", f"  what to do: {self.advice}"]
        return "\n".join(lines)


@dataclass
class GraphLog:
    """What was compiled so far, in order."""

    compilations: list[Compilation] = field(default_factory=list)
    calls: int = 0
    cache_hits: int = 0

    @property
    def graphs(self) -> int:
        return sum(entry.kind != "fallback" for entry in self.compilations)

    @property
    def fell_back(self) -> bool:
        return any(entry.kind == "fallback" for entry in self.compilations)

    def __str__(self) -> str:
        return "\n".join(map(str, self.compilations))


class _Recorder:
    def __init__(self) -> None:
        self.log = GraphLog()
        self.snapshots: dict[tuple[CodeType, str], causes.Snapshot] = {}
        # Held rather than its id, which the next call's frame could reuse.
        self.current_call: FrameType | None = None

    def notice_call(self) -> None:
        call = recompiles.outermost_compiled_call()
        if call is None or call is not self.current_call:
            self.current_call = call
            self.log.calls += 1

    def on_lookup(self, hit: bool) -> None:
        self.notice_call()
        self.log.cache_hits += hit

    @contextlib.contextmanager
    def around_attempt(self, attempt: Attempt) -> Iterator[None]:
        self.notice_call()
        snapshot = causes.take_snapshot(attempt.variables)
        entry = self.describe(attempt, snapshot)
        self.snapshots[attempt.code, attempt.compile_id] = snapshot
        before = recompiles.graphs_compiled()
        try:
            yield
        finally:
            # A frame without tensor work is traced but yields no graph.
            if attempt.over_limit or recompiles.graphs_compiled() > before:
                self.log.compilations.append(entry)

    def describe(self, attempt: Attempt, snapshot: causes.Snapshot) -> Compilation:
        code, log = attempt.code, self.log
        function, file, line = recompiles.origin_of(code)
        where = (log.calls, function, f"{file}:{line}")

        if attempt.failed_guards:
            compile_id, guard = next(iter(attempt.failed_guards.items()))
            traced = self.snapshots.get((code, compile_id), {})
            scope = {**attempt.variables, "G": attempt.global_variables}
            cause = causes.explain(guard, traced, snapshot, scope)
            return Compilation(
                "fallback" if attempt.over_limit else "recompile", *where, *cause, guard
            )
        if attempt.over_limit:
            return Compilation("fallback", *where)
        is_resumed = function != code.co_name
        if is_resumed or any(entry.call == log.calls for entry in log.compilations):
            advice = "compile with fullgraph=True to see what breaks the graph, and remove it"
            return Compilation("graph break", *where, "a graph break split the call", advice)
        return Compilation("first", *where)


@contextlib.contextmanager
def record_graphs() -> Iterator[GraphLog]:
    """Log every graph that any backend compiles inside the block."""
    recorder = _Recorder()
    with watch(recorder.on_lookup, recorder.around_attempt):
        yield recorder.log


def _complaint(log: GraphLog, n: int) -> str | None:
    if log.fell_back:
        return f"a function fell back to eager at the recompile limit:\n{log}"
    if log.graphs > n:
        expected = f"{n} graph{'' if n == 1 else 's'}"
        return f"expected at most {expected}, but compiled {log.graphs}:\n{log}"
    if log.graphs == 0 and log.cache_hits == 0:
        return (
            "nothing was compiled: no graph was built or run inside the block. Call the function "
            "that torch.compile returned, and check that compilation is not disabled."
        )
    if log.graphs == 0 and n > 0:
        return (
            "nothing was compiled: every call reused a graph from before the block. Call "
            "torch.compiler.reset() first, or use assert_max_graphs(0) after a warm-up."
        )
    return None


@contextlib.contextmanager
def assert_max_graphs(n: int) -> Iterator[GraphLog]:
    """Fail unless the block compiles between 1 and ``n`` graphs and never falls back to eager.

    With ``n=0``, the block must run graphs that were compiled before it, and add none.
    """
    __tracebackhide__ = True
    if not isinstance(n, int) or isinstance(n, bool):
        raise TypeError(f"n must be an int, but got {n!r}")
    if n < 0:
        raise ValueError(f"n must be 0 or more, but got {n}")
    with record_graphs() as log:
        try:
            yield log
        except recompiles.FailOnRecompileLimitHit as error:
            raise AssertionError(_complaint(log, n)) from error
    if complaint := _complaint(log, n):
        raise AssertionError(complaint)
