"""A mask that is applied to attention's probabilities, after the softmax."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import CASTS, COPIES, MASKED_FILLS, WHERES

from ..remarks import Refusal
from . import calls, constant_scalar, fake_value, is_one, is_tensor, operand, same_sizes, shape
from .mask_structure import NEGATIONS

aten = torch.ops.aten


class Weighing(NamedTuple):
    """The mask, moved to the rows of the result if it is ``by_query``, and else to the values."""

    mask: Any
    hides: bool
    multiplies: bool
    by_query: bool

    def apply(self, mask: Tensor, rows: Tensor) -> Tensor:
        if self.multiplies:
            return (rows * mask).to(rows.dtype)
        return rows.masked_fill(mask if self.hides else ~mask, 0)


class LaterMask(NamedTuple):
    node: Node
    probabilities: Node
    mask: Node
    hides: bool  # whether True marks the probabilities that become 0
    multiplies: bool  # which keeps a NaN, where a fill removes it

    def hides_as(self, condition: Node, hides: bool) -> bool:
        """Whether it is 0 or 1, and hides just what this bool condition does."""
        is_flag = _flags(self.mask, self.hides, through_tests=False)[0]
        same = _flags(self.mask, self.hides) == _flags(condition, hides)
        return same and fake_value(is_flag).dtype == torch.bool

    def moved(self, view: Any) -> Weighing:
        *_, queries, keys = (1, 1, *shape(self.mask))
        if not (is_one(keys) or (is_one(queries) and self.multiplies)):
            raise Refusal(
                "the probabilities are masked otherwise than the scores", "Use one mask for both."
            )
        return Weighing(view, self.hides, self.multiplies, is_one(keys))


def _flags(mask: Node, hides: bool, through_tests: bool = True) -> tuple[Node, bool]:
    """The tensor behind casts and negations, and whether its nonzero elements hide."""
    while mask.op == "call_function" and is_tensor(mask.args[0] if mask.args else None):
        is_of_flags = fake_value(operand(mask)).dtype == torch.bool
        is_test = through_tests and calls(mask, (aten.eq.Scalar, aten.ne.Scalar))
        if (is_test and mask.args[1] == 0) or (calls(mask, NEGATIONS) and is_of_flags):
            hides = hides if mask.target is aten.ne.Scalar else not hides
        elif not (calls(mask, COPIES) or (calls(mask, CASTS) and is_of_flags)):
            break
        mask = operand(mask)
    return mask, hides


def match_later_mask(node: Node) -> LaterMask | None:
    given: Any = node.args
    if calls(node, MASKED_FILLS) and constant_scalar(given[2]) == 0:
        found = LaterMask(node, given[0], given[1], True, False)
    elif calls(node, WHERES) and 0 in (constant_scalar(given[1]), constant_scalar(given[2])):
        hides = constant_scalar(given[1]) == 0
        found = LaterMask(node, given[1 + hides], given[0], hides, False)
    elif calls(node, (aten.mul.Tensor,)) and all(map(is_tensor, given)):
        is_first = (
            same_sizes(shape(given[0]), shape(node)) and fake_value(given[0]).is_floating_point()
        )
        probabilities, mask = given if is_first else given[::-1]
        found = LaterMask(node, probabilities, mask, False, True)
    else:
        return None
    is_whole = is_tensor(found.probabilities) and same_sizes(
        shape(found.probabilities), shape(node)
    )
    return found if is_whole else None
