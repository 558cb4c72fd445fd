"""Registration of our ops: the public ones, and those that a compiled graph calls.

No op that is defined here drops a derivative. An opaque op that meets a tangent, or a tensor that
needs a gradient, runs its ``differentiable`` form in plain PyTorch, or raises if it has none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from ragged_compile._torch.kernels import (
    BELOW_AUTOGRAD,
    is_plain_cpu_call,
    is_under_func_transform,
    may_have_tangents,
)
from ragged_compile._torch.subclasses import without_base
from ragged_compile.kernels.build import kernels_available

LIBRARY = torch.library.Library("ragged", "FRAGMENT")
# For each public op, the function that writes it in terms of other ops.
EXPANSIONS: dict[Any, Callable[..., Any]] = {}

_is_second_try = ContextVar("is_second_try", default=False)


def define_opaque_op(
    name: str,
    signature: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    differentiable: Callable[..., Any] | None = None,
    any_strides: bool = True,
    tags: Iterable[torch.Tag] = (torch.Tag.cudagraph_unsafe,),
) -> Any:
    """Define and return ``ragged::<name>``, which has no backward and which no compiler enters.

    By default it may read its tensors' contents, so it is kept out of CUDA graphs.
    """
    layout = [torch.Tag.flexible_layout] if any_strides else []
    LIBRARY.define(name + signature, tags=(*layout, *tags, torch.Tag.pt2_compliant_tag))
    op = getattr(torch.ops.ragged, name).default
    run = _returning_no_views(run)

    def guard_derivatives(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        if (torch.is_grad_enabled() or may_have_tangents()) and _needs_derivative(arguments):
            if differentiable is None:
                raise NotImplementedError(
                    f"ragged::{name} has no derivative, but one of its inputs needs a gradient or "
                    "has a tangent. Call it under torch.no_grad(), or detach that input."
                )
            return differentiable(*arguments)
        if is_plain_cpu_call(keys):
            return run(*arguments)  # which spares a second trip through the dispatcher
        return op.redispatch(keys & BELOW_AUTOGRAD, *arguments)

    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, guard_derivatives, "Autograd", with_keyset=True)
    if differentiable is not None:
        LIBRARY.impl(name, differentiable, "FuncTorchBatchedDecomposition")
    torch.library.register_fake(f"ragged::{name}", fake, lib=LIBRARY)
    return op


def _returning_no_views(run: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd forbids editing a view that was made inside a `Function`, even of a temporary."""

    def run_and_detach(*arguments: Any) -> Any:
        results = run(*arguments)
        return (
            tuple(map(without_base, results)) if type(results) is tuple else without_base(results)
        )

    return run_and_detach


def _needs_derivative(arguments: Iterable[Any]) -> bool:
    for given in arguments:
        if isinstance(given, torch.Tensor):
            if given.requires_grad and torch.is_grad_enabled():
                return True
            if may_have_tangents() and unpack_dual(given).tangent is not None:
                return True
        elif isinstance(given, list) and _needs_derivative(given):
            return True
    return False


def define_raw_op(
    name: str,
    signature: str,
    reference: Callable[..., Any],
    fake: Callable[..., Any],
    differentiable: Callable[..., Any],
) -> None:
    """Define an opaque op that has a C++ kernel.

    Loading the kernels registers C++ for the CPU, after which a call runs no Python. The C++ hands
    whatever it does not take, bad input included, to ``ragged::<name>_reference``, so each error
    message is written once.
    """

    run_reference, differentiable = map(_without_autocast, (reference, differentiable))

    def load_and_run(first: Any, *rest: Any) -> Any:
        # The second try comes back here for another layout or a mix of devices, and under a
        # tracer that chose this implementation before the kernels were loaded.
        if _device_of(first) != "cpu" or _is_second_try.get() or not kernels_available():
            return run_reference(first, *rest)
        token = _is_second_try.set(True)
        try:
            return getattr(torch.ops.ragged, name).default(first, *rest)
        finally:
            _is_second_try.reset(token)

    for op_name, run in ((name, load_and_run), (f"{name}_reference", run_reference)):
        define_opaque_op(op_name, signature, run, fake, differentiable=differentiable)


def _device_of(given: torch.Tensor | list[torch.Tensor]) -> str:
    return (given[0] if isinstance(given, list) else given).device.type


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(first: Any, *rest: Any) -> Any:
        with torch.autocast(_device_of(first), enabled=False):
            return function(first, *rest)

    return run


def define_public_op(
    name: str, signature: str, dispatch: Callable[..., Any], *tags: torch.Tag
) -> Any:
    """Define and return ``ragged::<name>``: one node before autograd, and other ops after it."""
    LIBRARY.define(name + signature, tags=(*tags, torch.Tag.pt2_compliant_tag))
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        LIBRARY.impl(name, dispatch, key)
    op = getattr(torch.ops.ragged, name).default
    EXPANSIONS[op] = dispatch
    return op


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    """Whether a public op should go through its `autograd.Function`.

    Those serve plain reverse mode. Anything else goes to the opaque op, as described above.
    """
    return (
        torch.is_grad_enabled()
        and any(tensor is not None and tensor.requires_grad for tensor in tensors)
        and not (may_have_tangents() or is_under_func_transform())
    )
