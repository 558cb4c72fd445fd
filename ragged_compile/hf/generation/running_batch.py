"""Searches from several threads, stepped as one batch that each may join or leave at any step.

There is no thread of our own. A member that is waiting for a token takes the lead, and steps the
batch until it has one. So nobody waits for a member that is in its own callbacks.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ragged_compile.cache import Bound
from ragged_compile.runner.program import MOST_SEQUENCES

from .decoder import PagedDecoder


@dataclass(eq=False)
class Member:
    decoder: PagedDecoder  # its own, which gets the new pages when it leaves
    tokens: Tensor  # [1, length]. The last has no page yet.
    choose: Callable[[Tensor, Tensor], Tensor]  # the next token, from the tokens and their logits
    is_over: Callable[[Tensor], bool]
    keeps_pages: bool  # whether it needs them even when it is over
    has_ended: bool = False
    is_leaving: bool = False
    has_left: bool = False
    failure: Exception | None = None  # of giving its pages back
    wanted: float = 0  # how many tokens its thread is waiting for
    woken: threading.Condition = field(init=False)

    @property
    def is_served(self) -> bool:
        return self.has_left or self.tokens.shape[1] >= self.wanted


class RunningBatch:
    def __init__(
        self, decoder: PagedDecoder, flags: Mapping[str, Any], bounds: Collection[Bound]
    ) -> None:
        """``bounds`` are the graphs that are proven to give a sequence the same bits."""
        self.decoder, self.flags, self.bounds = decoder, flags, bounds
        self._lock, self._process = threading.Lock(), os.getpid()
        self._is_led = False
        self._members: dict[Member, int] = {}  # each with the pages that it came with
        self._rows: list[Member] = []  # those in the page table. Only the leader uses it.
        self._starts: dict[Member, int] = {}  # the padding of each of those

    def __len__(self) -> int:
        return len(self._members)

    def admit(self, member: Member, most_copied: int) -> bool:
        """A member's pages are copied, so they lie in memory twice."""
        member.woken, pages = threading.Condition(self._lock), member.tokens.shape[1] - 1
        with self._lock:
            has_room = (
                len(self) < MOST_SEQUENCES and sum(self._members.values()) + pages <= most_copied
            )
            if has_room:
                self._members[member] = pages
            return has_room

    def wait(self, member: Member, length: float) -> None:
        """Until it has this many tokens, or has left."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "A call of generate that is merged with others cannot go on after a fork."
            )
        with self._lock:
            member.wanted = length
            while self._is_led and not member.is_served:
                member.woken.wait()
            if member.is_served:
                return self._wake_a_leader()
            self._is_led = True
        try:
            while not member.is_served:
                self._step()
        finally:
            with self._lock:
                self._is_led = False
                self._wake_a_leader()

    def _wake_a_leader(self) -> None:
        waiting = (member for member in self._members if not member.is_served)
        if not self._is_led and (member := next(waiting, None)) is not None:
            member.woken.notify()

    def _step(self) -> None:
        with self._lock:
            members = list(self._members)
        try:
            self._seat([member for member in members if not member.is_leaving])
            if self._rows:
                self._advance()
        except Exception:
            # Each goes on alone, and gets its own error or none.
            for member in members:
                member.is_leaving = True
        leaving = [member for member in members if member.is_leaving]
        for member in leaving:
            self._give_back(member)
        with self._lock:
            for member in leaving:
                member.has_left = True
                del self._members[member]
            for member in members:
                if member.is_served:
                    member.woken.notify()

    def _advance(self) -> None:
        if not self.decoder.attempt.state.holds():
            raise LookupError("the model has changed")
        logits = step(self.decoder, [member.tokens for member in self._rows], self.flags)
        if self.decoder.bound not in self.bounds:
            raise LookupError("the step has taken another graph")
        for member, own in zip(self._rows, logits.split(1)):
            try:
                tokens = torch.cat([member.tokens, member.choose(member.tokens, own)], 1)
                member.has_ended, member.tokens = member.is_over(tokens), tokens
                if member.has_ended:
                    member.is_leaving = True
            except Exception:
                member.is_leaving = True

    def _seat(self, members: list[Member]) -> None:
        """Give the page table a row for each of these, and for no other."""
        if members == self._rows:
            return
        for member in self._rows:
            # One that has left keeps its row until now, but its decoder is its own thread's again.
            if member not in members and not member.has_left:
                self._give_back(member)
        rows = [
            self._pages_of(member)
            if member in self._rows
            else _copy(member.decoder, _table_of(member.decoder)[0], self.decoder)
            for member in members
        ]
        set_rows(self.decoder, rows)
        self._rows, self._starts = (
            members,
            {m: _width(self.decoder) - len(r) for m, r in zip(members, rows)},
        )

    def _pages_of(self, member: Member) -> Tensor:
        row = _table_of(self.decoder)[self._rows.index(member), self._starts[member] :]
        return row[: member.tokens.shape[1] - 1]

    def _give_back(self, member: Member) -> None:
        own, count = _table_of(member.decoder), member.tokens.shape[1] - 1
        if own.shape[1] < count and (member.keeps_pages or not member.has_ended):
            try:
                new = _copy(self.decoder, self._pages_of(member)[own.shape[1] :], member.decoder)
                set_rows(member.decoder, [torch.cat([own[0], new])])
            except Exception as error:
                member.failure = error


def step(decoder: PagedDecoder, tokens: Sequence[Tensor], flags: Mapping[str, Any]) -> Tensor:
    """The logits that follow the tokens of each row of the page table."""
    with torch.inference_mode(False):
        places = torch.tensor([[own.shape[1] - 1] for own in tokens])
        mask = (torch.arange(_width(decoder), -1, -1) <= places).long()
        last = torch.cat([own[:, -1:] for own in tokens])
    inputs = {"input_ids": last, "position_ids": places, "attention_mask": mask}
    return decoder.step({**flags, **inputs}).logits[:, -1]


def set_rows(decoder: PagedDecoder, rows: Sequence[Tensor]) -> None:
    """Padded on the left, each with its own first page, so that no two rows begin alike."""
    width = max(map(len, rows), default=0)
    with torch.inference_mode(False):
        padded = [torch.cat([row[:1].expand(width - len(row)), row]) for row in rows]
        decoder.state.tables[0].set(torch.stack(padded) if rows else None, width)


def _width(decoder: PagedDecoder) -> int:
    return decoder.state.tables[0].seen


def _table_of(decoder: PagedDecoder) -> Any:
    return decoder.state.tables[0].table


def _copy(source: PagedDecoder, pages: Tensor, target: PagedDecoder) -> Tensor:
    with torch.inference_mode(False):
        new = target.state.tables[0].pool.allocate(pages.shape)
        for theirs, ours in zip(source.state.sides[0], target.state.sides[0], strict=True):
            if theirs.shared is not None:
                ours.store(new, *(buffer.index_select(0, pages) for buffer in theirs.pages))
    return new
