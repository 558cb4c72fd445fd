"""Private torch API that paged caches and paged generation need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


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
