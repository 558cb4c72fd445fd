"""Sums, products and extremes of each sequence, on which the other reductions are built."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ragged_compile.tensors.varlen.group_sum import Groups, sum_groups
from ragged_compile.tensors.varlen.tensor import VarLenTensor, along_dim, fill_holes, unwrap


def _identity(kind: str, dtype: torch.dtype) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype.is_floating_point:
        return -math.inf if kind == "amax" else math.inf
    return torch.iinfo(dtype).min if kind == "amax" else torch.iinfo(dtype).max


def fold_slots(slots: Tensor, owners: Tensor, count: int, kind: str) -> Tensor:
    """Reduce ``[slots, ...]`` into ``count`` results and a spare one, which takes the holes."""
    start = slots.new_full((count + 1, *slots.shape[1:]), _identity(kind, slots.dtype))
    index = along_dim(owners, 0, slots.dim()).expand_as(slots)
    return start.scatter_reduce(0, index, slots, kind, include_self=False)


def fold(x: Any, dims: list[int], kind: str) -> Tensor:
    """Reduce by sum, prod, amax or amin over ``dims``, which are kept with size 1."""
    dtype = x._values.dtype
    if dtype == torch.bool:
        return fold(x.to(torch.uint8 if kind == "amin" else torch.int64), dims, kind) > 0
    layout, (batch, ragged) = x._layout, x._dims
    values = fill_holes(unwrap(x), layout, x._dims, _identity(kind, dtype))
    features = [dim for dim in dims if dim not in x._dims]
    if kind == "sum":
        if batch in dims:
            return values.sum(dims, keepdim=True)
        slots = (values.sum(features, keepdim=True) if features else values).movedim(ragged, 0)
        sums = sum_groups(slots, Groups.by_sequence(layout))[: layout.batch]
        return sums.movedim(0, ragged).transpose(batch, ragged)

    owners = torch.zeros_like(layout.owners()) if batch in dims else layout.owners()
    count = 1 if batch in dims else layout.batch
    folded_dims, leading = (ragged, *features), tuple(range(1 + len(features)))
    slots = values.movedim(folded_dims, leading)
    if features:
        # One scatter takes all the features at once, so tied maxima share a gradient as in torch.
        width = math.prod(values.shape[dim] for dim in features)
        owners = owners[:, None].expand(-1, width).flatten()
        slots = slots.flatten(0, len(features))
    folded = fold_slots(slots, owners, count, kind)[(slice(count), *[None] * len(features))]
    return folded.movedim(leading, folded_dims).transpose(batch, ragged)


def count(x: VarLenTensor, dims: list[int]) -> Tensor:
    """Count the items that ``fold`` takes into each of its results."""
    lengths = x._layout.sequence_lengths()
    lengths = lengths.sum(0, keepdim=True) if x.batch_dim in dims else lengths
    width = math.prod(x._values.shape[dim] for dim in dims if dim not in x._dims)
    return along_dim(lengths * width, x.batch_dim, x._values.dim())


def widened(x: Any) -> Any:
    """Half precision is summed in float32, as torch does."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
