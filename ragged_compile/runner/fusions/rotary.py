"""``x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin`` in one pass."""

from __future__ import annotations

import torch
from torch.fx import Node

from ragged_compile.ops import ROTARY
from ragged_compile.rewrite import Editor
from ragged_compile.rewrite.match import calls, fake_value, rank, same_sizes, shape

from .halves import halves_of
from .patterns import ADD, MUL, is_undisturbed, match, memory_order, replace, spans

aten = torch.ops.aten


def fuse_rotary(editor: Editor, node: Node) -> None:
    found = match((ADD, (MUL, "a", "b"), (MUL, "c", "d")), node)
    if found is None:
        return
    a, b, c, d = (found.named[name] for name in "abcd")
    for turned, sin, *others in ((a, b, c, d), (b, a, c, d), (c, d, a, b), (d, c, a, b)):
        x, region = _match_turn(turned)
        if x is None or x not in others:
            continue
        operands = [x, others[others[0] is x], sin]
        order = memory_order(node)
        if (
            all(spans(given, node) for given in (*operands, node))
            and same_sizes(shape(x), shape(node))
            and order[-1] == rank(node) - 1
            and is_undisturbed(editor, (*found.region, *region))
        ):
            with editor.before(node):
                rotated = _emit(editor, operands, order, fake_value(node).dtype)
            return replace(editor, node, rotated)


def _match_turn(node: Node) -> tuple[Node | None, tuple[Node, ...]]:
    """The ``x`` of which the node is ``[-b, a]``, and the calls in between."""
    found = match(((aten.cat.default,), "parts", "dim"), node)
    if found is None or found.named["dim"] not in (-1, rank(node) - 1):
        return None, ()
    parts = found.named["parts"]
    if len(parts) != 2 or not calls(parts[0], (aten.neg.default,)):
        return None, ()
    x, region = halves_of(parts[1], parts[0].args[0])
    return x, (node, parts[0], *region)


def _emit(editor: Editor, operands: list[Node], order: list[int], dtype: torch.dtype) -> Node:
    """The kernel's result is contiguous, so it runs on the dimensions in eager's order."""
    if fake_value(operands[0]).dtype != dtype:
        operands[0] = editor.emit(aten.to.dtype, operands[0], dtype)
    if order == sorted(order):
        return editor.emit(ROTARY, *operands)
    permuted = []
    for given in operands:
        while rank(given) < len(order):
            given = editor.emit(aten.unsqueeze.default, given, 0)
        permuted.append(editor.emit(aten.permute.default, given, order))
    back = [order.index(dim) for dim in range(len(order))]
    return editor.emit(aten.permute.default, editor.emit(ROTARY, *permuted), back)
