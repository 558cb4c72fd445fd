"""Registration of our ops: the public ones, and those that a compiled graph calls."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from ragged_compile.kernels.build import kernels_available

LIBRARY = torch.library.Library("ragged", "FRAGMENT")

_is_second_try = ContextVar("is_second_try", default=False)


def define_opaque_op(
    name: str,
    signature: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    any_strides: bool = True,
) -> Any:
    """Define and return ``ragged::<name>``, which has no autograd and which no compiler enters."""
    layout = [torch.Tag.flexible_layout] if any_strides else []
    LIBRARY.define(name + signature, tags=(*layout, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ragged::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.ragged, name).default


def define_raw_op(
    name: str, signature: str, reference: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """Define an opaque op that has a C++ kernel.

    Loading the kernels registers C++ for the CPU, after which a call runs no Python. The C++ hands
    whatever it does not take, bad input included, to ``ragged::<name>_reference``, so each error
    message is written once.
    """

    def run_reference(first: torch.Tensor, *rest: Any) -> Any:
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
            return reference(first, *rest)

    def load_and_run(first: torch.Tensor, *rest: Any) -> Any:
        # The second try comes back here for another layout or a mix of devices, and under a
        # tracer that chose this implementation before the kernels were loaded.
        if not first.is_cpu or _is_second_try.get() or not kernels_available():
            return run_reference(first, *rest)
        token = _is_second_try.set(True)
        try:
            return getattr(torch.ops.ragged, name).default(first, *rest)
        finally:
            _is_second_try.reset(token)

    define_opaque_op(name, signature, load_and_run, fake)
    define_opaque_op(f"{name}_reference", signature, run_reference, fake)


def define_public_op(name: str, signature: str, choose: Callable[..., Any]) -> None:
    """Define ``ragged::<name>``: one node before autograd, and raw ops after it."""
    LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, choose, "CompositeImplicitAutograd")


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
