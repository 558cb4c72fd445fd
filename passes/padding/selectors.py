"""The sets of rows that can be live, each worked out at run time from the model's own tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch.fx import Node

from .layouts import Layout, Sizes

# A key whose score is lowered this far gets a weight of exactly 0, provided that some other key's
# is lowered by less than SEEN and that the scores themselves are smaller than SEEN in magnitude.
HIDDEN = -1e8
SEEN = -1e7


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
class SlicedRows:
    """The source rows of whichever rows of a slice along the length are live."""

    user: Node


@dataclass(frozen=True)
class VisibleKeys:
    """The keys that some query can see."""

    mask: Node | None
    biases: tuple[Node, ...]
    fill: float
    rank: int

    @property
    def is_causal_only(self) -> bool:
        return self.mask is None and not self.biases

    @property
    def may_be_fully_masked(self) -> bool:
        """Whether a query that sees no key averages all the values, those of pads included."""
        return bool(self.biases) or (self.mask is not None and self.fill != -math.inf)


RowSelector = MaskedRows | Position | IndexedRows | SlicedRows | VisibleKeys

# A union of selectors, in the order found so that the graph is the same in every process.
LiveRows = dict[RowSelector, None]
