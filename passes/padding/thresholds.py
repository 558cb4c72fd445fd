"""When a score is lowered so far that a softmax gives it a weight of exactly 0."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from ragged_compile.rewrite.match.fills import HIDING_FILL


class Thresholds(NamedTuple):
    """A score lowered by ``hidden`` has no weight, if another is lowered by less than ``seen``."""

    hidden: Any
    seen: float


# These take the scores themselves to be smaller than 1e7 in magnitude.
STRONG = Thresholds(HIDING_FILL, HIDING_FILL / 10)
# These hold for any scores.
INFINITE = Thresholds(-math.inf, -math.inf)


def thresholds(bound: Tensor | float | None) -> Thresholds:
    """For scores that are no larger in magnitude than ``bound``, if there is one."""
    if bound is None:
        return STRONG
    # Two scores differ by twice the bound at most, and exp(-750) is 0 even in float64.
    # The rest is room for rounding.
    seen = -100.0
    hidden = seen - 750 - 2.2 * bound
    if isinstance(hidden, Tensor):
        hidden = hidden.nan_to_num(STRONG.hidden).clamp(min=STRONG.hidden)
    return Thresholds(hidden, seen)
