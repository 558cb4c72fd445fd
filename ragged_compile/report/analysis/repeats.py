"""Find the layers of a model in a flat list of ops: stretches that repeat back to back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

# A fold that hides fewer items than this is more of a distraction than a help.
MIN_HIDDEN = 24
# How often one op may occur within a block. Bounds the search on graphs without repeats.
MAX_OCCURRENCES = 64


class Repeat(NamedTuple):
    start: int
    period: int
    copies: int

    @property
    def hidden(self) -> range:
        """Every copy but the first."""
        return range(self.start + self.period, self.start + self.period * self.copies)


def _candidates(items: Sequence[Hashable]) -> Iterator[Repeat]:
    later: dict[Hashable, list[int]] = defaultdict(list)
    for place in reversed(range(len(items))):
        later[items[place]].append(place)
    for start, item in enumerate(items):
        later[item].pop()
        for other in later[item][-MAX_OCCURRENCES:]:
            if start and items[start - 1] == items[other - 1]:
                continue  # The same run, found one place earlier.
            length = 1
            while other + length < len(items) and items[start + length] == items[other + length]:
                length += 1
            yield Repeat(start, other - start, 1 + length // (other - start))


def find_repeats(items: Sequence[Hashable], offset: int = 0) -> list[Repeat]:
    """The repeat that hides most, and then those in what is left on either side of it."""
    best = max(_candidates(items), key=lambda r: (len(r.hidden), -r.period), default=None)
    if best is None or len(best.hidden) < MIN_HIDDEN:
        return []
    return [
        *find_repeats(items[: best.start], offset),
        best._replace(start=offset + best.start),
        *find_repeats(items[best.hidden.stop :], offset + best.hidden.stop),
    ]
