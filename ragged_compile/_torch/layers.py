"""Private torch API that paged generation needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from .settings import CallSettings

# Kinds of layer, times one sequence or more, a mask or none, each dtype and each autograd mode.
LAYER_GRAPHS = 48


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module that shares everything but its list of children, and is not compiled."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    return copy


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def compile_for_layers(function: Callable[..., Any], backend: Callable[..., Any]) -> Any:
    """Compile whole and dynamic, apart from other models. Call it inside `tracing_layers`."""
    return torch._dynamo.optimize(
        backend, nopython=True, dynamic=True, isolate_recompiles=True, recompile_limit=LAYER_GRAPHS
    )(function)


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
    """Keep a layer's head counts and scales constant, but not its number, which differs."""
    sources = ",".join(filter(None, (torch.compiler.config.dynamic_sources, r".*\.layer_idx$")))
    with (
        torch.compiler.config.patch(dynamic_sources=sources),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(allow_unspec_int_on_nn_module=False),
        CallSettings(),
    ):
        yield
