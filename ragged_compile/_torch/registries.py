"""Keep a stored trace from depending on the entries of a registry that it never read.

For a subclass of dict, Dynamo guards the length and every key, and reaches a value by its place.
transformers has such a table with an entry for each class of model that the process has built.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.source import ConstDictKeySource, TypeSource
from torch._guards import ChainedSource, Source

from .. import _quirks
from .frames import Guard, Trace, with_parts

_OF_EVERY_KEY = ("SEQUENCE_LENGTH", "TYPE_MATCH")
_OF_ONE_KEY = ("DICT_CONTAINS", "DICT_NOT_CONTAINS", "NOT_PRESENT_IN_GENERIC_DICT")


def guarded_by_key(trace: Trace, read: Callable[[Source], Any]) -> Trace:
    """``read`` gives the value of a source. A trace that uses a registry as a whole is kept."""
    tables = {
        guard.source
        for guard in trace.guards
        if guard.kind == "TYPE_MATCH"
        and (name := getattr(guard.source, "member", None)) in _quirks.registries
        and name.encode() not in trace.bytecode
    }
    tables -= {g.source for g in trace.guards if g.kind not in (*_OF_EVERY_KEY, *_OF_ONE_KEY)}

    def is_place(source: Any) -> bool:
        return isinstance(source, ConstDictKeySource) and source.base in tables

    def by_key(source: Any) -> Any:
        if is_place(source):
            return read(source)
        if not isinstance(source, ChainedSource) or tables.isdisjoint(_bases(source)):
            return source
        return with_parts(source, by_key)

    guards: list[Guard] = []
    for guard in trace.guards:
        if guard.source in tables and guard.kind in _OF_EVERY_KEY:
            guards.append(guard._replace(kind="ID_MATCH", source=TypeSource(guard.source)))
        elif not is_place(guard.source):
            keywords = tuple((name, by_key(given)) for name, given in guard.keywords)
            guards.append(guard._replace(source=by_key(guard.source), keywords=keywords))
    ordered = [by_key(source) for source in trace.ordered if source not in tables]
    return trace._replace(guards=guards, ordered=ordered)


def _bases(source: Source) -> Iterator[Source]:
    while isinstance(source, ChainedSource):
        yield (source := source.base)
