"""What runs a rewritten graph: one function for each value of the option ``codegen``."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import ops
from ._digest import source_digest
from ._torch import compiler
from .kernels.build import INSTALL_ADVICE
from .options import Options
from .pipeline import Rewritten

# Runs the passes, and puts their result in Dynamo's module.
Rewrite = Callable[[], Rewritten]


def _with_inductor(
    module: GraphModule, inputs: Sequence[Any], options: Options, rewrite: Rewrite
) -> Callable[..., Any]:
    has_changed = False

    def on_cache_miss() -> None:
        nonlocal has_changed
        if has_changed := bool(rewrite().steps):
            ops.start_build()

    settings = compiler.inductor_settings(options.mode, options.inductor)
    compiled, backward_failure = compiler.compile_with_inductor(
        module, inputs, settings, on_cache_miss, cache_key(options)
    )
    if backward_failure and has_changed:
        raise backward_failure
    return compiled


def _op_by_op(
    module: GraphModule, inputs: Sequence[Any], options: Options, rewrite: Rewrite
) -> Callable[..., Any]:
    rewrite()
    return module.forward


CODEGENS = {"inductor": _with_inductor, "aten": _op_by_op}


def cache_key(options: Options) -> str:
    """Everything of ours that decides a graph. Torch adds its own version and settings."""
    ours = dataclasses.replace(options, inductor={})
    return f"ragged:{source_digest()}:{ours}:{torch.backends.cpu.get_cpu_capability()}"


def usable(options: Options, inputs: Sequence[Any]) -> Options:
    """Inductor needs a C++ compiler for any graph on the CPU."""
    on_cpu = all(given.is_cpu for given in inputs if isinstance(given, torch.Tensor))
    if options.codegen != "inductor" or not on_cpu or compiler.has_cpp_compiler():
        return options
    _warn_of_no_compiler()
    return dataclasses.replace(options, codegen="aten")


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
