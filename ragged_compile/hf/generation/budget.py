"""The tokens that the running searches of one model may hold between them."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import dataclass, field

from ragged_compile._machine import memory_bytes

# Until a first prefill has shown how large a token's keys and values are.
FIRST_BUDGET = 1 << 16
MEMORY_SHARE = 0.5
# Callers that have all been in their own code for this long may be waiting for the next in line.
STALL_SECONDS = 10.0


@dataclass(eq=False)
class Ticket:
    tokens: int
    thread: int = field(default_factory=threading.get_ident)
    idle_since: float = math.inf  # when its last forward pass ended, if it is not in one


class Budget:
    """Searches are let in by order of arrival, so that a large one is not starved."""

    def __init__(self, stated: int | None) -> None:
        self.stated = stated
        self.token_bytes = 0
        self.forget_threads()

    def forget_threads(self) -> None:
        self._changed = threading.Condition()
        self._running: list[Ticket] = []
        self._waiting: list[Ticket] = []

    @property
    def tokens(self) -> int:
        measured = self.token_bytes and int(memory_bytes() * MEMORY_SHARE / self.token_bytes)
        return self.stated or measured or FIRST_BUDGET

    @property
    def searches(self) -> int:
        return len(self._running)

    def admit(self, ticket: Ticket, prompt_length: int) -> None:
        """Wait for room. The caller must `release` the ticket, even if this raises."""
        if self.stated is not None and ticket.tokens > self.stated:
            raise ValueError(
                f"This call may need {ticket.tokens:,} tokens for its prompts and answers, but "
                f"token_budget is {self.stated:,}. Lower max_new_tokens or the size of the batch, "
                "or raise the budget."
            )
        if prompt_length * self.token_bytes > memory_bytes():
            raise MemoryError(
                f"The keys and values of a prompt of {prompt_length:,} tokens take "
                f"{prompt_length * self.token_bytes / 2**30:,.1f} GiB, but there are only "
                f"{memory_bytes() / 2**30:,.1f} GiB of memory."
            )
        with self._changed:
            # A call from a callback would wait for the search that made it.
            if all(other.thread != ticket.thread for other in self._running):
                self._waiting.append(ticket)
                while self._waiting[0] is not ticket or not self._has_room(ticket):
                    self._changed.wait(STALL_SECONDS / 4)
                self._waiting.remove(ticket)
            self._running.append(ticket)
            ticket.idle_since = time.monotonic()
            self._changed.notify_all()

    def release(self, ticket: Ticket) -> None:
        with self._changed:
            for line in (self._running, self._waiting):
                line[:] = [other for other in line if other is not ticket]
            self._changed.notify_all()

    def _has_room(self, ticket: Ticket) -> bool:
        """With no budget stated, a search that exceeds it runs alone, since it may end early."""
        stalled = time.monotonic() - STALL_SECONDS
        held = sum(other.tokens for other in self._running)
        return held + ticket.tokens <= self.tokens or all(
            other.idle_since < stalled for other in self._running
        )
