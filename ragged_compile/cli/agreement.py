"""Whether two runs of a model gave the same outputs."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from .._torch.reporting import named_leaves
from ..testing.eager import TOLERANCES

DEFAULT_TOLERANCE = TOLERANCES[torch.float32]
# Enough for the tensors of a key-value cache, and little enough to end on a cycle.
MAX_DEPTH = 4


def values_in(output: Any, path: str = "output", depth: int = MAX_DEPTH) -> dict[str, Any]:
    """A copy of each tensor, number and string in an output, by its path."""
    found: dict[str, Any] = {}
    for key, leaf in named_leaves(output).items():
        if isinstance(leaf, torch.Tensor) and hasattr(leaf, "__tensor_flatten__"):
            inner = {name: getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]}
            found |= values_in(inner, path + key, depth)
        elif isinstance(leaf, torch.Tensor):
            found[path + key] = leaf.detach().clone()
        elif leaf is None or isinstance(leaf, int | float | complex | str):
            found[path + key] = leaf
        elif hasattr(leaf, "__array__"):
            found[path + key] = torch.tensor(leaf)
        elif depth and not callable(leaf):
            slots = dataclasses.fields(leaf) if dataclasses.is_dataclass(leaf) else ()
            inner = getattr(leaf, "__dict__", {f.name: getattr(leaf, f.name) for f in slots})
            found |= values_in(dict(inner), path + key, depth - 1)
    return found


def difference(
    found: dict[str, Any],
    expected: dict[str, Any],
    tolerance: float | None,
    *,
    zeros_are_padding: bool = False,
) -> str | None:
    """The first difference in words, or None."""
    if found.keys() != expected.keys():
        return f"{min(found.keys() ^ expected.keys())} is in only one of them"
    for path, wanted in expected.items():
        got = found[path]
        if not isinstance(wanted, torch.Tensor | float | complex):
            if isinstance(got, torch.Tensor) or got != wanted:
                return f"{path} is {got!r}, not {wanted!r}"
            continue
        limit = tolerance
        if isinstance(wanted, torch.Tensor) and isinstance(got, torch.Tensor):
            if not (wanted.is_floating_point() or wanted.is_complex()):
                limit = 0
            elif limit is None:
                limit = max(TOLERANCES.get(wanted.dtype, 0), DEFAULT_TOLERANCE)
            # An output of nothing but zeros is not excused.
            if zeros_are_padding and got.shape == wanted.shape and got.any():
                wanted = wanted.masked_fill(got == 0, 0)
        limit = DEFAULT_TOLERANCE if limit is None else limit
        try:
            torch.testing.assert_close(got, wanted, rtol=limit, atol=limit, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return f"{path}: {'; '.join(filter(None, str(error).splitlines()[:4]))}"
    return None
