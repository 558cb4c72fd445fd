"""Attention over a `PagedCache` reads the pages in place.

attention(q, views(read(pages, table)), views(read(pages, table)), mask)
-> attention(q, pages, pages, key_rows=table, mask)

Tracing a `PagedCache` leaves its gathers and appends as ops on the page table, and a dense copy of
the whole cache wherever the model reads it. This pass removes those copies, or says why not.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import CASTS, MATMULS, overloads
from ragged_compile.ops.paged import ATTEND, KEEP, READ, WRITE, attend_to_pages
from ragged_compile.rewrite import Editor, Refusal, Replacement, apply
from ragged_compile.rewrite.match import (
    calls,
    data_users,
    fake_value,
    input_name,
    is_one,
    is_tensor,
    needs_grad,
    op_name,
    operand,
    shape,
)
from ragged_compile.rewrite.match.attention import Attention, match_attention
from ragged_compile.rewrite.match.lazy_view import Step, View, run_steps, with_later_views

from .strides import VIEWS, as_page_view, follow, read_behind

aten = torch.ops.aten

_GATHERS = frozenset(overloads("index_select index.Tensor"))
_PRODUCTS = MATMULS | frozenset(overloads("einsum baddbmm"))
# How far past the first product a refusal looks for the rest of a written-out attention.
_LONGEST_ATTENTION = 24


def read_pages_in_place(editor: Editor) -> None:
    if not any(node.target in (READ, KEEP) for node in editor.graph.nodes):
        return
    _report_tables(editor)
    _rebuild_sizes(editor)
    apply(editor, _attend_in_place)
    _report_copies(editor)


def _report_tables(editor: Editor) -> None:
    for node in editor.graph.nodes:
        if node.target is WRITE:
            editor.fired(node, "the append writes only the new tokens")
        elif node.target is KEEP and calls(operand(node, 1), _GATHERS):
            editor.fired(node, "the gather moves the page table, and no keys or values")


def _rebuild_sizes(editor: Editor) -> None:
    """What the graph takes from the shape of a dense copy, it can take from the table's."""
    for node in list(editor.graph.nodes):
        if not is_tensor(node) or read_behind(node) is None:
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
    if call is None:
        return None
    key_read, value_read = read_behind(call.key), read_behind(call.value)
    if key_read is None and value_read is None:
        return None
    if key_read is None or value_read is None:
        changed = call.key if key_read is None else call.value
        raise Refusal(
            f"only one of the keys and the values comes straight from pages, and {changed.name} "
            "does not",
            "Page both, and store them as attention reads them.",
        )
    _check_call(call, node)
    *batch, queries, width = shape(node)
    views = [as_page_view(follow(given), batch) for given in (call.key, call.value)]
    keys, values = [*key_read.args, views[0].flatten()], [*value_read.args, views[1].flatten()]
    if (keys[1] is None) != (values[1] is None):
        raise Refusal("only one of the keys and the values is in a pool that may grow")

    groups = (batch[0], math.prod(batch[1:]))
    query = View(call.query).regroup(batch, groups)
    query = query.expand([*groups, *query.shape[2:]]).permute([0, 2, 1, 3])
    mask, bias = (_over_scores(given, batch, groups) for given in (call.mask, call.bias))
    by_query = (groups[0], queries, groups[1], width)
    result = View(node).then(aten.reshape.default, list(by_query), sizes=by_query)
    last, steps = with_later_views(node, result.permute([0, 2, 1, 3]).reshape(shape(node)))
    attend = partial(_attend, settings=call.settings)
    inputs = (query, keys, values, mask, bias, steps)
    return Replacement(attend, inputs, "attention reads the pages in place", outputs=[last])


def _check_call(call: Attention, node: Node) -> None:
    if len(shape(node)) < 3:
        raise Refusal("this attention has no batch dimension")
    if call.dropout_p > 0:
        raise Refusal("attention over pages has no dropout", "Call eval() on the model.")
    if call.key_batch is not None:
        raise Refusal("attention gathers its keys by key_batch", "Index the PagedCache instead.")
    for name, given in (("mask", call.bias), ("query", call.query)):
        if needs_grad(given):
            raise Refusal(
                f"the {name} {given.name} needs a gradient, which attention over pages lacks",  # type: ignore[union-attr]
                "Decode under torch.no_grad().",
            )


def _over_scores(given: Node | None, batch: Any, groups: Any) -> View | None:
    return None if given is None else View(given).regroup(batch, groups)


def _attend(
    query: View,
    keys: list[Any],
    values: list[Any],
    mask: View | None,
    bias: View | None,
    steps: list[Step],
    settings: dict[str, Any],
) -> Tensor:
    visible, added = (None if view is None else view.build() for view in (mask, bias))
    if keys[1] is not None:
        output = ATTEND(query.build(), *keys[1:], *values[1:], visible, added, *settings.values())
    else:
        pages = (keys[0], *keys[2:], values[0], *values[2:])
        output = attend_to_pages(query.build(), *pages, mask=visible, bias=added, **settings)
    return run_steps(output, steps)


def _report_copies(editor: Editor) -> None:
    explained: set[Node] = set()
    for node in editor.graph.nodes:
        if node in explained or calls(node, VIEWS) or match_attention(node) is not None:
            continue
        copies = [read for read in node.all_input_nodes if read_behind(read) is not None]
        if copies and node in data_users(copies[0]):
            scores = _path_to_next_product(node)
            explained.update(scores)
            refusal = _why_copied(node, copies[0], scores)
            editor.refused(copies[0] if node.op == "output" else node, refusal)


def _why_copied(reader: Node, copy: Node, scores: list[Node]) -> Refusal:
    start = "the cache is copied to a dense tensor"
    if reader.op == "output":
        return Refusal(f"{start}, which the graph returns", "Return the past as cat gives it.")
    if reader.target is aten.cat.default and needs_grad(reader):
        return Refusal(
            f"{start}, as the new tokens need gradients", "Decode under torch.no_grad()."
        )
    if reader.target is aten.cat.default:
        return Refusal(
            f"{start}, as cat joins it along the heads or the width, or to another dtype or pool",
            "Give from_dense the length_dim of this past, and append tokens of its dtype.",
        )
    if calls(reader, CASTS):
        types = f"from {fake_value(copy).dtype} to {fake_value(reader).dtype}"
        return Refusal(f"{start} to be cast {types}", "Store it in the dtype that attention uses.")
    if scores:
        pairs = zip(scores[1:-1], scores)
        steps = [_described(step, given) for step, given in pairs if not calls(step, VIEWS)]
        return Refusal(
            f"{start}, as the attention around it cannot be carried over: its scores go through "
            + ", ".join(steps),
            "Apply each mask and bias before the softmax, and do not keep the probabilities.",
        )
    return Refusal(f"{start} for {_described(reader, copy)}")


def _path_to_next_product(first: Node) -> list[Node]:
    """The nodes of what looks like a written-out attention, from one product to the other."""
    path = [first]
    while calls(first, _PRODUCTS) and len(path) < _LONGEST_ATTENTION:
        following = [user for user in data_users(path[-1]) if is_tensor(user)]
        if not following:
            break
        path.append(min(following))
        if calls(path[-1], _PRODUCTS):
            return path
    return []


def _described(node: Node, main: Node) -> str:
    name = op_name(node)
    others = [
        _origin(read)
        for read in node.all_input_nodes
        if read is not main and is_tensor(read) and not all(map(is_one, shape(read)))
    ]
    return f"{name} with {' and '.join(others)}" if others else name


def _origin(node: Node) -> str:
    """The name of the input that a value is made from, if there is just one."""
    while len(sources := list(filter(is_tensor, node.all_input_nodes))) == 1:
        node = sources[0]
    return input_name(node) if node.op == "placeholder" else node.name
