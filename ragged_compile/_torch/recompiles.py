"""What Dynamo has compiled, and for which function and call."""

from __future__ import annotations

import re
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from torch._dynamo import eval_frame
from torch._dynamo.exc import FailOnRecompileLimitHit as FailOnRecompileLimitHit
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.utils import counters

_RESUMED = re.compile(rf"{TORCH_DYNAMO_RESUME_IN_PREFIX}_(.+)_at_(\d+)")


class Origin(NamedTuple):
    function: str
    file: str
    line: int


def origin_of(code: CodeType) -> Origin:
    """The user's own function and line, also for the rest of a function after a graph break."""
    if resumed := _RESUMED.fullmatch(code.co_name):
        return Origin(resumed[1], code.co_filename, int(resumed[2]))
    return Origin(code.co_name, code.co_filename, code.co_firstlineno)


def graphs_compiled() -> int:
    """Count the graphs that any backend has returned in this process."""
    return counters["stats"]["unique_graphs"]


def outermost_compiled_call() -> FrameType | None:
    """Find the frame of the ``torch.compile`` wrapper that the user's code called."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "compile_wrapper" and code.co_filename == eval_frame.__file__:
            found = frame
        frame = frame.f_back
    return found
