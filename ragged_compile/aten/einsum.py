"""The meaning of an einsum equation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Einsum(NamedTuple):
    """One label for each dimension of each operand, and of the result.

    The dimensions under an ellipsis are labelled "1", "2", ... from the right, as they broadcast.
    """

    operands: tuple[tuple[str, ...], ...]
    result: tuple[str, ...]

    @property
    def has_diagonal(self) -> bool:
        """Whether some operand repeats a label."""
        return any(len(set(labels)) != len(labels) for labels in self.operands)


def parse_einsum(equation: str, ranks: Sequence[int]) -> Einsum:
    """Label the dimensions of a call that ``torch.einsum`` accepts, given its operands' ranks."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [term.partition("...") for term in given.split(",")]
    hidden = [rank - len(head + tail) for (head, _, tail), rank in zip(terms, ranks, strict=True)]
    if not arrow:
        counts = Counter(letter for letter in given if letter.isalpha())
        wanted = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    return Einsum(tuple(map(_labels, terms, hidden)), _labels(wanted.partition("..."), max(hidden)))


def _labels(term: tuple[str, str, str], hidden: int) -> tuple[str, ...]:
    head, ellipsis, tail = term
    numbers = map(str, range(hidden, 0, -1)) if ellipsis else ()
    return (*head, *numbers, *tail)
