"""Calls of ``encode`` that wait for the cores become one call of the library's own code."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ragged_compile.runner.program import MOST_SEQUENCES

from . import features
from .merging import NotBatched, lanes, modes_of_this_thread

# A call with more has little to gain, and would hold up the others.
_MOST_TEXTS, _MOST_CHARACTERS = 8, 2000
_SETTINGS = {"prompt", "batch_size", "save_to_cpu", "normalize_embeddings", "truncate_dim", "task"}
_FIXED = {"output_value": "sentence_embedding", "show_progress_bar": False, "device": None}


@dataclass(eq=False)
class _Call:
    texts: list[str]
    kind: Hashable
    turn: threading.Lock = field(default_factory=threading.Lock)
    batch: list[_Call] = field(default_factory=list)  # the calls that it is to run
    later: list[_Call] = field(default_factory=list)  # those of its batch that are still asleep
    result: Tensor | None = None


class TextBatches:
    """For one model, for as long as that stays as it is."""

    def __init__(self, *, is_refused: bool) -> None:
        self.is_refused = is_refused
        self.forget_threads()
        _all.add(self)

    def forget_threads(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._waiting: list[_Call] = []

    def kind_of(self, model: Any, args: tuple[Any, ...], settings: Mapping[str, Any]) -> Hashable:
        """Equal for calls that may share a batch, and None for one that may not."""
        if self.is_refused or (modes := modes_of_this_thread()) is None or len(args) != 1:
            return None
        (texts,) = args
        is_text = type(texts) is list and all(type(text) is str for text in texts)
        if not (
            is_text and 0 < len(texts) <= _MOST_TEXTS and sum(map(len, texts)) <= _MOST_CHARACTERS
        ):
            return None
        is_plain = settings.keys() <= _SETTINGS | _FIXED.keys() and all(
            given is None or type(given) in (str, int, bool) for given in settings.values()
        )
        if not (
            is_plain and _FIXED.items() <= settings.items() and features.is_stock_encoder(model)
        ):
            return None
        return modes, tuple(settings.items())

    def run(self, texts: list[str], kind: Hashable, alone: Callable[[], Any], merged: Any) -> Any:
        """``merged`` takes the texts of several calls, and may raise `NotBatched`."""
        call = _Call(texts, kind)
        call.turn.acquire()
        with self._lock:
            self._waiting.append(call)
            self._start_batch()
        call.turn.acquire()
        try:
            if len(call.batch) == 1:
                return alone()
            if call.batch:
                self._run_batch(call.batch, merged)
        finally:
            call.batch = []
            self._pass_on(call.later)
        return alone() if call.result is None else call.result

    def _pass_on(self, later: list[_Call]) -> None:
        """Each call of a batch wakes the next, so that they do not fight over the GIL.

        The last frees the lane. By then the others may be back, and so fill the next batch.
        """
        if later:
            return later.pop().turn.release()
        with self._lock:
            self._running -= 1
            self._start_batch()

    def _start_batch(self) -> None:
        """The call that has waited longest leads it."""
        if self._waiting and self._running < lanes():
            self._running += 1
            leader, room = self._waiting[0], MOST_SEQUENCES
            for call in self._waiting:
                if call.kind == leader.kind and len(call.texts) <= room:
                    leader.batch.append(call)
                    room -= len(call.texts)
            self._waiting = [call for call in self._waiting if call not in leader.batch]
            later = leader.batch[:0:-1]
            for call in leader.batch:
                call.later = later
            leader.turn.release()

    def _run_batch(self, batch: list[_Call], merged: Callable[[list[str]], Tensor]) -> None:
        try:
            found = merged([text for call in batch for text in call.texts])
        except NotBatched as reason:
            self.is_refused = True
            reason.log("encode")
        except Exception:
            pass  # Each call runs again alone, and gets its own error or none.
        else:
            for call, own in zip(batch, found.split([len(call.texts) for call in batch])):
                call.result = own.clone()


_all: weakref.WeakSet[TextBatches] = weakref.WeakSet()


def _forget_threads() -> None:
    for batches in _all:
        batches.forget_threads()


os.register_at_fork(after_in_child=_forget_threads)
