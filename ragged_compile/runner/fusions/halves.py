"""Two values that are the halves of one tensor's last dimension."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from ragged_compile.aten import SPLITS
from ragged_compile.rewrite import arguments, provably
from ragged_compile.rewrite.match import calls, operand, rank, same_sizes, shape, size_of

aten = torch.ops.aten


def halves_of(first: Node, second: Node) -> tuple[Node | None, tuple[Node, ...]]:
    """The tensor that they make up in this order, and the calls that take it apart."""
    whole, region = _part_of(first, 0)
    other, more = _part_of(second, 1)
    return whole if whole is other else None, (*region, *more)


def _part_of(part: Node, place: int) -> tuple[Node | None, tuple[Node, ...]]:
    if calls(part, (operator.getitem,)) and calls(split := operand(part), SPLITS):
        whole = operand(split)
        # A part that is half as wide as the whole was cut from its last dimension.
        is_placed = part.args[1] == place and len(split.meta["val"]) == 2
        return whole if is_placed and _is_half(part, whole) else None, (split, part)
    if calls(part, (aten.slice.Tensor,)) and _is_half(part, whole := operand(part)):
        named = arguments(part)
        start = 0 if named["start"] is None else size_of(named["start"])
        is_placed = provably(start == place * shape(part)[-1])
        return whole if is_placed and named["step"] == 1 else None, (part,)
    return None, ()


def _is_half(part: Node, whole: Node) -> bool:
    if rank(part) == 0 or not provably(shape(part)[-1] > 0):
        return False
    return same_sizes((*shape(part)[:-1], 2 * shape(part)[-1]), shape(whole))
