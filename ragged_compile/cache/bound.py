"""A graph that is tied to the objects of this process, and is found without Dynamo.

Dynamo's guards on a model take most of a millisecond. Once they have passed, a snapshot of all that
they read stands in for them, and only the guards on the call's own inputs still run.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from .._torch import entries, frames
from .._torch.coverage import Coverage
from .._torch.frames import Built, Frame, Scope
from ..kernels.build import ready_core
from .snapshot import Snapshot

# A class that gains one of these acts differently, although no traced code names it.
_PROTOCOL = frozenset(
    f"__{name}__" for name in "bool call contains getattr getattribute getitem iter len".split()
)
_MOST_SNAPSHOTS = 1024
CODE_CHANGED = "a method of a class that the graph was traced from has changed"


class Bound:
    """One graph of a whole function: its guards, and the bytecode that calls its program."""

    def __init__(self, frame: Frame, made: Any) -> None:
        self.notes = frame.notes
        # The thread that made it, until Dynamo has listed it.
        self.maker: int | None = threading.get_ident()
        self.holds: Callable[[dict[str, Any]], bool] = made.guard_manager.root.check
        self.run = FunctionType(made.code, frame.globals)
        self._original, self._guards = frame.code, made.guard_manager

    @property
    def is_live(self) -> bool:
        return self.maker is not None or entries.is_listed(self._original, self._guards)

    @property
    def graph(self) -> Any:
        return frames.graph_of(self.run)

    def with_graph(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """`run`, but calling this with the graph's inputs, and taking its results."""
        code = self.run.__code__
        return FunctionType(code, {**self.run.__globals__, frames.graph_name(code): graph})


class Shelf:
    """The graphs of a function that no other model shares."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.bounds: list[Bound] = []  # the last used first
        # Each `Captured`, with its key, by its name. A pickle of the model carries them.
        self.captured: dict[str, tuple[str, bytes]] = {}

    def examine(self, frame: Frame) -> None:
        """For a subclass, which may add to the notes on a graph that has just been traced."""

    def find(self, given: dict[str, Any]) -> Bound | None:
        for bound in (bounds := self.bounds):
            if bound.holds(given) and bound.is_live and entries.may_run_graphs():
                if bound is not bounds[0]:
                    self.bounds = [bound, *(other for other in self.bounds if other is not bound)]
                for listener in entries.on_hits:
                    listener(True)
                return bound
        return None

    def add(self, frame: Frame, made: Any) -> None:
        self.bounds = [Bound(frame, made), *(bound for bound in self.bounds if bound.is_live)]


def watch(frame: Frame, built: Built, guards: Any) -> None:
    """Make a new graph's guards see patched classes too, and make them quick."""
    scope, snapshot = Scope(frame.locals, frame.globals), Snapshot()
    coverage = Coverage(snapshot, scope.read, frame.globals)
    is_covered = [coverage.covers(guard) for guard in built.guards]
    methods = _Methods(coverage.classes, built.words)
    entries.add_check(guards, methods.are_unchanged, CODE_CHANGED)
    if not built.can_be_rebuilt:
        return
    covered = [guard for guard, is_so in zip(built.guards, is_covered) if is_so]
    others = [guard for guard, is_so in zip(built.guards, is_covered) if not is_so]
    check = _ModelCheck(
        frame.globals, covered, coverage.roots, methods, entries.nested_check(guards)
    )
    check.snapshots[check.key(frame.locals)] = methods.add_to(snapshot), 0
    quick = frame.build_guards(built._replace(guards=others))
    entries.add_check(quick, check, "the model has changed")
    entries.replace_guards(guards, quick)


class _Methods:
    """Those of the guarded classes that the traced code may have called. Dynamo guards few."""

    def __init__(self, classes: Iterable[type], words: frozenset[str]) -> None:
        self._classes, self._names = list(map(weakref.ref, classes)), words | _PROTOCOL
        self._expected, self._snapshot = self._described(), self.add_to(Snapshot())

    def are_unchanged(self, _: object) -> bool:
        if self._snapshot.holds():
            return True
        is_same = self._described() == self._expected
        if is_same and ready_core() is not None:
            self._snapshot = self.add_to(Snapshot())
        return is_same

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        for kind in self._classes:
            snapshot.watch(kind())
        for _, member in self._members():
            if type(member) is FunctionType and member.__code__.co_qualname in self._names:
                snapshot.hold(member)
                snapshot.attribute(member, "__code__")
                snapshot.hold(member.__code__)
        return snapshot.finish()

    def _members(self) -> Iterator[tuple[str, Any]]:
        bases = (base for kind in self._classes for base in getattr(kind(), "__mro__", ()))
        for members in map(vars, dict.fromkeys(bases)):
            for name in sorted(self._names.intersection(members)):
                member = members[name]
                if isinstance(member, staticmethod | classmethod | property):
                    member = member.fget if isinstance(member, property) else member.__func__
                # Dynamo guards any data that it has read.
                yield name, member if callable(member) or hasattr(type(member), "__get__") else None

    def _described(self) -> list[Any]:
        return [
            (name, _weakly(member), member.__code__ if type(member) is FunctionType else None)
            for name, member in self._members()
        ]


def _weakly(value: Any) -> Any:
    with contextlib.suppress(TypeError):
        return weakref.ref(value)
    return value


class _ModelCheck:
    """The verdict of the covered guards, with a snapshot for each set of modules that passed."""

    def __init__(
        self,
        names: dict[str, Any],
        guards: list[Any],
        roots: list[Any],
        methods: _Methods,
        every_guard: Callable[[Any], bool],
    ) -> None:
        self._names, self._guards, self._roots = names, guards, roots
        self._methods, self._every_guard = methods, every_guard
        self._read_roots = Scope({}, names).reader(roots)
        # Each with the number of calls that it has not served, although the guards passed.
        self.snapshots: dict[tuple[int, ...], tuple[Snapshot | None, int]] = {}

    def key(self, given: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(map(id, self._read_roots(given)))

    def __call__(self, given: dict[str, Any]) -> bool:
        with entries.keeping_interrupts():
            key = self.key(given)
            snapshot, misses = self.snapshots.get(key, (None, 0))
            if snapshot is not None and snapshot.holds():
                return True
            if not self._every_guard(given):
                return False
            if ready_core() is not None:
                # A model that changes harmlessly in each call must not be recorded in each.
                snapshot = snapshot if misses & (misses + 1) else self._take(given)
                if len(self.snapshots) >= _MOST_SNAPSHOTS:
                    self.snapshots.clear()
                self.snapshots[key] = snapshot, misses + 1
            return True
        return False

    def _take(self, given: dict[str, Any]) -> Snapshot | None:
        snapshot = Snapshot()
        coverage = Coverage(snapshot, Scope(given, self._names).read, self._names)
        if not all(map(coverage.covers, self._guards)) or set(coverage.roots) - set(self._roots):
            return None
        self._methods.add_to(snapshot)
        # Another thread may have changed the model meanwhile.
        return snapshot if self._every_guard(given) else None
