"""The ops that write, read and attend over the pages of a `PagePool`.

A graph cannot grow one of its inputs. So it knows a pool only by a handle, and the ops look the
pages up when they run. They are pure in effect: whatever a table refers to stays as it is. A caller
that reserves pages ahead of the graph passes the pages themselves, and no handle.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile._torch.shapes import provably_equal
from ragged_compile.ops.attention_op import batched_attention
from ragged_compile.ops.library import define_opaque_op
from ragged_compile.ops.page_pool import pool_of
from ragged_compile.ops.scoring import SCORING_SCHEMA, Scoring, named_settings


class PageView(NamedTuple):
    """Where attention finds ``[sequences, heads, keys, width]`` in a page table and its pages.

    A head is a run of a page's elements. The pages are a strided view of the table's elements, in
    which each sequence has its ``key_count`` keys in turn. Any number may be symbolic.
    """

    page_offset: int
    heads: int
    head_stride: int
    width: int
    key_count: int
    table_offset: int
    sizes: Sequence[int]
    strides: Sequence[int]

    def flatten(self) -> list[int]:
        """As one argument of an op."""
        *numbers, sizes, strides = self
        return [*numbers, *sizes, *strides]

    @classmethod
    def unflatten(cls, numbers: Sequence[int]) -> PageView:
        first = cls._fields.index("sizes")
        middle = (first + len(numbers)) // 2
        return cls._make([*numbers[:first], numbers[first:middle], numbers[middle:]])

    def entries_of(self, table: Tensor) -> Tensor:
        table = table.reshape(-1)
        if provably_equal(self.layout, [0, table.shape[0], 1]):
            return table
        index = table.new_full((), self.table_offset)
        for size, stride in zip(self.sizes, self.strides):
            index = index[..., None] + torch.arange(size, device=table.device) * stride
        return table[index.reshape(-1)]

    @property
    def layout(self) -> list[int]:
        """The numbers that choose the table's entries."""
        return [self.table_offset, *self.sizes, *self.strides]

    def heads_of(self, pages: Tensor) -> Tensor:
        if provably_equal((self.heads, self.width), pages.shape[1:]):
            return pages
        span = (self.heads - 1) * self.head_stride + self.width
        run = pages.flatten(1).narrow(1, self.page_offset, span)
        return run.unfold(1, self.width, self.head_stride)


class PagedOperand(NamedTuple):
    """The keys or the values of an attention call: the arguments of a `READ`, and a view of it."""

    pages: Tensor
    handle: Tensor | None
    table: Tensor
    view: PageView


def paged_attention(
    query: Tensor,
    keys: PagedOperand,
    values: PagedOperand,
    *,
    mask: Tensor | None,
    bias: Tensor | None,
    **settings: Any,
) -> Tensor:
    """Attention for ``[sequences, queries, heads, width]``, with a result in that order too."""
    if keys.handle is not None:
        handles, tables = [keys.handle, values.handle], [keys.table, values.table]
        views, scoring = (keys.view.flatten(), values.view.flatten()), Scoring(**settings)
        return ATTEND(query, handles, tables, *views, mask, bias, *scoring.settings.values())
    same_rows = values.table is keys.table and provably_equal(values.view.layout, keys.view.layout)
    return batched_attention(
        query,
        keys.view.heads_of(keys.pages),
        values.view.heads_of(values.pages),
        key_count=keys.view.key_count,
        key_rows=keys.view.entries_of(keys.table),
        value_rows=None if same_rows else values.view.entries_of(values.table),
        mask=mask,
        bias=bias,
        **settings,
    )


def _write(handle: Tensor, new: Tensor) -> Tensor:
    pool = pool_of(handle)
    with pool.lock:
        table = pool.allocate(new.shape[:-2])
        pool.buffers[0].index_copy_(0, table.flatten(), new.reshape(table.numel(), *new.shape[-2:]))
    return table


def _keep(handle: Tensor, table: Tensor, sources: list[Tensor]) -> Tensor:
    return pool_of(handle).hold(table.clone(memory_format=torch.contiguous_format))


def _read(pages: Tensor, handle: Tensor | None, table: Tensor) -> Tensor:
    pages = pages if handle is None else pool_of(handle).buffers[0]
    return pages.index_select(0, table.flatten()).view(table.shape + pages.shape[1:])


def _attend(
    query: Tensor,
    handles: list[Tensor],
    tables: list[Tensor],
    key_view: list[int],
    value_view: list[int],
    mask: Tensor | None,
    bias: Tensor | None,
    *scoring: Any,
) -> Tensor:
    keys, values = (
        PagedOperand(pool_of(handle).buffers[0], None, table, PageView.unflatten(view))
        for handle, table, view in zip(handles, tables, (key_view, value_view))
    )
    return paged_attention(query, keys, values, mask=mask, bias=bias, **named_settings(scoring))


def _fake_attend(
    query: Tensor, handles: Any, tables: Any, key_view: Any, value_view: list[int], *rest: Any
) -> Tensor:
    return query.new_empty((*query.shape[:3], PageView.unflatten(value_view).width))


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
    differentiable=_read,
)
# `paged_attention`, for pools that are known by their handles. Each list has the keys' first.
ATTEND = _define(
    "paged_attention",
    "(Tensor query, Tensor[] handles, Tensor[] tables, SymInt[] key_view, SymInt[] value_view, "
    f"Tensor? mask, Tensor? bias, {SCORING_SCHEMA}) -> Tensor",
    _attend,
    _fake_attend,
    differentiable=_attend,
)
