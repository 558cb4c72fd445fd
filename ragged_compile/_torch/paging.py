"""Private torch API that paged caches and paged generation need."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])

# Kinds of layer, times one sequence or more, a mask or none, each dtype and each autograd mode.
LAYER_GRAPHS = 48


def mark_growing(tensor: Tensor) -> Tensor:
    """Have Dynamo treat every size as dynamic from the first trace. No guard reads this mark."""
    tensor._dynamo_propagated_dynamic_indices = set(range(tensor.dim()))  # type: ignore[attr-defined]
    return tensor


def mark_fixed(tensor: Tensor, first_dim: int = 0) -> Tensor:
    """Have Dynamo treat the sizes from ``first_dim`` on as constants, even under ``dynamic=True``."""
    torch._dynamo.mark_static(tensor, list(range(first_dim, tensor.dim())))
    return tensor


def never_traced(function: Function) -> Function:
    """``torch.compiler.disable``, without importing Dynamo before the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module that shares everything but its list of children, and is not compiled."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    return copy


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def compile_for_layers(function: Function, backend: Callable[..., Any]) -> Function:
    """Compile whole and dynamic, apart from other models. Call it inside `tracing_layers`."""
    return torch._dynamo.optimize(
        backend, nopython=True, dynamic=True, isolate_recompiles=True, recompile_limit=LAYER_GRAPHS
    )(function)


@contextmanager
def tracing_layers() -> Iterator[None]:
    """Keep a layer's head counts and scales constant, but not its number, which differs."""
    import torch.fx.experimental._config as shape_config

    sources = ",".join(filter(None, (torch.compiler.config.dynamic_sources, r".*\.layer_idx$")))
    with (
        torch.compiler.config.patch(dynamic_sources=sources),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(allow_unspec_int_on_nn_module=False, specialize_float=True),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield
