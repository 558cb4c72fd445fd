"""The order in which prompts run, so that what two begin with is computed once."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

# A shorter prefix saves less than a forward pass of its own costs.
LEAST_SHARED = 16


class Run(NamedTuple):
    sequence: int
    known: int = 0  # how many of its tokens have pages already
    source: int | None = None  # the sequence that has them, unless the prefix cache does
    wave: int = 0  # it runs after the waves before


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))


def sharing_runs(prompts: Sequence[list[int]], stored: Sequence[int], needed: int) -> list[Run]:
    """``stored`` tokens of each are in the prefix cache. Its last ``needed`` must be computed."""
    runs: dict[int, Run] = {}
    source = None
    for at in sorted(range(len(prompts)), key=prompts.__getitem__):
        common = 0 if source is None else common_length(prompts[source], prompts[at])
        known = min(common, len(prompts[at]) - needed)
        if source is None or known < stored[at] + LEAST_SHARED:
            runs[at] = Run(at, stored[at])
        else:
            while (earlier := runs[source]).source is not None and earlier.known >= known:
                source = earlier.source
            runs[at] = Run(at, known, source, runs[source].wave + 1)
        source = at
    return list(runs.values())


def batches(runs: Sequence[Run], paddings: Sequence[int]) -> list[list[Run]]:
    """Those that have as many tokens behind them and ahead run together, with no mask."""
    found: dict[tuple[int, int, int], list[Run]] = {}
    for run in runs:
        found.setdefault((run.wave, paddings[run.sequence], run.known), []).append(run)
    return [found[key] for key in sorted(found)]
