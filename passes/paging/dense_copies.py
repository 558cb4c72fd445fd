"""Say why the graph still makes a dense copy of a paged cache."""

from __future__ import annotations

import torch
from torch.fx import Node

from ragged_compile.aten import MATMULS, SPLITS, overloads
from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.match import (
    calls,
    data_users,
    input_name,
    is_one,
    is_tensor,
    needs_grad,
    op_name,
    shape,
)
from ragged_compile.rewrite.match.attention import match_attention
from ragged_compile.rewrite.match.index_map import is_view_of

from .page_view import is_from_pages

aten = torch.ops.aten

_PRODUCTS = MATMULS | frozenset(overloads("einsum baddbmm"))
# How far past the first product a refusal looks for the rest of a written-out attention.
_LONGEST_ATTENTION = 24


def report_copies(editor: Editor) -> None:
    explained: set[Node] = set()
    for node in editor.graph.nodes:
        # A refused attention call has its own remark, and a view has that of its users.
        if node in explained or match_attention(node) or is_from_pages(node) or calls(node, SPLITS):
            continue
        copies = [read for read in node.all_input_nodes if is_from_pages(read)]
        if copies and node in data_users(copies[0]):
            scores = _path_to_next_product(node)
            explained.update(scores)
            refusal = _why_copied(node, copies[0], scores)
            editor.refused(copies[0] if node.op == "output" else node, refusal)


def _why_copied(user: Node, copy: Node, scores: list[Node]) -> Refusal:
    start = "the cache is copied to a dense tensor"
    if user.op == "output":
        return Refusal(f"{start}, which the graph returns", "Return the past as cat gives it.")
    if user.target is aten.cat.default and needs_grad(user):
        return Refusal(
            f"{start}, as the new tokens need gradients", "Decode under torch.no_grad()."
        )
    if user.target is aten.cat.default:
        return Refusal(
            f"{start}, as cat joins it along the heads or the width, or to another dtype or pool",
            "Give from_dense the length_dim of this past, and append tokens of its dtype.",
        )
    if scores:
        pairs = zip(scores[1:-1], scores)
        steps = [_described(step, given) for step, given in pairs if not is_view_of(step, given)]
        return Refusal(
            f"{start}, as the attention around it cannot be carried over: its scores go through "
            + ", ".join(steps),
            "Apply each mask and bias before the softmax, and do not keep the probabilities.",
        )
    return Refusal(f"{start} for {_described(user, copy)}")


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
