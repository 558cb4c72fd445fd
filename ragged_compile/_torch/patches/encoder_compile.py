"""Make sentence-transformers' ``model.compile(backend="ragged")`` do what ``hf.accelerate`` does.

That library's docs lead people to it. It compiles a ``forward`` that returns every token's vector,
so no padding could be skipped. The backend is loaded too late to change ``compile`` itself, so the
method behind ``encode`` and ``predict`` is wrapped, and makes the exchange at its first call.
This is the library's design, and no upstream issue was found.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ragged_compile import _quirks

_MODELS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")


def _options_of(compiled: Callable[..., Any]) -> dict[str, Any] | None:
    """What ``torch.compile`` was given, if that was our backend and sizes may vary."""
    from torch._dynamo.eval_frame import innermost_backend

    is_function = inspect.isfunction(compiled)
    context: Any = is_function and inspect.getclosurevars(compiled).nonlocals.get("self")
    backend: Any = innermost_backend(context.callback) if hasattr(context, "callback") else None
    if getattr(backend, "compiler_name", None) != "ragged" or backend.dynamic is False:
        return None
    given = backend.kwargs
    return {"mode": given.get("mode"), **given.get("options", {}), "fullgraph": context.fullgraph}


def _exchanging(inference: Callable[..., Any]) -> Any:
    @functools.wraps(inference)
    def run(model: Any, *args: Any, **keywords: Any) -> Any:
        compiled = model._compiled_call_impl
        if compiled is None or (options := _options_of(compiled)) is None:
            return inference(model, *args, **keywords)
        model._compiled_call_impl = None
        try:
            pkgutil.resolve_name("ragged_compile.hf:accelerate")(model, **options)
        except Exception:
            model._compiled_call_impl = compiled
            raise
        # A subclass's own method has come here through super(), and must not run twice.
        entry = vars(model).get("_inference") if type(model)._inference is run else None
        return entry(*args, **keywords) if entry else inference(model, *args, **keywords)

    _quirks.idle_wrappers.add(run.__code__)  # type: ignore[attr-defined]
    return run


def exchange_compile(library: ModuleType) -> None:
    for kind in (getattr(library, name, None) for name in _MODELS):
        if kind is not None and "_inference" in vars(kind):
            kind._inference = _exchanging(kind._inference)
