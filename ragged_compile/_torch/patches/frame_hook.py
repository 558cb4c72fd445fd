"""Let a backend stand between Dynamo and the tracing of a frame.

A backend is called only once the frame has been traced, which is too late to skip the trace or to
say that it has begun. So ``convert_frame._compile`` is wrapped, for the life of the process. A
frame whose backend has no hook passes straight through. No upstream issue was found.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch._dynamo import convert_frame, eval_frame

from .. import entries
from ..frames import Frame

_stock = convert_frame._compile
_signature = inspect.signature(_stock)


def set_frame_hook(backend: Any, hook: Callable[[Frame], Any]) -> None:
    """``hook`` gets each frame that needs a new graph, and returns what `Frame.trace` would."""
    backend.ragged_frame_hook = hook


def hook_of(backend: Any) -> Callable[[Frame], Any] | None:
    """``torch.compile`` wraps a named backend once more."""
    return getattr(getattr(backend, "compiler_fn", backend), "ragged_frame_hook", None)


@functools.wraps(_stock)
def _compile(*args: Any, **keywords: Any) -> Any:
    arguments: Mapping[str, Any] = _signature.bind(*args, **keywords).arguments
    backend = eval_frame.innermost_backend(arguments["compiler_fn"])
    if (hook := hook_of(backend)) is None:
        return _stock(*args, **keywords)
    if (borrowed := entries.borrow(arguments, backend)) is not None:
        return borrowed
    result = hook(Frame(_stock, entries.counting_own_graphs(arguments, backend)))
    entries.note_newest(arguments, backend, result)
    return result


def wrap_compile() -> None:
    convert_frame._compile = _compile
