"""The private parts of ``nn.Module``: its hooks, its children and its compiled call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch import nn
from torch.nn.modules import module as every_module

# A buffer with more elements is taken for a weight, which a forward pass does not change.
LARGEST_STATE = 1 << 16


def is_compiled(module: nn.Module) -> bool:
    wrapped = isinstance(module, torch._dynamo.OptimizedModule)
    return wrapped or module._compiled_call_impl is not None


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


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


class _Proxy:
    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Keeps the proxy's class out of any registry that the module's class has."""

    def __getattr__(self: Any, name: str) -> Any:
        if name in self._modules:
            return self._modules[name]
        return super().__getattr__(name)  # type: ignore[misc]


def _call_forward(proxy: Any, /, *args: Any, **keywords: Any) -> Any:
    return proxy.forward(*args, **keywords)


@functools.lru_cache(maxsize=256)
def _proxy_class(kind: type, bases: tuple[type, ...], direct: bool) -> type:
    # A slot hides the entry of the same name in the instance's dict.
    slots = ("forward", "_modules", "_compiled_call_impl")
    names: dict[str, Any] = {"__module__": kind.__module__, "__class__": property(lambda _: kind)}
    names |= {"__call__": _call_forward} if direct else {}
    return type(kind.__name__, (_Proxy, kind, *bases), {"__slots__": slots, **names})


def proxy_of(module: nn.Module, *bases: type, direct: bool = False) -> Any:
    """A second object with the module's own ``__dict__``, so each sees what is set on the other.

    Only its ``forward``, which starts as the class's, and its table of children are its own.
    """
    kind: Any = type(module)
    proxy: Any = object.__new__(_proxy_class(kind, bases, direct))
    object.__setattr__(proxy, "__dict__", vars(module))
    object.__setattr__(proxy, "_modules", dict(module._modules))
    proxy._compiled_call_impl = None
    proxy.forward = kind.forward.__get__(proxy)
    return proxy
