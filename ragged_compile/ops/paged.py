"""Pages, the tables that point at them, and the ops that write, read and attend over them.

A page holds one token of one sequence, ``[heads, width]``. It is written once and never changed, so
any number of tables may share it, and it is free again when no living table names it.

A graph cannot grow one of its inputs. So it knows a pool only by a handle, and the ops look the
pages up when they run. They are pure in effect: whatever a table names stays as it is. A caller
that reserves pages ahead of the graph passes the pages themselves, and no handle.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile._torch.shapes import expect_to_vary, provably
from ragged_compile.ops.attention_op import batched_attention
from ragged_compile.ops.library import define_opaque_op
from ragged_compile.ops.scoring import SCORING_SCHEMA, named_settings

# Growing by a fixed share keeps the copying amortised, and a small share keeps the pool small.
SPARE_SHARE = 0.125
MIN_SPARE_PAGES = 16

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_pools: weakref.WeakValueDictionary[int, PagePool] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class PagePool:
    """Hands out page numbers. Each plane stores one ``[heads, width]`` page under each number."""

    def __init__(self, device: torch.device, max_pages: int | None = None) -> None:
        self.device, self.max_pages = device, max_pages
        self.planes: list[Tensor] = []
        self.capacity = 0
        self.lock = threading.RLock()
        self._free = torch.empty(0, dtype=torch.int64, device=device)
        self._tables: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        number = next(_numbers)
        self.handle = torch.full((1,), number, device="cpu")
        _pools[number] = self

    def add_plane(self, like: Tensor) -> int:
        """Add a plane for pages such as those that ``like`` ends with, and return its index."""
        with self.lock:
            self.planes.append(self._new_plane(like, self.capacity))
            return len(self.planes) - 1

    def hold(self, table: Tensor) -> Tensor:
        """Keep the pages that ``table`` names for as long as its memory lives."""
        storage, tables = table.untyped_storage(), self._tables
        key = id(storage)
        # A search for unused pages must see either this table or those that it was made from.
        with self.lock:
            tables[key] = weakref.ref(storage, lambda _: tables.pop(key, None))
        expect_to_vary(table, *range(table.dim()))
        return table

    def allocate(self, sizes: Sequence[int]) -> Tensor:
        """A held table of unused pages."""
        count = math.prod(sizes)
        with self.lock:
            self.reserve(count)
            table, self._free = self._free[:count].view(sizes).clone(), self._free[count:]
            return self.hold(table)

    def reserve(self, count: int) -> None:
        """Have ``count`` pages free. Those of dead tables come first, and then the pool grows."""
        with self.lock:
            if len(self._free) >= count:
                return
            unused = ~self.in_use()
            needed = self.capacity - int(unused.sum()) + count
            if self.max_pages is not None and needed > self.max_pages:
                raise RuntimeError(
                    f"The PagedCache is full: {needed - count} pages are in use and {count} more "
                    f"are needed, but max_pages is {self.max_pages}. The cache is unchanged. "
                    "Raise max_pages, or drop the older pasts that you still hold."
                )
            spare = max(MIN_SPARE_PAGES, int(needed * SPARE_SHARE))
            # With hardly any room left, every later step would search the tables again.
            if needed + spare // 4 > self.capacity:
                capacity = min(needed + spare, self.max_pages or needed + spare)
                unused = torch.cat([unused, unused.new_ones(capacity - self.capacity)])
                self._grow(capacity)
            self._free = unused.nonzero().flatten()

    def in_use(self) -> Tensor:
        """For each page, whether a living table names it."""
        used = torch.zeros(self.capacity + 1, dtype=torch.bool, device=self.device)
        for reference in list(self._tables.values()):
            if (storage := reference()) is not None:
                # Inductor may reuse a dead table's memory, so this can be any numbers at all.
                named = self._free.new_empty(0).set_(storage)
                used.index_fill_(0, named.clamp(0, self.capacity), True)
        return used[:-1]

    def _grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            for index, plane in enumerate(self.planes):
                larger = self._new_plane(plane, capacity)
                larger[: self.capacity] = plane[: self.capacity]
                self.planes[index] = larger
            self.capacity = capacity

    def _new_plane(self, like: Tensor, capacity: int) -> Tensor:
        # An inference tensor could not be written once the caller has left inference mode.
        with torch.inference_mode(False):
            return torch.empty(capacity, *like.shape[-2:], dtype=like.dtype, device=self.device)


def first_copies(planes: Sequence[Tensor], length_dim: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """Of tokens ``[..., heads, width]``, index the distinct ones, and say which of those each is.

    A token is a copy when, in every plane, its sequence agrees bit for bit with the sequence before
    it, from the start up to this token.
    """
    sizes = planes[0].shape[:-2]
    places = (
        torch.arange(sizes.numel(), device=planes[0].device).view(sizes).movedim(length_dim, -1)
    )
    by_sequence = places.reshape(places.shape[:-1].numel(), places.shape[-1])
    is_copy = torch.ones_like(by_sequence, dtype=torch.bool)
    is_copy[:1] = False
    for plane in planes:
        bits = plane.view(_SAME_SIZE[plane.itemsize]).movedim(length_dim, -3)
        bits = bits.reshape(*by_sequence.shape, plane.shape[-2:].numel())
        is_copy[1:] &= (bits[1:] == bits[:-1]).all(-1)
    owners = by_sequence.masked_fill(is_copy.cummin(1).values, 0).cummax(0).values
    distinct, entries = (
        owners.view(places.shape).movedim(-1, length_dim).unique(return_inverse=True)
    )
    strides = [sizes[dim + 1 :].numel() for dim in range(len(sizes))]
    return tuple(distinct // stride % size for size, stride in zip(sizes, strides)), entries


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


def _pool(handle: Tensor) -> PagePool:
    return _pools[int(handle)]


def _pages(pages: Tensor, handle: Tensor | None) -> Tensor:
    return pages if handle is None else _pool(handle).planes[0]


def _write(handle: Tensor, new: Tensor) -> Tensor:
    pool = _pool(handle)
    with pool.lock:
        table = pool.allocate(new.shape[:-2])
        pool.planes[0].index_copy_(0, table.flatten(), new.reshape(table.numel(), *new.shape[-2:]))
    return table


def _keep(handle: Tensor, table: Tensor, sources: list[Tensor]) -> Tensor:
    return _pool(handle).hold(table.clone(memory_format=torch.contiguous_format))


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
    keys = (_pool(key_handle).planes[0], key_table, key_view)
    values = (_pool(value_handle).planes[0], value_table, value_view)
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
