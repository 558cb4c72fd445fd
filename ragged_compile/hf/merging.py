"""What both kinds of merged batch need: those of ``encode``, and those of ``generate``.

Any concurrent calls share their linear layers, in kernels/cpu/runner/merging.h. A batch also shares
the libraries' Python and every other op, but needs proof that no result changes by a bit.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Hashable

import torch

from ragged_compile import _machine
from ragged_compile._torch.kernels import dispatch_state
from ragged_compile.cache import Bound
from ragged_compile.runner import Runner

logger = logging.getLogger("ragged_compile")


class NotBatched(Exception):
    """Why calls cannot run as one batch, worded to follow "because"."""

    def log(self, method: str) -> None:
        logger.debug(
            "concurrent calls of %s share only their linear layers, because %s", method, self
        )


def lanes() -> int:
    """How many calls the cores can run at once."""
    return max(_machine.count_cores() // torch.get_num_threads(), 1)


def modes_of_this_thread() -> Hashable | None:
    """Equal for threads that may do each other's work, and None for one that must do its own.

    The main thread could be interrupted in the middle of another caller's work.
    """
    if threading.current_thread() is threading.main_thread() or (state := dispatch_state()) is None:
        return None
    flushes_denormals = float.fromhex("0x1p-1060") * 0.5 == 0
    return state, torch.get_autocast_dtype("cpu"), torch.get_num_threads(), flushes_denormals


def invariant(bound: Bound | None) -> Bound:
    """The graph, if it rounds a sequence alike in any batch."""
    if bound is None or not isinstance(runner := bound.graph, Runner):
        raise NotBatched("the model does not run as one program")
    if runner.program.varies is not None:
        raise NotBatched(f"{runner.program.varies} may round differently in a batch")
    return bound
