"""The keys and values of earlier calls, kept for later prompts that begin alike."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.ops.page_pool import PagePool

from .schedule import common_length


class _Entry(NamedTuple):
    state: object
    tokens: list[int]
    pages: Tensor


class PrefixCache:
    """Pages are copied in and out, so that a call never shares a pool with another thread."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Under a debugger or a profiler, Ctrl-C can leave it held. Its thread must still get in.
        self._lock = threading.RLock()
        self._pool: PagePool | None = None
        self._entries: list[_Entry] = []  # the one used longest ago comes first

    @property
    def is_in_use(self) -> bool:
        """By another thread."""
        if is_free := self._lock.acquire(blocking=False):
            self._lock.release()
        return not is_free

    def count_tokens(self, *others: Tensor) -> int:
        tables = [*others, *(entry.pages for entry in self._entries)]
        return len(torch.cat(tables).unique()) if tables else 0

    def find(self, state: object, tokens: list[int]) -> list[Tensor]:
        """For each buffer, the pages of the longest beginning that is known, if any is."""
        with self._lock:
            pages = self._use(state, tokens)
            if pages is None or self._pool is None:
                return []
            return [buffer.index_select(0, pages) for buffer in self._pool.buffers]

    def keep(
        self, state: object, tokens: list[int], buffers: Sequence[Tensor], pages: Tensor
    ) -> None:
        tokens = tokens[: self.limit]
        with self._lock:
            pool = self._pool_for(buffers)
            known = self._use(state, tokens)
            known = pages[:0] if known is None else pool.hold(known.clone())
            if len(known) == len(tokens):
                return
            # An entry that this one continues would only hold the same pages.
            self._entries = [
                e for e in self._entries if e.tokens != tokens[: len(e.tokens)] or e.state != state
            ]
            missing = pages[len(known) : len(tokens)]
            while self._entries and self.count_tokens(known) + len(missing) > self.limit:
                del self._entries[0]
            new = pool.allocate(missing.shape)
            for own, rows in zip(pool.buffers, (buffer[missing] for buffer in buffers)):
                own.index_copy_(0, new, rows)
            self._entries.append(_Entry(state, tokens, pool.hold(torch.cat([known, new]))))

    def _use(self, state: object, tokens: list[int]) -> Tensor | None:
        lengths = [common_length(entry.tokens, tokens) for entry in self._entries]
        for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
            if lengths[at] and self._entries[at].state == state:
                self._entries.append(self._entries.pop(at))
                return self._entries[-1].pages[: lengths[at]]
        return None

    def _pool_for(self, buffers: Sequence[Tensor]) -> PagePool:
        def forms(given: Sequence[Tensor]) -> list[Any]:
            return [(buffer.shape[1:], buffer.dtype) for buffer in given]

        if self._pool is None or forms(self._pool.buffers) != forms(buffers):
            # It has no limit of its own, since a traceback may still hold pages of dropped entries.
            self._pool, self._entries = PagePool(buffers[0].device), []
            for buffer in buffers:
                self._pool.add_buffer(buffer)
        return self._pool
