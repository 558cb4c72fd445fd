"""Registration of ops that stay in Python, and that the compiler does not look into."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ragged_compile.ops.library import LIBRARY


def define_opaque_op(
    name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """Define ``ragged::<name>``, without autograd. All its work is in torch's own kernels."""
    LIBRARY.define(name + signature, tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ragged::{name}", fake, lib=LIBRARY)
