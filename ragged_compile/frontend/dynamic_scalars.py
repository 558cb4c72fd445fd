"""Keep numbers that vary between calls from causing a recompile each time.

Making every int on a module symbolic would also catch head counts and sizes, which makes tracing
several times slower and robs kernels of their constant widths. So numbers start as constants, and
only those that are seen to change become symbols.
"""

from __future__ import annotations

from .._torch.compiler import Retrace
from .._torch.settings import constants_compiled_in, make_symbolic


class ScalarTracker:
    """The values that each number has been compiled in with, by function and source."""

    def __init__(self) -> None:
        self._values: dict[tuple[tuple[str, int], str], set[float]] = {}

    def restart_if_varying(self) -> None:
        """Have Dynamo trace again if it took for a constant a number that changes."""
        varying = []
        for constant in constants_compiled_in():
            seen = self._values.setdefault((constant.code, constant.source), set())
            seen.add(constant.number)
            if len(seen) > 1 or constant.is_assigned:
                varying.append(constant)
        if make_symbolic(varying):
            raise Retrace
