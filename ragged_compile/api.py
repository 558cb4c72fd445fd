"""``compile``, ``explain`` and ``refresh``."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import ops
from ._torch import compiler
from ._torch.patches import install
from ._torch.patches.captured_sizes import refuse_doubtful_sizes
from ._torch.settings import CallSettings
from .cache import Shelf
from .compiling import attend_frames, compile_graph
from .frontend.dynamic_scalars import ScalarTracker
from .ops.originals import move_to_file
from .options import OPTION_NAMES, Options
from .report import Report, recording
from .report.varying import for_varying_sizes


class _Backend:
    def __init__(
        self, options: Options, *, isolated: bool, adaptive: bool, generate: Any = None
    ) -> None:
        self.options, self.isolated, self.generate = options, isolated, generate
        self.scalars = ScalarTracker() if adaptive else None
        # Dynamo wraps the backend, and copies only what is in the instance's own dict.
        self.__name__ = "ragged"
        self.backend_ctx_ctor = CallSettings
        self.avoids_breaks = True
        install("compile")

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        refuse_doubtful_sizes(module)
        if self.scalars is not None:
            self.scalars.restart_if_varying()
        return compile_graph(module, inputs, self.options, self.generate)

    def __eq__(self, other: object) -> bool:
        """Dynamo reuses a graph only for an equal backend."""
        if not isinstance(other, _Backend) or self.isolated or other.isolated:
            return self is other
        return self.options == other.options

    def __hash__(self) -> int:
        return hash(self.options.padding)


class _Traced(Exception):
    pass


class _DryRun(_Backend):
    """Ends the call when its first graph is about to run."""

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        super().__call__(module, inputs)

        def stop(*_: Any) -> None:
            raise _Traced

        return stop


class _Unstated(int):
    """False, from a caller who did not say."""

    def __repr__(self) -> str:
        return "False"


_UNSTATED: Any = _Unstated()


def compile_with(
    model: Any,
    options: Options,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = True,
    isolated: bool = False,
    shelf: Shelf | None = None,
    generate: Any = None,
) -> Any:
    """An isolated model has a recompile limit of its own, and shares no graph with another."""
    if not callable(model):
        raise TypeError(f"Expected a module or a function, but got {type(model).__name__}.")
    compiler.inductor_settings(options.mode, options.inductor)
    if options.precision != "full" and isinstance(model, torch.nn.Module):
        move_to_file(model.parameters())
    fullgraph = fullgraph or options.padding == "ignore"
    backend = _Backend(options, isolated=isolated, adaptive=dynamic is not False, generate=generate)
    # With dynamic=None, Dynamo learns which sizes vary from the graphs that it traces.
    attend_frames(backend, None if dynamic is None else options, backend.scalars, shelf)
    return compiler.optimize(
        model, backend, fullgraph=fullgraph, dynamic=dynamic, isolated=isolated
    )


def compile(
    model: Any = None, *, fullgraph: bool = False, dynamic: bool | None = True, **options: Any
) -> Any:
    """Like ``torch.compile(model, backend="ragged")``, but dynamic from the first call.

    The keyword arguments are the backend's options. Without a model, returns a decorator.
    """
    parsed = _parse(options)
    wrap = functools.partial(compile_with, options=parsed, fullgraph=fullgraph, dynamic=dynamic)
    return wrap if model is None else wrap(model)


def explain(
    model: Any, /, *inputs: Any, fullgraph: bool = False, dynamic: bool = _UNSTATED, **keywords: Any
) -> Report:
    """Run the model once, and report what was rewritten, what was not, and why.

    A keyword argument is an option of the backend or else an input of the model. Unless
    ``dynamic`` is given, sizes are fixed only if `compile`, whose sizes vary, would save the same.
    """
    if not callable(model):
        raise TypeError(f"Expected a module or a function, but got {type(model).__name__}.")
    model = compiler.uncompiled(model)
    named_inputs = {name: keywords.pop(name) for name in _input_names(model, keywords)}
    options = dataclasses.replace(_parse(keywords), codegen="aten")
    fullgraph = fullgraph or options.padding == "ignore"

    def record(compiled: Any) -> Report:
        with recording() as report, compiler.without_total_limit(), contextlib.suppress(_Traced):
            compiled(*inputs, **named_inputs)
        return report

    def trace_again() -> Report:
        backend = _DryRun(options, isolated=True, adaptive=True)
        settings = {"fullgraph": fullgraph, "dynamic": True, "isolated": True}
        return record(compiler.optimize(model, backend, **settings))

    stated = False if dynamic is _UNSTATED else dynamic
    found = record(compile_with(model, options, fullgraph=fullgraph, dynamic=stated, isolated=True))
    return for_varying_sizes(found, trace_again) if dynamic is _UNSTATED else found


def refresh(model: Any = None) -> None:
    """Make models compiled with ``freeze=True`` see their current weights.

    Every model's prepacked weights are dropped, and are made again at its next call.
    """
    ops.forget_prepacked_weights()


def _parse(keywords: dict[str, Any]) -> Options:
    """The options may also come as ``options={...}``, the way ``torch.compile`` takes them."""
    rest = {name: given for name, given in keywords.items() if name != "options"}
    return Options.parse({**(keywords.get("options") or {}), **rest})


def _input_names(model: Any, keywords: dict[str, Any]) -> list[str]:
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters
    except ValueError:
        parameters = inspect.Signature().parameters
    return [
        name
        for name, given in keywords.items()
        if isinstance(given, torch.Tensor) or (name in parameters and name not in OPTION_NAMES)
    ]
