"""Attention over a `PagedCache` reads the pages in place.

attention(q, views(read(pages, table)), views(read(pages, table)), mask)
-> attention(q, pages, pages, key_rows=table, mask)

Tracing a `PagedCache` leaves its gathers and appends as ops on the page table, and a dense copy of
the whole cache wherever the model reads it. This pass removes those copies, or says why not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import overloads
from ragged_compile.ops.paged import KEEP, READ, WRITE, PagedOperand, paged_attention
from ragged_compile.rewrite import Editor, Refusal, Replacement, apply
from ragged_compile.rewrite.match import (
    calls,
    data_users,
    fake_value,
    is_tensor,
    needs_grad,
    op_name,
    operand,
    rank,
)
from ragged_compile.rewrite.match.attention import Attention, match_attention
from ragged_compile.rewrite.match.grouped_attention import Groups, replace_attention
from ragged_compile.rewrite.match.products import Scale, scaled

from .dense_copies import report_copies
from .page_view import is_from_pages, match_pages

aten = torch.ops.aten

_GATHERS = frozenset(overloads("index_select index.Tensor"))


def read_pages_in_place(editor: Editor) -> None:
    if not any(node.target in (READ, KEEP) for node in editor.graph.nodes):
        return
    _report_tables(editor)
    _rebuild_sizes(editor)
    apply(editor, _attend_in_place)
    report_copies(editor)


def _report_tables(editor: Editor) -> None:
    for node in editor.graph.nodes:
        if node.target is WRITE:
            editor.fired(node, "the append writes only the new tokens")
        elif node.target is KEEP and calls(operand(node, 1), _GATHERS):
            editor.fired(node, "the gather moves the page table, and no keys or values")


def _rebuild_sizes(editor: Editor) -> None:
    """What the graph takes from the shape of a dense copy, it can take from the table's."""
    for node in list(editor.graph.nodes):
        if not is_tensor(node) or not is_from_pages(node):
            continue
        for user in sorted(set(node.users) - set(data_users(node))):
            with editor.before(user):
                if isinstance(fake_value(user), Tensor):
                    like = fake_value(node)
                    layout = (list(like.shape), list(like.stride()))
                    keywords = {"dtype": like.dtype, "device": like.device}
                    stand_in = editor.emit(aten.empty_strided.default, *layout, **keywords)
                    user.replace_input_with(node, stand_in)
                else:
                    user.replace_all_uses_with(editor.trace(lambda size: size, fake_value(user)))
                    editor.erase_unread(user)


def _attend_in_place(node: Node) -> Replacement | None:
    """attention(q, read(keys), read(values)) -> attention over the pages"""
    call = match_attention(node)
    if call is None or not (is_from_pages(call.key) or is_from_pages(call.value)):
        return None
    _check_call(call, node)
    keys, key_scales = match_pages(call.key, node)
    values, value_scales = match_pages(call.value, node)
    if (keys.handle is None) != (values.handle is None):
        raise Refusal("only one of the keys and the values is in a pool that may grow")
    operands = (keys, values, key_scales, value_scales)
    message = "attention reads the pages in place"
    return replace_attention(
        node, call, Groups.of(node), _attend, operands, message, length_first=True
    )


def _check_call(call: Attention, node: Node) -> None:
    for given in (call.key, call.value):
        if not is_from_pages(given):
            raise Refusal(
                "only one of the keys and the values comes straight from pages, as the "
                f"{'keys' if given is call.key else 'values'} go through {op_name(given)}",
                "Page both, and store them as attention reads them.",
            )
    if rank(node) < 3:
        raise Refusal("this attention has no batch dimension")
    if call.dropout_p != 0:
        raise Refusal("attention over pages has no dropout", "Call eval() on the model.")
    if call.key_batch is not None:
        raise Refusal("attention gathers its keys by key_batch", "Index the PagedCache instead.")
    if learned := next(filter(needs_grad, node.all_input_nodes), None):
        raise Refusal(
            f"{learned.name} needs a gradient, which attention over pages lacks",
            "Decode under torch.no_grad().",
        )


def _attend(
    query: Tensor,
    keys: PagedOperand,
    values: PagedOperand,
    key_scales: Sequence[Scale],
    value_scales: Sequence[Scale],
    **keywords: Any,
) -> Tensor:
    """Pages cannot be scaled, so the query takes the keys' scales, and the result the values'."""
    output = paged_attention(scaled(query, key_scales), keys, values, **keywords)
    return scaled(output, value_scales)
