"""``padding="ignore"``: outputs become zeros at masked positions, which then need no computing.

A position is masked when no query can see it in any self-attention that leads to the output.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.match import fake_value, is_tensor
from ragged_compile.rewrite.replace import with_strides_of

from .axes import AxisLabels
from .facts import Facts
from .layouts import attention_layout, sizes
from .pack_ops import spread
from .row_masks import RowMasks
from .selectors import VisibleKeys
from .visible_keys import Visibility

aten = torch.ops.aten

# The keys that each self-attention on the way to a value can see. None stands for all of them.
_Upstream = dict[VisibleKeys | None, None]


def zero_masked_outputs(editor: Editor) -> None:
    facts = Facts(editor)
    labels, masks = AxisLabels(editor, facts), RowMasks(editor, facts.variation)
    upstream = _self_attention_upstream(editor, labels, facts)
    output = editor.graph.output_node()
    for result in filter(is_tensor, output.all_input_nodes):
        found = [keys for keys in upstream[result] if keys is not None]
        if not found or None in upstream[result] or editor.effects.writes(result):
            continue
        layout = labels.layouts[result]
        with editor.before(output):
            # The caller's promise covers every position that the mask is meant to hide.
            bounds = [0.0 if keys.is_bounded else None for keys in found]
            seen = masks.union([masks.visible(k, b, layout.grid) for k, b in zip(found, bounds)])
            seen = spread(editor, seen, layout, sizes(result))
            masked = editor.emit(aten.logical_not.default, seen)
            zeroed = editor.emit(aten.masked_fill.Scalar, result, masked, 0)
            editor.redirect(result, with_strides_of(editor, zeroed, result), [output])
        editor.fired(result, "an output is returned with zeros at masked positions")


def _self_attention_upstream(
    editor: Editor, labels: AxisLabels, facts: Facts
) -> dict[Node, _Upstream]:
    """Attention is self-attention when its queries and keys are made from the same tokens.

    Equal shapes prove nothing, and nor does a mask or a table of positions that both read.
    """
    upstream: dict[Node, _Upstream] = {}
    tokens: dict[Node, frozenset[Node]] = {}  # the inputs, lookups and attention behind each row
    for node in editor.graph.nodes:
        aligned, call = labels.row_aligned_inputs(node), labels.attention.get(node)
        upstream[node] = {keys: None for given in aligned for keys in upstream[given]}
        tokens[node] = frozenset().union(*(tokens[given] for given in aligned))
        if node.op == "placeholder":
            is_source = is_tensor(node) and fake_value(node).is_floating_point()
        else:
            is_source = node not in facts.hoisting.hoistable and (
                call is not None or not tokens[node]
            )
        same_tokens = call and tokens[node] and tokens[call.key] == tokens[node]
        if call and same_tokens and labels.layouts.get(call.key) == attention_layout(node):
            upstream[node][_padding_mask(facts.visibility[node])] = None
        if is_source:
            tokens[node] |= {node}
    return upstream


def _padding_mask(found: Visibility | Refusal) -> VisibleKeys | None:
    return found.keys if isinstance(found, Visibility) and found.keys.marks_padding else None
