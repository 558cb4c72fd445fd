"""The private parts of ``nn.Module``: its hooks, its children and its compiled call."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch import Tensor, nn
from torch.nn.modules import module as every_module

# A buffer with more elements is taken for a weight, which a forward pass does not change.
LARGEST_STATE = 1 << 16
# The attributes that a call in inference does not read, or reads only to find hooks.
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = every_module._global_forward_hooks, every_module._global_forward_pre_hooks
REPLICATE = "_replicate_for_data_parallel"


def is_compiled(module: nn.Module) -> bool:
    wrapped = isinstance(module, torch._dynamo.OptimizedModule)
    return wrapped or module._compiled_call_impl is not None


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def shallow_copy(module: nn.Module) -> Any:
    """Of the same class and with the same attributes, but with its own table of children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    return twin


def scratch_copy(module: nn.Module) -> Any:
    """For a trial call. It shares the weights, but not what the call sets or appends."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(
        {n: x.copy() if isinstance(x, dict | list) else x for n, x in vars(module).items()}
    )
    for name, child in module._modules.items():
        state["_modules"][name] = None if child is None else scratch_copy(child)
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.numel() <= LARGEST_STATE:
            state["_buffers"][name] = buffer.clone()
    return twin


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that are registered for every module are included."""
    return [
        *every_module._global_forward_pre_hooks.values(),
        *module._forward_pre_hooks.values(),
        *every_module._global_forward_hooks.values(),
        *module._forward_hooks.values(),
    ]


def drop_forward_hooks(copy: nn.Module) -> None:
    """From a shallow copy, and not from its original."""
    vars(copy).update({name: OrderedDict() for name in FORWARD_HOOKS})


def has_hooks(module: nn.Module) -> bool:
    backward = module._backward_hooks or module._backward_pre_hooks
    of_all = every_module._global_backward_hooks or every_module._global_backward_pre_hooks
    return bool(forward_hooks_of(module) or backward or of_all)


def attribute_tables(owner: object) -> list[dict[str, Any]]:
    """The dicts in which an object's own attributes are looked up."""
    if isinstance(owner, type) or not type(owner).__dictoffset__:
        return []
    state = object.__getattribute__(owner, "__dict__")
    inner = ("_parameters", "_buffers", "_modules") if isinstance(owner, nn.Module) else ()
    return [state, *(state[name] for name in inner if name in state)]


def tensor_check(*tensors: Tensor) -> Callable[..., bool]:
    """A native test that tensors have the types, dtypes, devices and layouts that these have."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
