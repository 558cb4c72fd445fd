"""Dynamo's list of a function's graphs: which count towards its limit, and which a call may use."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.types import GuardedCode, wrap_guarded_code

from .versions import all_graphs, earlier_graphs_now

# The newest graph's guards, with its backend and its code. Dynamo lists a graph only after it has
# let the next thread in.
_newest: weakref.WeakKeyDictionary[Any, tuple[Any, CodeType, Any]] = weakref.WeakKeyDictionary()


class _Never(GuardManagerWrapper):
    """Dynamo runs only code that it can add to the list. No later call matches this entry."""

    def __init__(self) -> None:
        super().__init__()
        self.global_scope, self.closure_vars = {"G": {}}, {}
        self.root.add_none_match_guard(["the graph was borrowed for one call"], None)


def without_borrowed(entries: Iterable[Any]) -> list[Any]:
    return [entry for entry in entries if not isinstance(entry.guard_manager, _Never)]


def graphs_of(code: CodeType) -> int:
    """Count the live graphs of a function that `with_own_graphs` made."""
    return len(without_borrowed(all_graphs(code)))


def _own_entries(arguments: Mapping[str, Any], backend: Any) -> list[Any]:
    entries = without_borrowed(earlier_graphs_now(arguments))
    return [entry for entry in entries if eval_frame.innermost_backend(entry.backend) == backend]


def counting_own_graphs(arguments: Mapping[str, Any], backend: Any) -> Mapping[str, Any]:
    """The arguments of a trace, such that graphs under other options do not use up the limit."""
    own, size = len(_own_entries(arguments, backend)), arguments["cache_size"]
    borrowed = len(listed := earlier_graphs_now(arguments)) - len(without_borrowed(listed))
    counts = {name: max(count - borrowed, 0) for name, count in dataclasses.asdict(size).items()}
    name = "num_cache_entries_with_same_id_matched_objs"
    counts[name] = min(own, counts[name])
    return {**arguments, "cache_size": type(size)(**counts)}


def note_newest(arguments: Mapping[str, Any], backend: Any, result: Any) -> None:
    _newest.clear()
    if (made := result.guarded_code) is not None:
        _newest[made.guard_manager] = weakref.ref(backend), arguments["code"], made.code


def borrow(arguments: Mapping[str, Any], backend: Any) -> Any:
    """A graph that another thread compiled while this one waited, if any serves the call."""
    unlisted = [
        (guards, code)
        for guards, (maker, original, code) in list(_newest.items())
        if original is arguments["code"] and maker() == backend and guards.cache_entry is None
    ]
    listed = [(entry.guard_manager, entry.code) for entry in _own_entries(arguments, backend)]
    for guards, code in (*unlisted, *listed):
        if code is not None and guards.check(arguments["locals"]):
            compile_id = arguments["compile_id"]
            convert_frame.FRAME_COMPILE_COUNTER[compile_id.frame_id] -= 1
            never: Any = _Never()
            return wrap_guarded_code(GuardedCode(code, never, compile_id))
    return None
