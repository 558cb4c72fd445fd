"""Keep numbers that vary between calls from causing a recompile each time.

Making every int on a module symbolic would also catch head counts and sizes, which makes tracing
several times slower and robs kernels of their constant widths. So numbers start as constants, and
only those that are seen to change become symbols.
"""

from __future__ import annotations

from collections.abc import Iterable

from .._torch.compiler import Retrace
from .._torch.settings import Constant, constants_compiled_in, make_symbolic


class ScalarTracker:
    """The values that each number has been compiled in with, by function and source."""

    def __init__(self, *, floats_only: bool = False) -> None:
        """The ints of a model's layers, such as their head counts, differ but never change."""
        self._floats_only = floats_only
        self._values: dict[tuple[tuple[str, int], str], set[float]] = {}
        self.latest: list[Constant] = []  # those of the graph that was traced last

    def note(self, constants: Iterable[Constant]) -> None:
        for constant in constants:
            self._values.setdefault((constant.code, constant.source), set()).add(constant.number)

    def any_varies(self, constants: Iterable[Constant]) -> bool:
        """Whether one of them has been compiled in with another value."""
        return any(self._values.get((c.code, c.source), set()) - {c.number} for c in constants)

    def restart_if_varying(self) -> None:
        """Have Dynamo trace again if it took for a constant a number that changes."""
        self.latest = [
            c for c in constants_compiled_in() if type(c.number) is float or not self._floats_only
        ]
        self.note(self.latest)
        varying = [c for c in self.latest if c.is_assigned or self.any_varies([c])]
        if make_symbolic(varying):
            raise Retrace
