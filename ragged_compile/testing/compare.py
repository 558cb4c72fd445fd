"""Whether two runs gave the same values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.trees import named_leaves

# Relative and absolute; wide enough for sums taken in another order. Other dtypes are exact.
TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}


class Tolerance(NamedTuple):
    rtol: float
    atol: float


def values_in(tree: Any, path: str, object_depth: int = 0) -> dict[str, Any]:
    """Each tensor, number and string by its path. A ragged tensor gives its sequences."""
    found: dict[str, Any] = {}
    for name, leaf in named_leaves(tree, path, object_depth):
        if is_ragged(leaf):
            found |= values_in(leaf.unbind(getattr(leaf, "batch_dim", 0)), name)
        elif isinstance(leaf, Tensor) and hasattr(leaf, "to_strings"):
            found[name] = leaf.tolist(), tuple(leaf.shape)
        elif leaf is None or isinstance(leaf, Tensor | int | float | complex | str):
            found[name] = leaf
        elif getattr(getattr(leaf, "dtype", None), "kind", None) in tuple("biufc"):
            found[name] = torch.from_numpy(leaf.__array__().copy())
    return found


def is_ragged(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_nested or hasattr(value, "to_padded"))


def first_difference(
    actual: dict[str, Any], expected: dict[str, Any], tolerance: Callable[[torch.dtype], Tolerance]
) -> str | None:
    """Compare two results of `values_in`, of which ``expected`` is eager's."""
    for path in expected | actual:
        if path not in actual or path not in expected:
            return f"{path} {'is missing' if path in expected else 'is absent in eager'}"
        if difference := _difference(actual[path], expected[path], tolerance):
            return f"{path} differs from eager: {difference}"
    return None


def _difference(
    actual: Any, expected: Any, tolerance: Callable[[torch.dtype], Tolerance]
) -> str | None:
    if isinstance(actual, Tensor) != isinstance(expected, Tensor):
        return f"got {type(actual).__name__}, but eager gives {type(expected).__name__}"
    if not isinstance(expected, Tensor | float | complex):
        return None if actual == expected else f"got {actual!r}, but eager gives {expected!r}"
    rtol, atol = tolerance(expected.dtype if isinstance(expected, Tensor) else torch.float32)
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return str(error)
    return None
