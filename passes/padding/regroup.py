"""Give an attention call the batch of the layers around it.

Heads may be stacked on the batch, as in ``[heads * batch, length, width]``. The rows of such a call
are then no rows of the projections before it, until its first dimension is the true batch.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from ragged_compile import ops
from ragged_compile.ops.support import ATTENTION
from ragged_compile.rewrite import Refusal, Replacement
from ragged_compile.rewrite.match import fake_value, is_tensor, rank, shape
from ragged_compile.rewrite.match.attention import match_attention

from .hoisting import is_costly
from .layouts import Axis, Layout, attention_layout, exact_quotient, sizes
from .row_maps import RowMap
from .rules import rule_for

# From a projection to the keys. Keeps the search linear in the size of the graph.
_LONGEST_PATH = 24


def regroup_batch(node: Node) -> Replacement | None:
    """attention(q[H * B], k[H * B], v[H * B]) -> dense_attention(q[B, H], k[B, H], v[B, H])"""
    call = match_attention(node)
    if call is None or call.key_batch is not None or call.has_symbolic_settings or rank(node) < 3:
        return None
    lead = sizes(node)[:-2]
    if any(sizes(given)[:-2] != lead for given in (call.query, call.key, call.value)):
        return None
    layout = _layout_from_projection(call.key) if ATTENTION.is_tuned_for(fake_value(node)) else None
    if layout is None or layout.batch is None or layout == attention_layout(call.key):
        return None
    batch = layout.batch
    outer = math.prod(lead[: batch.dim], start=batch.outer)
    inner = exact_quotient(math.prod(lead), outer * batch.size)
    if batch.dim >= len(lead) or inner is None:
        return None
    operands = (call.query, call.key, call.value, call.mask, call.bias, call.seeds)
    inputs = (operands, [outer, batch.size, inner], list(shape(node)))
    message = "attention takes the batch of the layers around it"
    return Replacement(functools.partial(_attend, **call.settings), inputs, message)


def _attend(operands: list[Any], groups: list[int], result: list[int], **settings: Any) -> Tensor:
    outer, batch, inner = groups

    def regrouped(x: Tensor | None) -> Any:
        if x is None:
            return None
        x = x[(None,) * (2 - x.dim())]
        matrix = x.shape[-2:]
        if all(isinstance(size, int) and size == 1 for size in x.shape[:-2]):
            return x.reshape(1, 1, *matrix)
        x = x.expand(*result[:-2], *matrix).reshape(*groups, *matrix)
        return x.transpose(0, 1).reshape(batch, outer * inner, *matrix)

    query, key, value, mask, bias, seeds = map(regrouped, operands)
    mixed = ops.dense_attention(query, key, value, mask=mask, bias=bias, seeds=seeds, **settings)
    return mixed.unflatten(1, (outer, inner)).transpose(0, 1).reshape(result)


def _layout_from_projection(key: Node) -> Layout | None:
    """Follow the length back to the product that made the keys, and its batch from there."""
    node, layout = key, Layout.along(sizes(key), None, rank(key) - 2)
    path: list[tuple[RowMap, Node]] = []
    while layout and not is_costly(node) and len(path) < _LONGEST_PATH:
        build = rule_for(node).row_map
        try:
            row_map = build(node) if build else None
        except Refusal:
            return None
        found = [(n, row_map.backward(n, layout)) for n in row_map.operands] if row_map else []
        node, layout = next((pair for pair in found if pair[1]), (node, None))
        if row_map:
            path.append((row_map, node))
    if layout is None or not is_costly(node) or match_attention(node) or not is_tensor(node):
        return None
    length, rows = layout.length, sizes(node)[:-1]
    if length.dim >= len(rows):
        return None
    rest = exact_quotient(rows[length.dim], length.outer * length.size)
    others = [Axis(dim, size) for dim, size in enumerate(rows) if dim != length.dim]
    others += [Axis(length.dim, length.outer), Axis(length.dim, rest, length.outer * length.size)]
    others = [axis for axis in others if axis.size != 1]
    layout = Layout(others[0], length) if len(others) == 1 else None
    for row_map, given in reversed(path):
        layout = layout and row_map.forward(given, layout)
    return layout
