"""Ops that reorder, add, drop or reshape dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.shapes import provably
from ragged_compile._torch.subclasses import guard_or_false
from ragged_compile.tensors.varlen.convert import same_size
from ragged_compile.tensors.varlen.handlers.features import (
    after_dropping,
    canonical,
    require_features,
)
from ragged_compile.tensors.varlen.handlers.pointwise import implements, spread
from ragged_compile.tensors.varlen.tensor import Dims, VarLenTensor, unwrap, view_of, wrap
from ragged_compile.tensors.wrapper import UnsupportedOp


def _listed(args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    """Read sizes or dimensions given one by one, as one sequence, or by keyword."""
    args = (*args, *keywords.values())
    return list(args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args)


def _shifted(dims: Dims, start: int, by: int) -> Dims:
    batch, ragged = (dim + by if dim >= start else dim for dim in dims)
    return batch, ragged


@implements("permute")
def permute(func: Any, x: VarLenTensor, *args: Any, **kwargs: Any) -> VarLenTensor:
    values = unwrap(x)
    order = [canonical(dim, values.dim()) for dim in _listed(args, kwargs)]
    values = values.permute(order)
    return view_of(x, values, x._layout, (order.index(x._dims[0]), order.index(x._dims[1])))


@implements("transpose swapaxes swapdims mT")
def transpose(func: Any, x: VarLenTensor, dim0: int = -2, dim1: int = -1) -> VarLenTensor:
    order = list(range(x._values.dim()))
    first, second = canonical(dim0, len(order)), canonical(dim1, len(order))
    order[first], order[second] = second, first
    return permute(func, x, order)


@implements("t T")
def transpose_matrix(func: Any, x: VarLenTensor) -> VarLenTensor:
    if x.dim() != 2:
        raise ValueError(f"expected 2 dimensions, but the shape is {list(x.shape)}: use permute")
    return transpose(func, x)


@implements("movedim moveaxis")
def movedim(func: Any, x: VarLenTensor, source: Any, destination: Any) -> VarLenTensor:
    rank = x._values.dim()
    sources, targets = (
        [canonical(d, rank) for d in _listed((a,), {})] for a in (source, destination)
    )
    if len(sources) != len(targets) or len(set(targets)) != len(targets):
        raise ValueError(f"cannot move dimensions {source} to {destination}")
    order = [dim for dim in range(rank) if dim not in sources]
    for target, dim in sorted(zip(targets, sources)):
        order.insert(target, dim)
    return permute(func, x, order)


@implements("unsqueeze")
def unsqueeze(func: Any, x: VarLenTensor, dim: int) -> VarLenTensor:
    dim = canonical(dim, x._values.dim() + 1)
    return view_of(x, unwrap(x).unsqueeze(dim), x._layout, _shifted(x._dims, dim, 1))


@implements("squeeze")
def squeeze(func: Any, x: VarLenTensor, *args: Any, **kwargs: Any) -> VarLenTensor:
    """The batch and ragged dimensions stay even at size 1, so the rank never depends on data."""
    shape = x._values.shape
    named = _listed(args, kwargs) if args or kwargs else range(len(shape))
    asked = [canonical(dim, len(shape)) for dim in named]
    dropped = [dim for dim in asked if dim not in x._dims and shape[dim] == 1]
    return view_of(x, unwrap(x).squeeze(dropped), x._layout, after_dropping(x._dims, dropped))


@implements("unflatten", Tensor.unflatten)
def unflatten(func: Any, x: VarLenTensor, dim: int, sizes: Sequence[int]) -> VarLenTensor:
    dim = canonical(dim, x._values.dim())
    require_features(x, [dim])
    dims = _shifted(x._dims, dim, len(sizes) - 1)
    return view_of(x, unwrap(x).unflatten(dim, sizes), x._layout, dims)


@implements("flatten")
def flatten(func: Any, x: VarLenTensor, start_dim: int = 0, end_dim: int = -1) -> VarLenTensor:
    start, end = (canonical(dim, x._values.dim()) for dim in (start_dim, end_dim))
    if start == end:
        return x
    require_features(x, range(start, end + 1))
    dims = _shifted(x._dims, end, start - end)
    return view_of(x, unwrap(x).flatten(start, end), x._layout, dims)


def _fit(new: Sequence[int], old: Sequence[int]) -> list[int] | None:
    """Resolve a -1 among ``new``, or return None if it cannot hold the elements of ``old``."""
    total = math.prod(old)
    known = math.prod(size for size in new if not provably(size == -1))
    if not any(provably(size == -1) for size in new):
        return list(new) if guard_or_false(known == total) else None
    if guard_or_false(known == 0) or not guard_or_false(total % known == 0):
        return None
    return [total // known if provably(size == -1) else size for size in new]


@implements("view reshape _unsafe_view")
def reshape(func: Any, x: VarLenTensor, *args: Any, **kwargs: Any) -> VarLenTensor:
    """Reshape the features on either side of the batch and ragged dimensions, which stay whole."""
    shape, old = _listed(args, kwargs), x.shape
    if shape and isinstance(shape[0], torch.dtype):
        raise UnsupportedOp("to another dtype")
    low, high = sorted(x._dims)
    places = [(i, j) for j in range(len(shape)) for i in range(j)]
    # Sizes that are the same symbol come first, since trying any other adds a guard.
    places.sort(
        key=lambda place: (
            sum(
                not (provably(shape[at] == old[dim]) or provably(shape[at] == -1))
                for at, dim in zip(place, (low, high))
            ),
            abs(place[0] - low) + abs(place[1] - high),
        )
    )
    for i, j in places:
        new_groups = (
            shape[i : i + 1],
            shape[j : j + 1],
            shape[:i],
            shape[i + 1 : j],
            shape[j + 1 :],
        )
        old_groups = ([old[low]], [old[high]], old[:low], old[low + 1 : high], old[high + 1 :])
        fitted = []
        for new_group, old_group in zip(new_groups, old_groups):
            if (group := _fit(new_group, old_group)) is None:
                break
            fitted.append(group)
        else:
            before, between, after = fitted[2:]
            values = unwrap(x)
            values = values.reshape(
                *before, values.shape[low], *between, values.shape[high], *after
            )
            return view_of(x, values, x._layout, (i, j) if x.batch_dim == low else (j, i))
    raise UnsupportedOp(
        f"from {list(old)} to {shape}, which does not keep the batch and ragged dimensions whole"
    )


@implements("view_as reshape_as")
def reshape_as(func: Any, x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@implements("expand broadcast_to")
def expand(func: Any, x: VarLenTensor, *args: Any, implicit: bool = False, **kwargs: Any) -> Tensor:
    sizes = _listed(args, kwargs)
    if len(sizes) < x.dim():
        raise ValueError(f"cannot expand {list(x.shape)} to {sizes}, which has fewer dimensions")
    dims = _shifted(x._dims, 0, len(sizes) - x.dim())
    for dim, size in zip(dims, (x._layout.batch, x._layout.max_length)):
        if not provably(sizes[dim] == -1) and not same_size(sizes[dim], size):
            raise UnsupportedOp("along the batch or ragged dimension")
        sizes[dim] = -1
    return view_of(x, unwrap(x).expand(sizes), x._layout, dims)


@implements("expand_as")
def expand_as(func: Any, x: Tensor, other: Tensor) -> Tensor:
    if isinstance(x, VarLenTensor):
        return x.expand(other.shape)
    assert isinstance(other, VarLenTensor)
    values = spread(x, other._layout, other._dims, other.dim()).expand_as(other._values)
    return wrap(values, other._layout, other._dims)
