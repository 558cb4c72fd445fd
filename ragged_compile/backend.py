"""The backend: what Dynamo calls with each graph."""

from __future__ import annotations

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import ops
from ._digest import source_digest
from ._torch import compiler, retrace
from ._torch.shapes import data_dependent_sizes
from .kernels.build import INSTALL_ADVICE
from .options import Options, is_strict
from .pipeline import leave_out, rewrite_graph, summarize
from .report import GraphReport, is_wanted, publish

# For each frame that is being compiled, the passes whose result Inductor could not compile.
_failed_passes: MutableMapping[object, dict[str, str]] = weakref.WeakKeyDictionary()


def ragged(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The entry point behind ``torch.compile(model, backend="ragged")``."""
    return compile_graph(module, inputs, Options.parse({"mode": mode, **(options or {})}))


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    settings = compiler.inductor_settings(options.mode, options.inductor)
    if options.padding == "ignore" and not compiler.is_whole_program():
        warnings.warn(
            'ragged_compile: padding="ignore" needs fullgraph=True and a graph that is not split, '
            "since a graph's outputs may otherwise feed the next graph. Outputs stay exact.",
            stacklevel=2,
        )
        options = dataclasses.replace(options, padding="exact")

    on_cpu = all(given.is_cpu for given in inputs if isinstance(given, torch.Tensor))
    if options.codegen == "inductor" and on_cpu and not compiler.has_cpp_compiler():
        _warn_of_no_compiler()
        options = dataclasses.replace(options, codegen="aten")

    failed = _failed_passes.setdefault(compiler.current_compile(), {})
    usable = dataclasses.replace(options, skip_passes=(*options.skip_passes, *failed))
    reports: list[GraphReport] = []

    def rewrite() -> bool:
        reports.append(rewrite_graph(module, inputs, usable))
        if reports[0].steps and options.codegen == "inductor":
            ops.start_build()
        return bool(reports[0].steps)

    with data_dependent_sizes(retrace.fake_mode_of(inputs)):
        if options.codegen == "aten":
            rewrite()
            compiled = module.forward
        else:
            try:
                key = cache_key(usable)
                compiled = compiler.compile_with_inductor(module, inputs, settings, rewrite, key)
            except Exception as error:
                fired = list(reports[0].steps) if reports else []
                if not fired or is_strict() or isinstance(error, compiler.AnyRestart):
                    raise
                # Most of what Inductor cannot do, it cannot do with a data-dependent size.
                for name in ["padding"] if "padding" in fired else fired:
                    failed[name] = f"Inductor could not compile its result: {summarize(error)}"
                raise compiler.Retrace from None
        remarks = [leave_out(name, why) for name, why in failed.items()]
        if is_wanted():
            # A cache hit skips the passes.
            report = reports[0] if reports else rewrite_graph(module, inputs, usable)
            report.remarks += remarks
            publish(report, module, inputs, options)
    return compiled


@functools.cache
def _warn_of_no_compiler() -> None:
    # Unless they were built earlier, the kernels give the same advice themselves.
    if ops.kernels_available():
        warnings.warn(
            "ragged_compile runs its graphs without Inductor, which is right but slower, because "
            f"no C++ compiler was found. {INSTALL_ADVICE}",
            RuntimeWarning,
            stacklevel=2,
        )


def cache_key(options: Options) -> str:
    """Everything of ours that decides a graph. Torch adds its own version and settings."""
    ours = dataclasses.replace(options, inductor={})
    return f"ragged:{source_digest()}:{ours}:{torch.backends.cpu.get_cpu_capability()}"
