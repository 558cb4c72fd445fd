"""The linear layers of a mixture of experts. Only the weights of an expert with rows are read."""

from __future__ import annotations

import torch
from torch import Tensor

from ragged_compile._torch.shapes import provably
from ragged_compile.ops.library import define_raw_op


def _fake(x: Tensor, weights: Tensor, ends: Tensor, frozen: bool, precision: str) -> Tensor:
    ranks = x.dim(), weights.dim(), ends.dim()
    if ranks != (2, 3, 1) or provably(weights.shape[0] != ends.shape[0]):
        raise ValueError(
            "a grouped linear layer needs x of shape [rows, K], weights of shape [experts, N, K] "
            f"and an end for each expert, but got {[list(t.shape) for t in (x, weights, ends)]}"
        )
    return x.new_empty((x.shape[0], weights.shape[1]))


def _reference(x: Tensor, weights: Tensor, ends: Tensor, frozen: bool, precision: str) -> Tensor:
    """Expert ``e`` has the rows from ``ends[e - 1]`` to ``ends[e]``. Later rows give zeros."""
    result, start = _fake(x, weights, ends, frozen, precision).zero_(), 0
    for weight, end in zip(weights, ends.tolist()):
        if not start <= end <= len(x):
            raise ValueError(f"the ends must rise to at most {len(x)}, but are {ends.tolist()}")
        if start < end:
            settings = "none", False, frozen, precision
            result[start:end] = torch.ops.ragged._linear(x[start:end], [weight], [None], *settings)
        start = end
    return result


define_raw_op(
    "_grouped_linear",
    "(Tensor x, Tensor weights, Tensor ends, bool frozen, str precision) -> Tensor",
    _reference,
    _fake,
    _reference,
)
GROUPED_LINEAR = torch.ops.ragged._grouped_linear.default
