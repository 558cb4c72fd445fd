"""Dynamo's list of a function's graphs: which count towards its limit, and which a call may use."""

from __future__ import annotations

import _thread
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._dynamo.utils import orig_code_map

from .versions import all_graphs, earlier_graphs_now

# The newest graph's guards, with its backend and its code. Dynamo lists a graph only after it has
# let the next thread in.
_newest: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()
# Called for each graph that is found without Dynamo's lookup.
on_hits: list[Callable[[bool], None]] = []


class _Never(GuardManagerWrapper):
    """Dynamo runs only code that it can add to the list. No later call matches this entry."""

    def __init__(self) -> None:
        super().__init__()
        self.global_scope, self.closure_vars = {"G": {}}, {}
        self.root.add_none_match_guard(["the graph was borrowed for one call"], None)


def without_borrowed(entries: Iterable[Any]) -> list[Any]:
    return [entry for entry in entries if not isinstance(entry.guard_manager, _Never)]


def graphs_of(code: CodeType) -> int:
    """Count the live graphs of a function, over all backends."""
    return len(without_borrowed(all_graphs(code)))


def add_check(guards: Any, check: Callable[[dict[str, Any]], bool], reason: str) -> None:
    """``check`` gets the locals of each call that the other guards have passed."""
    guards.root.add_epilogue_lambda_guard(check, [reason], None)


def nested_check(guards: Any) -> Callable[[Any], bool]:
    """These guards, for a check to call. Dynamo has turned ``__torch_function__`` off by then."""
    root, switch = guards.root, torch._C._EnableTorchFunction

    def check(given: Any) -> bool:
        with switch():
            return root.check(given)

    return check


class keeping_interrupts:
    """For a check. Dynamo takes any exception in one for a refusal, and forgets it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *_: object) -> bool:
        if kind is KeyboardInterrupt:
            threading.Timer(0.01, _thread.interrupt_main).start()
        return kind is KeyboardInterrupt


def replace_guards(guards: Any, quicker: Any) -> None:
    """Before Dynamo lists the graph. The old guards still say why a call is refused."""
    guards.check_verbose = guards.root.check_verbose
    guards.root = quicker.root


def is_listed(code: CodeType, guards: Any) -> bool:
    """False after ``torch.compiler.reset``, and once an object that the graph needs has died."""
    return any(entry.guard_manager is guards for entry in all_graphs(code))


def may_run_graphs() -> bool:
    return eval_frame._stance.stance == "default"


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
        maker = weakref.ref(backend)
        _newest[made.guard_manager] = maker, arguments["code"], made.code, made.compile_id


def borrow(arguments: Mapping[str, Any], backend: Any) -> Any:
    """A graph that another thread compiled while this one waited, if any serves the call."""
    numbers = [entry.compile_id for entry in all_graphs(arguments["code"])]
    unlisted = [
        (guards, code)
        for guards, (maker, original, code, number) in list(_newest.items())
        if original is arguments["code"] and maker() == backend and number not in numbers
    ]
    listed = [(entry.guard_manager, entry.code) for entry in _own_entries(arguments, backend)]
    for guards, code in (*unlisted, *listed):
        # After a reset, the newest graph is unlisted again.
        if code is not None and code in orig_code_map and guards.check(arguments["locals"]):
            compile_id = arguments["compile_id"]
            convert_frame.FRAME_COMPILE_COUNTER[compile_id.frame_id] -= 1
            never: Any = _Never()
            return wrap_guarded_code(GuardedCode(code, never, compile_id))
    return None
