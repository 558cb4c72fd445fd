"""Matching a formula in the graph, and putting one call in its place."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ragged_compile.aten import overloads
from ragged_compile.rewrite import Editor, hint
from ragged_compile.rewrite.match import (
    calls,
    constant_scalar,
    fake_value,
    is_one,
    is_tensor,
    same_sizes,
    shape,
)

aten = torch.ops.aten

ADD = frozenset(overloads("add.Tensor add.Scalar"))
MUL = frozenset(overloads("mul.Tensor mul.Scalar"))
POW = (aten.pow.Tensor_Scalar,)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_HIGHEST_RANK = 4


class Match(NamedTuple):
    named: dict[str, Any]
    region: tuple[Node, ...]  # the calls of the formula


def match(pattern: Any, given: Any, found: Match | None = None) -> Match | None:
    """A pattern is a name for any argument, a number, or ``(ops, *patterns of the operands)``."""
    found = found or Match({}, ())
    if isinstance(pattern, str):
        is_same = found.named.get(pattern, given) is given
        return Match({**found.named, pattern: given}, found.region) if is_same else None
    if not isinstance(pattern, tuple):
        number = constant_scalar(given)
        return found if number is not None and math.isclose(number, pattern, rel_tol=1e-7) else None
    ops, *operands = pattern
    if not calls(given, ops) or given.kwargs or len(given.args) != len(operands):
        return None
    for order in (given.args, given.args[::-1]) if ops in (ADD, MUL) else (given.args,):
        attempt: Match | None = Match(found.named, (*found.region, given))
        for inner, argument in zip(operands, order):
            attempt = attempt and match(inner, argument, attempt)
        if attempt:
            return attempt
    return None


def has_rows(given: Any) -> bool:
    """Whether the fused kernels read this operand where it lies."""
    if not is_tensor(given) or not 0 < (tensor := fake_value(given)).dim() <= _HIGHEST_RANK:
        return False
    return tensor.dtype in _FLOATS and is_one(tensor.stride(-1))


def spans(given: Any, whole: Node) -> bool:
    """Whether an operand that broadcasts to ``whole`` has rows of its width."""
    return has_rows(given) and same_sizes(shape(given)[-1:], shape(whole)[-1:])


def memory_order(node: Node) -> list[int]:
    """The dimensions of a dense tensor, from the outermost in memory. Those of size 1 stay put."""
    tensor = fake_value(node)
    dims = [dim for dim, size in enumerate(tensor.shape) if not is_one(size)]
    moved = iter(sorted(dims, key=lambda dim: -hint(tensor.stride(dim))))
    return [next(moved) if dim in dims else dim for dim in range(tensor.dim())]


def is_row_major(node: Node) -> bool:
    order = memory_order(node)
    return order == sorted(order)


def is_undisturbed(editor: Editor, region: Collection[Node]) -> bool:
    """Whether the region may read all its operands at its last node."""
    first, last = min(region), max(region)
    values = (value for node in region for value in (node, *node.all_input_nodes))
    return not any(editor.effects.write_between(value, first, last) for value in values)


def replace(editor: Editor, old: Node, new: Node, users: Iterable[Node] | None = None) -> None:
    editor.effects.merge(old, new)
    editor.redirect(old, new, old.users if users is None else users)
    editor.erase_unread(old)
