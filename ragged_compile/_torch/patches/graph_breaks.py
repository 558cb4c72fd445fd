"""Hear of each graph break, by wrapping the method with which Dynamo logs it.

Dynamo has no callback for breaks, and its own list lacks those that make it skip a function. No
upstream issue was found. The patch stays from the first report until the process ends.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import graph_break_reasons

from ..reporting import frames_of

# Dynamo's message, the user's frames, and whether the whole function then runs in eager.
BreakListener = Callable[[str, Sequence[FrameSummary], bool], None]


def listen_for_breaks(listener: BreakListener) -> None:
    """Call ``listener`` at each graph break from here on, and with those that Dynamo remembers."""
    for earlier in graph_break_reasons:
        listener(earlier.reason, earlier.user_stack, False)
    log = InstructionTranslatorBase.log_graph_break

    @functools.wraps(log)
    def log_and_tell(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            listener(str(exc), frames_of(exc), reason.startswith("Failed to handle graph break"))
        log(self, code_options, reason, exc)

    InstructionTranslatorBase.log_graph_break = log_and_tell  # type: ignore[method-assign]
