"""Private torch API that compiling a module in place needs."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import nn

# Batch 1 or more, times length 1 or more, times each autograd mode and set of arguments.
MODEL_GRAPHS = 32

_dynamo_config: Any = torch._dynamo.config


def is_compiled(module: nn.Module) -> bool:
    wrapped = isinstance(module, torch._dynamo.OptimizedModule)
    return wrapped or module._compiled_call_impl is not None


def is_being_traced() -> bool:
    """Whether Dynamo, export or TorchScript is recording this call."""
    compiler = torch.compiler
    return compiler.is_dynamo_compiling() or compiler.is_exporting() or torch.jit.is_tracing()


def with_own_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy on a new code object, which is where Dynamo keeps graphs and counts them.

    ``isolate_recompiles`` alone still shares one total between models, the dead ones included.
    """
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def room_for_graphs() -> Any:
    limit = max(MODEL_GRAPHS, _dynamo_config.recompile_limit)
    return _dynamo_config.patch(recompile_limit=limit)
