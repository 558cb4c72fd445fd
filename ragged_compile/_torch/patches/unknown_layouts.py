"""Let Inductor lay out and reshape a tensor that has a data-dependent size.

Packed heads meet two faults, for which no upstream issue was found. With one head, a tensor also
counts as channels-last, and Inductor asks for its strides as numbers. And in a reshape such as
``[4, rows]`` to ``[2, 2 * rows]``, it takes the overlapping sizes for equal.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import ir
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

# Only the order of the strides counts, and any order is right.
_MANY_ROWS = sympy.Integer(8192)


def _boundaries(sizes: Sequence[Any]) -> set[Any]:
    """The strides of a contiguous tensor, as far as they depend on data."""
    products = itertools.accumulate(map(sympy.sympify, reversed(sizes)), operator.mul)
    return set(filter(free_unbacked_symbols, products))


def allow_unknown_layouts() -> None:
    same_ordered, reshape = ir.FlexibleLayout.same_ordered, ir.View.dynamic_reshape_indexer

    @functools.wraps(same_ordered)
    def ordered_for_many_rows(sizes: Any, stride: Any) -> Any:
        stride = [sympy.sympify(step) for step in stride]
        rows = dict.fromkeys(free_unbacked_symbols(stride), _MANY_ROWS)
        return same_ordered(sizes, [step.xreplace(rows) for step in stride])

    @functools.wraps(reshape)
    def reshape_by_flattening(old: Any, new: Any, dense_dim: int | None = None) -> Any:
        before, after = _boundaries(old), _boundaries(new)
        if before <= after or after <= before:
            return reshape(old, new, dense_dim)
        flat = [sympy.prod(old)]
        return ir.fuse_reindexing(reshape(old, flat), reshape(flat, new))

    layout: Any = ir.FlexibleLayout
    view: Any = ir.View
    layout.same_ordered = staticmethod(ordered_for_many_rows)
    view.dynamic_reshape_indexer = staticmethod(reshape_by_flattening)
