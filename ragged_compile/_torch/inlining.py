"""What a plain Python class needs to tell Dynamo, which inlines its methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def mark_fixed(tensor: Tensor) -> Tensor:
    """Have Dynamo treat the sizes as constants, even under ``dynamic=True``."""
    torch._dynamo.mark_static(tensor)
    return tensor


def constant_name(function: Callable[..., Any]) -> str:
    """A torch function's name, which Dynamo cannot read as a constant by itself."""
    return getattr(function, "__name__", "")


constant_name._dynamo_marked_constant = True  # type: ignore[attr-defined]
