"""The sets of rows that can be live, each worked out at run time from the model's own tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch.fx import Node

from .layouts import Layout, Sizes


@dataclass(frozen=True)
class AllRows:
    """For a value that is packed only so that its equal rows can be shared."""


@dataclass(frozen=True)
class MaskedRows:
    """The rows in which ``mask``, broadcast to ``shape``, has an element other than ``unread``."""

    mask: Node
    unread: int
    layout: Layout
    shape: Sizes
    order: tuple[int | None, ...] | None = None  # the mask's dimension behind each of shape's


@dataclass(frozen=True)
class Position:
    """One row of each sequence. ``index`` is a number, or a tensor that varies only by sequence."""

    index: int | Node
    batch_dim: int | None = None


@dataclass(frozen=True)
class IndexedRows:
    """The rows that an indexing op takes from its first operand."""

    user: Node
    layout: Layout


@dataclass(frozen=True)
class ShiftedRows:
    """The rows of ``operand`` behind those that are computed of an op along the length."""

    user: Node
    operand: Node


@dataclass(frozen=True)
class SameRows:
    """The rows that are computed of a value in a later region."""

    user: Node


@dataclass(frozen=True)
class Step:
    """One position, in the sequences for which any of these masks is not its ``unread`` value."""

    index: int
    masks: tuple[MaskedRows, ...]  # each over the batch alone


@dataclass(frozen=True, eq=False)
class Loop:
    """All the steps at which a loop over time reads one value."""

    steps: tuple[Step, ...]


@dataclass(frozen=True)
class VisibleKeys:
    """The keys that some query can see."""

    mask: Node | None
    biases: tuple[Node, ...]
    fill: float
    rank: int
    marks_padding: bool  # as against a pattern, such as a triangle, that all sequences share
    is_bounded: bool = False  # whether a bound on the scores proves that hidden keys get no weight
    follows_queries: bool = False  # whether it pays to count only what the live queries see

    @property
    def is_causal_only(self) -> bool:
        return self.mask is None and not self.biases

    @property
    def may_be_fully_masked(self) -> bool:
        """Whether a query that sees no key averages all the values, those of pads included."""
        return bool(self.biases) or (self.mask is not None and self.fill != -math.inf)


RowSelector = (
    AllRows | MaskedRows | Position | IndexedRows | ShiftedRows | SameRows | Loop | VisibleKeys
)

# A union of selectors, in the order found so that the graph is the same in every process.
LiveRows = dict[RowSelector, None]
