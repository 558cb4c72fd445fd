"""Read each size once, and from the first tensor that has it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from .._torch.shapes import expression
from ..rewrite import Editor
from ..rewrite.match import fake_value, is_tensor, operand, shape

aten = torch.ops.aten


def share_sizes(editor: Editor) -> None:
    """A value that is kept only to be measured could not be fused away."""
    known: dict[Any, Node] = {}
    holders: dict[Any, tuple[Node, int]] = {}
    for node in list(editor.graph.nodes):
        if is_tensor(node):
            for dim, size in enumerate(shape(node)):
                if isinstance(size, torch.SymInt):
                    holders.setdefault(expression(size), (node, dim))
        elif isinstance(fake_value(node), torch.SymInt):
            size = expression(fake_value(node))
            first = known.setdefault(size, node)
            # What is assumed of a data-dependent size has to be checked on the tensor itself.
            if node.target is aten.sym_size.int and "unbacked_bindings" not in operand(node).meta:
                if first is node:
                    node.args = holders.get(size, node.args)
                else:
                    editor.redirect(node, first, node.users)
    editor.erase_unread(*editor.graph.nodes)
