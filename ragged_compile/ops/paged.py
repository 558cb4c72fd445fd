"""The ops that write, read and attend over the pages of a `PagePool`.

A graph cannot grow one of its inputs. So it knows a pool only by a handle, and the ops look the
pages up when they run. They are pure in effect: whatever a table names stays as it is. A caller
that reserves pages ahead of the graph passes the pages themselves, and no handle.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile._torch.shapes import provably
from ragged_compile.ops.attention_op import batched_attention
from ragged_compile.ops.library import define_opaque_op
from ragged_compile.ops.page_pool import pool_of
from ragged_compile.ops.scoring import SCORING_SCHEMA, named_settings


class PageView(NamedTuple):
    """Where attention finds ``[sequences, heads, keys, width]`` in a table and its pages.

    The table's entries are a strided view of its elements, with the keys last. A head is a run of
    a page's elements.
    """

    page_offset: Any
    heads: Any
    head_stride: Any
    width: Any
    table_offset: Any
    sizes: Sequence[Any]
    strides: Sequence[Any]

    def flatten(self) -> list[Any]:
        return [*self[:5], *self.sizes, *self.strides]

    @classmethod
    def unflatten(cls, numbers: Sequence[Any]) -> PageView:
        middle = (len(numbers) + 5) // 2
        return cls._make([*numbers[:5], numbers[5:middle], numbers[middle:]])

    def entries_of(self, table: Tensor) -> Tensor:
        table, expected, in_order = table.reshape(-1), 1, provably(self.table_offset == 0)
        for size, stride in zip(self.sizes[::-1], self.strides[::-1]):
            in_order = in_order and (provably(size == 1) or provably(stride == expected))
            expected = expected * size
        if in_order and provably(expected == table.shape[0]):
            return table
        index = self.table_offset
        for size, stride in zip(self.sizes, self.strides):
            index = index[..., None] if isinstance(index, Tensor) else index
            index = index + torch.arange(size, device=table.device) * stride
        return table[index.reshape(-1)]

    def heads_of(self, pages: Tensor) -> Tensor:
        if provably(self.heads == pages.shape[1]) and provably(self.width == pages.shape[2]):
            return pages
        span = (self.heads - 1) * self.head_stride + self.width
        run = pages.flatten(1).narrow(1, self.page_offset, span)
        return run.unfold(1, self.width, self.head_stride)


def attend_to_pages(
    query: Tensor,
    key_pages: Tensor,
    key_table: Tensor,
    key_view: Sequence[Any],
    value_pages: Tensor,
    value_table: Tensor,
    value_view: Sequence[Any],
    **settings: Any,
) -> Tensor:
    """Attention for ``[sequences, queries, heads, width]``, with a result in that order too."""
    keys, values = PageView.unflatten(key_view), PageView.unflatten(value_view)
    same_rows = value_table is key_table and len(key_view) == len(value_view)
    same_rows = same_rows and all(provably(a == b) for a, b in zip(key_view[4:], value_view[4:]))
    return batched_attention(
        query,
        keys.heads_of(key_pages),
        values.heads_of(value_pages),
        key_count=keys.sizes[-1],
        key_rows=keys.entries_of(key_table),
        value_rows=None if same_rows else values.entries_of(value_table),
        **settings,
    )


def _pages(pages: Tensor, handle: Tensor | None) -> Tensor:
    return pages if handle is None else pool_of(handle).planes[0]


def _write(handle: Tensor, new: Tensor) -> Tensor:
    pool = pool_of(handle)
    with pool.lock:
        table = pool.allocate(new.shape[:-2])
        pool.planes[0].index_copy_(0, table.flatten(), new.reshape(table.numel(), *new.shape[-2:]))
    return table


def _keep(handle: Tensor, table: Tensor, sources: list[Tensor]) -> Tensor:
    return pool_of(handle).hold(table.clone(memory_format=torch.contiguous_format))


def _read(pages: Tensor, handle: Tensor | None, table: Tensor) -> Tensor:
    return (
        _pages(pages, handle).index_select(0, table.flatten()).view(table.shape + pages.shape[1:])
    )


def _attend(
    query: Tensor,
    key_handle: Tensor,
    key_table: Tensor,
    key_view: list[int],
    value_handle: Tensor,
    value_table: Tensor,
    value_view: list[int],
    mask: Tensor | None,
    bias: Tensor | None,
    *scoring: Any,
) -> Tensor:
    keys = (pool_of(key_handle).planes[0], key_table, key_view)
    values = (pool_of(value_handle).planes[0], value_table, value_view)
    settings = named_settings(scoring)
    return attend_to_pages(query, *keys, *values, mask=mask, bias=bias, **settings)


_define = functools.partial(define_opaque_op, any_strides=False)

# Stores [..., heads, width] in unused pages, and gives their table.
WRITE = _define(
    "paged_write",
    "(Tensor handle, Tensor new) -> Tensor",
    _write,
    lambda handle, new: new.new_empty(new.shape[:-2], dtype=torch.int64),
)
# Gives a copy of a table that holds its pages. Until then, the tables that it was made from do.
KEEP = _define(
    "paged_keep",
    "(Tensor handle, Tensor table, Tensor[] sources) -> Tensor",
    _keep,
    lambda handle, table, sources: table.new_empty(table.shape),
)
# Copies out [*table.shape, heads, width]. With a handle, `pages` only shows their shape and dtype.
READ = _define(
    "paged_read",
    "(Tensor pages, Tensor? handle, Tensor table) -> Tensor",
    _read,
    lambda pages, handle, table: pages.new_empty((*table.shape, *pages.shape[1:])),
)
# `attend_to_pages`, for pools that are known by their handles.
ATTEND = _define(
    "paged_attention",
    "(Tensor query, Tensor key_handle, Tensor key_table, SymInt[] key_view, Tensor value_handle, "
    "Tensor value_table, SymInt[] value_view, Tensor? mask, Tensor? bias, "
    f"{SCORING_SCHEMA}) -> Tensor",
    _attend,
    lambda query, *rest: query.new_empty((*query.shape[:3], PageView.unflatten(rest[5]).width)),
)
