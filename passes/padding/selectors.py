"""The sets of rows that a reader needs, each worked out at run time from the model's own mask."""

from __future__ import annotations

import math
from dataclasses import dataclass

import sympy
from torch.fx import Node

from .layouts import Layout

# A key whose score is lowered this far gets a weight of exactly 0, provided that some other key's
# is lowered by less than SEEN and that the scores themselves are smaller than SEEN in magnitude.
HIDDEN = -1e8
SEEN = -1e7


@dataclass(frozen=True)
class Flagged:
    """The rows in which ``flags``, broadcast to ``shape``, has an element other than ``unread``."""

    flags: Node
    unread: int
    layout: Layout
    shape: tuple[sympy.Expr, ...]
    order: tuple[int | None, ...] | None = None  # the dimension of flags behind each of shape's


@dataclass(frozen=True)
class Position:
    """One row of each sequence. ``index`` is a number, or a tensor that varies only by sequence."""

    index: int | Node
    batch_dim: int | None = None


@dataclass(frozen=True)
class Picked:
    """The rows that an indexing op takes from its first operand."""

    reader: Node
    layout: Layout


@dataclass(frozen=True)
class Sliced:
    """The rows behind those that are needed of a slice along the length."""

    reader: Node


@dataclass(frozen=True)
class Keys:
    """The keys that some query can see."""

    mask: Node | None
    biases: tuple[Node, ...]
    fill: float
    rank: int

    @property
    def is_causal_only(self) -> bool:
        return self.mask is None and not self.biases

    @property
    def can_starve(self) -> bool:
        """Whether a query that sees no key averages all the values, those of pads included."""
        return bool(self.biases) or (self.mask is not None and self.fill != -math.inf)


Atom = Flagged | Position | Picked | Sliced | Keys

# A union of atoms, in the order found so that the graph is the same in every process.
Need = dict[Atom, None]
