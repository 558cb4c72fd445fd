"""Compile and call a target as the flags ask."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch

from .._torch import compiler, reporting
from ..api import compile_with
from ..report.record import GraphBreak
from ..report.render.text import one_line
from .console import CommandError
from .target import Example, Target, call

DYNAMIC = {"true": True, "false": False, "auto": None}


def compile_target(target: Target, arguments: Namespace) -> Callable[..., Any]:
    options, model = arguments.options, compiler.uncompiled(target.model)
    try:
        compiler.inductor_settings(options.mode, options.inductor)
    except ValueError as error:
        raise CommandError(str(error).partition(", known options")[0]) from None
    fullgraph = arguments.fullgraph or options.padding == "ignore"
    if arguments.dynamic == "auto":
        return torch.compile(
            model, backend="ragged", fullgraph=fullgraph, options=dict(vars(options))
        )
    return compile_with(model, options, fullgraph=fullgraph, dynamic=DYNAMIC[arguments.dynamic])


def call_compiled(compiled: Callable[..., Any], target: Target, example: Example) -> Any:
    try:
        return call(compiled, example)
    except Exception as error:
        failure = error
    # If the model itself is at fault, this raises with its own traceback and none of Dynamo's.
    call(compiler.uncompiled(target.model), example)
    if not isinstance(failure, reporting.Unsupported):
        raise failure
    found = GraphBreak.parse(str(failure), reporting.frames_of(failure), False)
    cause = one_line(found.reason, found)
    raise CommandError(f"--fullgraph and --padding ignore allow no graph break: {cause}")
