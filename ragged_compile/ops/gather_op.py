"""Checking an index as eager does, and gathering tensors straight into their concatenation."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.shapes import hint
from ragged_compile.ops.library import define_opaque_op, define_public_op, needs_gradient

_HUGE_PAGE = 2 << 20
# From this size on, glibc gives every allocation new pages.
_ALWAYS_NEW_PAGES = 32 << 20
_LONGEST_LISTED = 256


class IndexOutOfRange(IndexError, RuntimeError):
    """Eager raises the one or the other, depending on the op and even on the dimension."""


def checked_index(index: Tensor, size: int, wraps: bool) -> Tensor:
    """A 1-D index as int64 entries from 0 to ``size - 1``. Negative ones count back if it wraps."""
    return torch.ops.ragged._checked_index.default(index, size, wraps)


def gather_cat(
    index: Tensor, parts: Sequence[Tensor], gathered: Sequence[bool], dim: int, cat_dim: int
) -> Tensor:
    """``cat(parts, cat_dim)``, with ``index_select(dim, index)`` of the ``gathered`` parts.

    The two dimensions differ and count from 0. The result is contiguous.
    """
    return torch.ops.ragged.gather_cat.default(index, list(parts), list(gathered), dim, cat_dim)


def _check_index(index: Tensor, size: int, wraps: bool) -> Tensor:
    entries = (index if len(index) <= _LONGEST_LISTED else torch.stack(index.aminmax())).tolist()
    low, high = min(entries, default=0), max(entries, default=-1)
    if low < (-size if wraps else 0) or high >= size:
        entry = high if high >= size else low
        raise IndexOutOfRange(f"index {entry} is out of bounds for a dimension with size {size}")
    places = index.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    return places.remainder_(size) if low < 0 else places


def _gather_into_place(
    index: Tensor, parts: list[Tensor], gathered: list[bool], dim: int, cat_dim: int
) -> Tensor:
    result = _empty_result(index, parts, gathered, dim, cat_dim)
    _ask_for_huge_pages(result)
    places = result.split_with_sizes([part.shape[cat_dim] for part in parts], cat_dim)
    for place, part, chosen in zip(places, parts, gathered):
        if chosen:
            torch.index_select(part, dim, index, out=place)
        else:
            place.copy_(part)
    return result


def _gather_then_cat(
    index: Tensor, parts: list[Tensor], gathered: list[bool], dim: int, cat_dim: int
) -> Tensor:
    parts = [part.index_select(dim, index) if on else part for part, on in zip(parts, gathered)]
    return torch.cat(parts, cat_dim).contiguous()


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Faulting in a new cache, one small page at a time, takes longer than copying it."""
    if tensor.nbytes < _ALWAYS_NEW_PAGES or not tensor.is_cpu or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def _empty_result(
    index: Tensor, parts: list[Tensor], gathered: list[bool], dim: int, cat_dim: int
) -> Tensor:
    sizes = list(parts[0].shape)
    sizes[cat_dim] = sum(part.shape[cat_dim] for part in parts)
    if gathered[0]:
        sizes[dim] = index.shape[0]
    return parts[0].new_empty(sizes)


class _GatherCat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, index: Tensor, layout: tuple[Any, ...], *parts: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.layout, ctx.shapes = layout, [part.shape for part in parts]
        return torch.ops.ragged._gather_cat.default(index, parts, *layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,), (gathered, dim, cat_dim) = ctx.saved_tensors, ctx.layout
        pieces = grad.split([sizes[cat_dim] for sizes in ctx.shapes], cat_dim)
        grads: list[Tensor | None] = [None, None]
        for piece, sizes, chosen, needed in zip(
            pieces, ctx.shapes, gathered, ctx.needs_input_grad[2:]
        ):
            if needed and chosen:
                piece = piece.new_zeros(sizes).index_add(dim, index, piece)
            grads.append(piece if needed else None)
        return tuple(grads)


def _dispatch_autograd(index: Tensor, parts: list[Tensor], *layout: Any) -> Tensor:
    if torch.compiler.is_compiling():
        result = _empty_result(index, parts, *layout)
        if hint(result.numel()) * result.element_size() < _ALWAYS_NEW_PAGES or not result.is_cpu:
            # Inductor makes one loop of this, which spares the call into Python.
            return _gather_then_cat(index, parts, *layout)
    if needs_gradient(*parts):
        return _GatherCat.apply(index, layout, *parts)
    return torch.ops.ragged._gather_cat.default(index, parts, *layout)


_GATHER_CAT = "(Tensor index, Tensor[] parts, bool[] gathered, int dim, int cat_dim) -> Tensor"
define_opaque_op(
    "_checked_index",
    "(Tensor index, SymInt size, bool wraps) -> Tensor",
    _check_index,
    lambda index, size, wraps: index.new_empty(index.shape, dtype=torch.int64),
)
define_opaque_op(
    "_gather_cat", _GATHER_CAT, _gather_into_place, _empty_result, differentiable=_gather_then_cat
)
define_public_op("gather_cat", _GATHER_CAT, _dispatch_autograd)
