"""``padding="ignore"``: outputs become zeros at masked positions, which then need no computing."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.match import is_tensor
from ragged_compile.rewrite.replace import with_strides_of

from . import pack_ops as build
from .axes import Grids, attention_layout
from .hoisting import Masks
from .layouts import sizes
from .partial_reads import visible_keys
from .selectors import Keys

aten = torch.ops.aten


def zero_masked_outputs(editor: Editor) -> None:
    """A position is masked when no query can see it in the self-attention that leads to it."""
    masks = Masks(editor)
    grids = Grids(editor, masks)
    upstream: dict[Node, dict[Keys, None]] = {}
    by_origin: dict[Node, dict[Keys, None]] = {}
    for node in editor.graph.nodes:
        upstream[node] = {keys: None for given in grids.carried(node) for keys in upstream[given]}
        if keys := _self_attention_keys(node, grids, masks):
            upstream[node][keys] = None
            by_origin.setdefault(grids.origin[node], {})[keys] = None

    output = editor.graph.output_node()
    for result in filter(is_tensor, output.all_input_nodes):
        layout = grids.layouts.get(result)
        if layout is None or result in masks.early or editor.effects.writes(result):
            continue
        # What comes before the first attention, such as the embeddings, takes the later masks.
        found = upstream[result] or by_origin.get(grids.origin[result], {})
        found = {k: None for k in found if sizes(k.mask or k.biases[0])[-1] in (1, layout.grid[1])}
        if not found:
            continue
        with editor.before(output):
            seen = [build.visible_rows(editor, keys, layout.grid) for keys in found]
            real = functools.reduce(functools.partial(editor.emit, aten.logical_or.default), seen)
            masked = editor.emit(
                aten.logical_not.default, build.spread(editor, real, layout, sizes(result))
            )
            zeroed = editor.emit(aten.masked_fill.Scalar, result, masked, 0)
            output.replace_input_with(result, with_strides_of(editor, zeroed, result))
        editor.fired(result, "an output is returned with zeros at masked positions")


def _self_attention_keys(node: Node, grids: Grids, masks: Masks) -> Keys | None:
    call = grids.attention.get(node)
    if call is None or not grids.carried(node):
        return None
    same_rows = grids.origin.get(call.key) is grids.origin[node]
    if not same_rows or grids.layouts[call.key] != attention_layout(node):
        return None
    try:
        keys = visible_keys(node, call, masks)
    except Refusal:
        return None
    return None if keys.is_causal_only else keys
