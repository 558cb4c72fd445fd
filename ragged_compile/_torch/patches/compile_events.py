"""Watch Dynamo decide, for each call, between a cached graph and a new one.

Its own callbacks see neither the frame nor a call that finds its graph, and ``reset`` clears them.
So ``convert_frame._compile`` is wrapped, and the one guard hook is borrowed, for as long as a block
lasts. Both are process-wide. No upstream issue was found.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch._C._dynamo.eval_frame import set_guard_complete_hook
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.cache_size import exceeds_recompile_limit
from torch._dynamo.guards import get_guard_fail_reason

from ..entries import counting_own_graphs, on_hits, without_borrowed
from ..versions import graphs_tried
from . import frame_hook, install


@dataclass(frozen=True)
class Attempt:
    """Dynamo is about to trace one Python frame."""

    code: CodeType
    variables: Mapping[str, Any]
    global_variables: Mapping[str, Any]
    compile_id: str
    failed_guards: Mapping[str, str]  # by the compile id of each cached graph, newest first
    over_limit: bool


def _failed_guards(arguments: Mapping[str, Any]) -> dict[str, str]:
    backend = eval_frame.innermost_backend(arguments["compiler_fn"])
    entries = without_borrowed(graphs_tried(arguments))
    failed = {}
    for entry in sorted(entries, key=lambda entry: -entry.compile_id.frame_compile_id):
        reason = get_guard_fail_reason(
            entry.guard_manager,
            entry.code,
            arguments["locals"],
            entry.compile_id,
            backend,
            skip_logging=True,
        )
        failed[str(entry.compile_id)] = reason.removeprefix(f"{entry.compile_id}: ")
    return failed


@contextlib.contextmanager
def watch(
    on_lookup: Callable[[bool], None],
    around_attempt: Callable[[Attempt], contextlib.AbstractContextManager[None]],
) -> Iterator[None]:
    """Report whether each cache lookup hit, and enter a context around each trace."""
    # That wrapper must lie under ours, which then sees a stored graph too, and can be taken off.
    install("backend")
    trace = convert_frame._compile
    signature = inspect.signature(trace)

    def watched_trace(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        backend = eval_frame.innermost_backend(arguments["compiler_fn"])
        is_ours = frame_hook.hook_of(backend) is not None
        size = (counting_own_graphs(arguments, backend) if is_ours else arguments)["cache_size"]
        attempt = Attempt(
            code=arguments["code"],
            variables=arguments["locals"],
            global_variables=arguments["globals"],
            compile_id=str(arguments["compile_id"]),
            failed_guards=_failed_guards(arguments),
            over_limit=exceeds_recompile_limit(size, arguments["compile_id"])[0],
        )
        with around_attempt(attempt):
            return trace(*args, **kwargs)

    def watched_lookup(hit: bool) -> bool:
        on_lookup(hit)
        return hit if outer_hook is None else outer_hook(hit)

    watched_trace.__signature__ = signature  # type: ignore[attr-defined]
    outer_hook = set_guard_complete_hook(watched_lookup)  # type: ignore[arg-type]
    convert_frame._compile = watched_trace
    on_hits.append(on_lookup)
    try:
        yield
    finally:
        on_hits.remove(on_lookup)
        convert_frame._compile = trace
        set_guard_complete_hook(outer_hook)
