"""Tell the user which op makes costly work run on padding."""

from __future__ import annotations

import torch
from torch.fx import Node

from ragged_compile.aten import MASKED_FILLS, RESHAPES, SLICES, WHERES, overloads
from ragged_compile.aten.rowwise import is_pointwise
from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.match import calls, fake_value, is_tensor, look_through, op_name
from ragged_compile.rewrite.match.attention import match_attention

from .hoisting import is_costly
from .layouts import sizes
from .liveness import Liveness

aten = torch.ops.aten

# Costly too, but with no packed form.
_ALONG_THE_LENGTH = frozenset(
    overloads("conv1d conv1d.padding lstm.input gru.input rnn_tanh.input rnn_relu.input")
)
_APPLY_MASKS = MASKED_FILLS | WHERES | frozenset(overloads("mul.Tensor add.Tensor sub.Tensor"))


def does_work(node: Node) -> bool:
    return is_costly(node) or node.target in _ALONG_THE_LENGTH


def _wasteful_values(editor: Editor, liveness: Liveness) -> set[Node]:
    """Those that are computed on every row, and at some cost."""
    found: set[Node] = set()
    for node in editor.graph.nodes:
        follows_work = is_costly(node) or found.intersection(node.all_input_nodes)
        if (follows_work and node not in liveness.regions) or node.target in _ALONG_THE_LENGTH:
            found.add(node)
    return found


def explain_padded_work(editor: Editor, liveness: Liveness) -> None:
    """Name each op that reads the padding of a batch to which some mask applies."""
    labels, explained = liveness.labels, set()
    for node in editor.graph.nodes:
        if (call := match_attention(node)) and node in labels.refusals:
            explained.add(node)
            if (call.mask or call.bias) and call.key_batch is None:
                editor.refused(node, labels.refusals[node])
    wasteful = _wasteful_values(editor, liveness)
    for user, read, why in reversed(liveness.whole_reads):
        is_masked = labels.origin.get(read) in liveness.masked
        if is_masked and read in wasteful and user not in explained:
            editor.refused(read if user.op == "output" else user, why)


def explain_no_saving(editor: Editor, liveness: Liveness) -> None:
    """If the model applies a mask at all, name the first op that reads its costly work whole."""
    nodes = list(editor.graph.nodes)
    wasteful = _wasteful_values(editor, liveness)
    hoistable = liveness.hoisting.hoistable - wasteful
    if not any(_applies_a_mask(node, liveness) for node in nodes if node not in hoistable):
        return
    for user, read, why in reversed(liveness.whole_reads):
        if read in wasteful and read in liveness.labels.layouts:
            editor.refused(read if user.op == "output" else user, why)
            return
    work = next(filter(does_work, nodes))
    reason = f"the model applies a mask, but nothing proves that a row of {op_name(work)} is unread"
    way_out = "Mask [batch, length, ...] values before they are pooled or returned."
    if not any(map(is_costly, liveness.labels.layouts)) and work.target in _ALONG_THE_LENGTH:
        reason, way_out = f"{op_name(work)} works along the length, and has no packed form", ""
    editor.refused(work, Refusal(reason, way_out))


def _applies_a_mask(node: Node, liveness: Liveness) -> bool:
    """Whether the node takes flags, for sequences and positions, that come from the inputs."""
    hoisting, call = liveness.hoisting, match_attention(node)
    if not (call or calls(node, _APPLY_MASKS)):
        return False
    operands = (call.mask, call.bias) if call else node.all_input_nodes
    for given in filter(None, operands):
        if is_tensor(given) and given in hoisting.hoistable and hoisting.varies_by_call(given):
            # A loop takes the flags one position at a time.
            flags = look_through(given, _is_step_from_mask)
            dims = liveness.facts.variation.varying_dims(flags)
            is_features = fake_value(flags).is_floating_point() and sizes(flags) == sizes(node)
            if 0 in dims and len(dims) > 1 and not is_features:
                return True
    return False


def _is_step_from_mask(node: Node) -> bool:
    is_unary = len(node.all_input_nodes) == 1 and is_tensor(node.args[0])
    is_view = calls(node, RESHAPES | SLICES) or is_pointwise(node.target)
    return is_unary and is_view and sum(size != 1 for size in sizes(node)) < 2
