"""The backend: what Dynamo calls with each graph."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import ops
from ._digest import source_digest
from ._torch import compiler, retrace
from ._torch.shapes import data_dependent_sizes
from .ops.build import INSTALL_ADVICE
from .options import Options
from .pipeline import rewrite_graph
from .report import GraphReport, record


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

    reports: list[GraphReport] = []

    def rewrite() -> None:
        reports.append(rewrite_graph(module, inputs, options))
        if reports[0].steps and options.codegen == "inductor":
            ops.start_build()

    with data_dependent_sizes(retrace.fake_mode_of(inputs)):
        if options.codegen == "aten":
            rewrite()
            compiled = module.forward
        else:
            key = cache_key(options)
            compiled = compiler.compile_with_inductor(module, inputs, settings, rewrite, key)
        if record.is_wanted():
            # A cache hit skips the passes.
            report = reports[0] if reports else rewrite_graph(module, inputs, options)
            record.publish(report, module, inputs, options)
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
