"""When a score is lowered so far that a softmax gives it a weight of exactly 0."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.rewrite.match import fill_value

aten = torch.ops.aten

# A fill of this or less is surely meant as a mask.
WEAKEST_FILL = -1e3


class Thresholds(NamedTuple):
    """A score lowered by ``hidden`` has no weight, if another is lowered by less than ``seen``."""

    hidden: Any
    seen: float


# These take the scores themselves to be smaller than 1e7 in magnitude.
STRONG = Thresholds(-1e8, -1e7)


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


def lowest_fill(terms: Iterable[Node]) -> float:
    """The largest constant that went into these biases, negated. For costs, never for legality."""
    return min((-abs(number) for number in _constants_behind(terms)), default=0)


def _constants_behind(nodes: Iterable[Node]) -> Iterator[float]:
    pending = list(nodes)
    seen = set(pending)
    while pending:
        step = pending.pop()
        for given in (step, *step.args) if step.op == "call_function" else ():
            if step.target is not aten.slice.Tensor and (number := fill_value(given)) is not None:
                yield number
        fresh = [given for given in step.all_input_nodes if given not in seen]
        seen.update(fresh)
        pending += fresh
