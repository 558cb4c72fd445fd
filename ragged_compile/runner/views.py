"""Fold a chain of views of a kernel's result into one ``as_strided``.

Only our own kernels promise where their result lies in memory. The strides of each view are worked
out from there, since a node's fake value keeps those that it had before the passes ran.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ..aten import RESHAPES, SPLITS
from ..ops import NORM, ROTARY
from ..rewrite import Editor, Size, arguments, provably
from ..rewrite.match import (
    calls,
    fake_value,
    is_one,
    is_tensor,
    operand,
    permutation,
    same_sizes,
    shape,
    size_of,
)

aten, ragged = torch.ops.aten, torch.ops.ragged

_KERNELS = (ragged._linear.default, ragged._attention.default, ROTARY)


class _View(NamedTuple):
    base: Node
    strides: Sequence[Size]
    offset: Size = 0


def fold_views(editor: Editor) -> None:
    views: dict[Node, _View] = {}
    for node in filter(is_tensor, editor.graph.nodes):
        source = _source(node)
        if calls(node, _KERNELS) or calls(source, (NORM,)):
            # The caller could tell the folded view from the chain, as could a write's checks.
            if not (editor.effects.escapes(node) or editor.effects.writes(node)):
                views[node] = _View(node, _contiguous(shape(node)))
        elif source in views and (view := _follow(node, shape(source), views[source])):
            views[node] = view
    for node, (base, strides, offset) in views.items():
        users = [user for user in node.users if not _is_folded(user, views)]
        if not users or node is base:
            continue
        if same_sizes((*shape(node), *strides, offset), (*shape(base), *views[base].strides, 0)):
            editor.redirect(node, base, users)
        elif operand(node) is not base:
            with editor.before(node):
                folded = editor.emit(
                    aten.as_strided.default, base, list(shape(node)), list(strides), offset
                )
            editor.redirect(node, folded, users)
    editor.erase_unread(*views)


def _is_folded(node: Node, views: dict[Node, _View]) -> bool:
    if node.target in SPLITS:
        return all(part in views for part in node.users)
    return node in views and views[node].base is not node


def _source(node: Node) -> Node | None:
    """The first operand, and for a part of a split, the tensor that was split."""
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
        return None
    is_part = node.target is operator.getitem and calls(operand(node), SPLITS)
    return operand(operand(node)) if is_part else operand(node)


def _contiguous(sizes: Sequence[Size]) -> list[Size]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def _follow(node: Node, before: Sequence[Size], view: _View) -> _View | None:
    """Where the node's elements lie, if it is a view that can raise no error for any size."""
    base, strides, offset = view
    if "unbacked_bindings" in node.meta:
        return None
    if node.target is aten.alias.default:
        return view
    if (order := permutation(node)) is not None:
        return _View(base, [strides[dim] for dim in order], offset)
    if node.target in RESHAPES:
        found = _reshaped(before, strides, shape(node))
        return None if found is None else _View(base, found, offset)
    if node.target is operator.getitem:
        dim, parts = arguments(operand(node))["dim"], fake_value(operand(node))
        earlier = parts[: node.args[1]]
        is_unbound = len(shape(node)) < len(before)
        start = len(earlier) if is_unbound else sum(part.shape[dim] for part in earlier)
    elif calls(node, (aten.select.int, aten.slice.Tensor)):
        named = arguments(node)
        dim, start = named["dim"], size_of(named.get("index", named.get("start")) or 0)
        if named.get("step", 1) != 1 or not (
            provably(start >= 0) and provably(start < before[dim])
        ):
            return None
    else:
        return None
    kept = list(strides)
    step = kept.pop(dim) if len(shape(node)) < len(before) else kept[dim]
    return _View(base, kept, offset + start * step)


def _reshaped(
    before: Sequence[Size], strides: Sequence[Size], after: Sequence[Size]
) -> list[Size] | None:
    """The strides of a reshape that needs no copy: it merges only evenly spaced dimensions."""
    runs: list[tuple[Size, Size]] = []  # each a count and a stride, innermost first
    for size, stride in reversed(list(zip(before, strides))):
        if runs and provably(stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif not is_one(size):
            runs.append((size, stride))
    found: list[Size] = []
    count, stride = runs.pop(0) if runs else (1, 1)
    taken: Size = 1
    for size in reversed(after):
        if runs and not is_one(size) and provably(taken == count):
            (count, stride), taken = runs.pop(0), 1
        found.append(taken * stride)
        taken = taken * size
    return found[::-1] if not runs and provably(taken == count) else None
