"""The private parts of Dynamo that compiling a model's forward, or one of its layers, needs."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.exc import TorchDynamoException
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from .entries import graphs_of
from .settings import CallSettings

# Batch 1 or more, times length 1 or more, times each autograd mode and set of arguments.
MODEL_GRAPHS = 32
# Kinds of layer, times one sequence or more, a mask or none, each dtype and each adapter.
LAYER_GRAPHS = 48

CompileError = TorchDynamoException
TooManyGraphs = torch._dynamo.exc.FailOnRecompileLimitHit
leaves = tree_leaves

_dynamo_config: Any = torch._dynamo.config


def is_being_traced() -> bool:
    """Whether Dynamo, export or TorchScript is recording this call."""
    compiler = torch.compiler
    return compiler.is_dynamo_compiling() or compiler.is_exporting() or torch.jit.is_tracing()


def with_own_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy on a new code object, which is where Dynamo keeps graphs and counts them.

    ``isolate_recompiles`` alone still shares one total between models, the dead ones included.
    """
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def graphs_held(compiled: Callable[..., Any]) -> int:
    """Count the live graphs of a function that `with_own_graphs` made and Dynamo wrapped."""
    return graphs_of(torch._dynamo.eval_frame.innermost_fn(compiled).__code__)


@functools.cache
def _limit_patcher(limit: int) -> Callable[[], Callable[[], None]]:
    return _dynamo_config._make_closure_patcher(recompile_limit=limit)


def call_with_room(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """With a recompile limit that suits a whole model. ``config.patch`` is slow for each call."""
    revert = _limit_patcher(max(MODEL_GRAPHS, _dynamo_config.recompile_limit))()
    try:
        return function(*args, **keywords)
    finally:
        revert()


def compile_for_layers(function: Callable[..., Any], backend: Callable[..., Any]) -> Any:
    """Compile whole and dynamic, apart from other models. Call it inside `tracing_layers`."""
    return torch._dynamo.optimize(backend, nopython=True, dynamic=True)(with_own_graphs(function))


def changes_python_state() -> bool:
    """Whether the function being compiled changes an object that it did not make itself."""
    from torch._dynamo.source import is_from_global_source
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

    effects = InstructionTranslator.current_tx().output.side_effects

    def is_harmless(variable: Any) -> bool:
        if isinstance(variable.mutation_type, (AttributeMutationNew, ValueMutationNew)):
            return True
        # A global that is set and then put back, as by a context manager.
        stored = effects.store_attr_mutations.get(variable)
        if not stored or variable.source is None or not is_from_global_source(variable.source):
            return False
        before = getattr(getattr(variable, "value", None), "__dict__", {})
        return all(
            name in before
            and last.is_python_constant()
            and last.as_python_constant() is before[name]
            for name, last in stored.items()
        )

    return not all(map(is_harmless, effects._get_modified_vars()))


def inputs_taken_from(module: GraphModule, argument: str) -> tuple[int, ...]:
    """The places of the graph's inputs that Dynamo reaches through one argument of the function."""
    from torch._dynamo.source import get_local_source_name

    nodes: list[Any] = module.graph.find_nodes(op="placeholder")
    names = [get_local_source_name(node._dynamo_source) for node in nodes]
    return tuple(place for place, name in enumerate(names) if name == argument)


@contextmanager
def tracing_layers() -> Iterator[None]:
    """Keep a layer's head counts and scales constant, but not its number, which differs.

    A layer that computes with its number under another name gets a graph of its own.
    """
    sources = ",".join(filter(None, (torch.compiler.config.dynamic_sources, r".*\.layer_idx$")))
    with (
        torch.compiler.config.patch(dynamic_sources=sources),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(
            allow_unspec_int_on_nn_module=False, recompile_limit=LAYER_GRAPHS
        ),
        CallSettings(),
    ):
        yield
