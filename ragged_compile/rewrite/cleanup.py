"""Dead code elimination and common subexpression elimination, which follow each pass."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ..aten import overloads
from .editor import Editor
from .effects import is_pure, is_random

aten = torch.ops.aten

UNINITIALIZED = frozenset(
    overloads("empty.memory_format empty_like empty_strided new_empty new_empty_strided")
)


def dce_and_cse(editor: Editor) -> None:
    """Drop what is unread, and merge calls that must give the same value."""
    effects, graph = editor.effects, editor.graph
    editor.erase_unread(*graph.nodes)
    seen: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or not is_pure(node) or is_random(node):
            continue
        if any(effects.writes(read) for read in (node, *node.all_input_nodes)):
            continue
        # Tracing again would give one symbol to two sizes that are counted from one tensor.
        if any("unbacked_bindings" in user.meta for user in node.users):
            continue
        if node.target is aten.view.default:
            # A pass may change strides, and nothing tells a view of unwritten memory from a copy.
            node.target = aten.reshape.default
        if effects.escapes(node) or node.target in UNINITIALIZED:
            continue
        # repr tells 1 from 1.0 and True, and 0.0 from -0.0.
        given = map_aggregate((node.args, node.kwargs), repr)
        key = (node.target, str(given), node.meta["autocast"], node.meta.get("ac_graph_id"))
        first = seen.setdefault(key, node)
        if first is not node and "unbacked_bindings" not in node.meta:
            effects.merge(first, node)
            node.replace_all_uses_with(first)
            graph.erase_node(node)
