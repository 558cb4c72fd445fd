"""Our public ops choose their raw op in Python. A program makes that choice once."""

from __future__ import annotations

import torch
from torch.fx import Node

from .._torch.graphs import arguments
from ..ops.attention_call import CALL_DEFAULTS, OPERANDS
from ..ops.library import EXPANSIONS
from ..ops.scoring import SETTINGS, without_none
from ..rewrite import Editor

ragged = torch.ops.ragged


def expand_public_ops(editor: Editor) -> None:
    while public := [node for node in editor.graph.nodes if node.target in EXPANSIONS]:
        for node in public:
            _expand(editor, node)


def _expand(editor: Editor, node: Node) -> None:
    op, named = node.target, arguments(node)
    # Each layer has these two, and tracing them would take a good part of the compile.
    if op is ragged.linear.default:
        node.target, node.args, node.kwargs = ragged._linear.default, tuple(named.values()), {}
    elif op is ragged.attention.default and not named["dropout_p"]:
        given = CALL_DEFAULTS | without_none(named)
        ordered = tuple(given[name] for name in (*OPERANDS, *SETTINGS))
        node.target, node.args, node.kwargs = ragged._attention.default, ordered, {}
    else:
        with editor.before(node), torch.no_grad():
            expanded = editor.trace(
                lambda args, kwargs: EXPANSIONS[op](*args, **kwargs), node.args, node.kwargs
            )
        node.replace_all_uses_with(expanded)
        editor.graph.erase_node(node)
