"""The allocator of a paged KV cache.

A page holds one token of one sequence, ``[heads, width]``. It is written once and never changed, so
any number of page tables may share it. It is freed when no living table refers to it.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ragged_compile._torch.shapes import expect_to_vary

# Growing by a fixed share keeps the copying amortised, and a small share keeps the pool small.
SPARE_SHARE = 0.125
MIN_SPARE_PAGES = 16

_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_pools: weakref.WeakValueDictionary[int, PagePool] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class PagePool:
    """Hands out page numbers. Each buffer stores one ``[heads, width]`` page under each number."""

    def __init__(self, device: torch.device, max_pages: int | None = None) -> None:
        self.device, self.max_pages = device, max_pages
        self.buffers: list[Tensor] = []
        self.capacity = 0
        self.lock = threading.RLock()
        self._free = torch.empty(0, dtype=torch.int64, device=device)
        self._tables: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        number = next(_numbers)
        self.handle = torch.full((1,), number, device="cpu")
        _pools[number] = self

    def add_buffer(self, like: Tensor) -> int:
        """Add a buffer for pages such as those that ``like`` ends with, and return its index."""
        with self.lock:
            self.buffers.append(self._new_buffer(like, self.capacity))
            return len(self.buffers) - 1

    def hold(self, table: Tensor) -> Tensor:
        """Keep the pages that ``table`` refers to for as long as its memory lives."""
        storage, tables = table.untyped_storage(), self._tables
        key = id(storage)
        # A search for unused pages must see either this table or those that it was made from.
        with self.lock:
            # With no Python frame, since an interrupt inside a callback is lost.
            tables[key] = weakref.ref(storage, functools.partial(tables.pop, key))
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
        """For each page, whether a living table refers to it."""
        used = torch.zeros(self.capacity + 1, dtype=torch.bool, device=self.device)
        for reference in list(self._tables.values()):
            if (storage := reference()) is not None:
                # Inductor may reuse a dead table's memory, so this can be any numbers at all.
                named = self._free.new_empty(0).set_(storage)
                used.index_fill_(0, named.clamp(0, self.capacity), True)
        return used[:-1]

    def _grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            for index, buffer in enumerate(self.buffers):
                larger = self._new_buffer(buffer, capacity)
                larger[: self.capacity] = buffer[: self.capacity]
                self.buffers[index] = larger
            self.capacity = capacity

    def _new_buffer(self, like: Tensor, capacity: int) -> Tensor:
        # An inference tensor could not be written once the caller has left inference mode.
        with torch.inference_mode(False):
            return torch.empty(capacity, *like.shape[-2:], dtype=like.dtype, device=self.device)


def pool_of(handle: Tensor) -> PagePool:
    return _pools[int(handle)]


def as_bits(tensor: Tensor) -> Tensor:
    """As integers, among which a NaN equals itself and the two zeros differ."""
    return tensor.detach().view(_SAME_SIZE[tensor.itemsize])


def first_copies(buffers: Sequence[Tensor], length_dim: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """Of tokens ``[..., heads, width]``, index the distinct ones, and say which of those each is.

    A token is a copy when, in every buffer, its sequence agrees bit for bit with the one before it,
    from the start up to this token.
    """
    sizes = buffers[0].shape[:-2]
    places = (
        torch.arange(sizes.numel(), device=buffers[0].device).view(sizes).movedim(length_dim, -1)
    )
    by_sequence = places.reshape(places.shape[:-1].numel(), places.shape[-1])
    is_copy = torch.ones_like(by_sequence, dtype=torch.bool)
    is_copy[:1] = False
    for buffer in buffers:
        bits = as_bits(buffer).movedim(length_dim, -3)
        bits = bits.reshape(*by_sequence.shape, buffer.shape[-2:].numel())
        is_copy[1:] &= (bits[1:] == bits[:-1]).all(-1)
    owners = by_sequence.masked_fill(is_copy.cummin(1).values, 0).cummax(0).values
    distinct, entries = (
        owners.view(places.shape).movedim(-1, length_dim).unique(return_inverse=True)
    )
    strides = [sizes[dim + 1 :].numel() for dim in range(len(sizes))]
    return tuple(distinct // stride % size for size, stride in zip(sizes, strides)), entries
