"""All that the padding pass knows of each op. To teach it an op, add one entry here.

An op with no entry runs padded and reads the whole of its operands, which keeps it right.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import (
    MASKED_FILLS,
    MATMULS,
    PERMUTES,
    RESHAPES,
    SHAPE_ONLY,
    WHERES,
    overloads,
)
from ragged_compile.aten.rowwise import ALONG_DIMS, is_pointwise
from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.effects import draws, written_by
from ragged_compile.rewrite.match import arguments, fake_value, needs_grad, op_name, provably
from ragged_compile.rewrite.opaque import Opaque

from . import partial_reads as reads
from . import row_maps as rows
from . import shifts
from .functions import of_function
from .layouts import Layout, Sizes
from .selectors import RowSelector

aten = torch.ops.aten

LOSSES = frozenset(overloads("cross_entropy_loss nll_loss nll_loss_nd"))


@dataclass(frozen=True)
class PackedCall:
    """A node's arguments with its rows packed, and the shape that its result must have."""

    op: Any
    args: Any
    kwargs: Any
    shape: Sizes


def _same_call(editor: Editor, call: PackedCall) -> Node:
    return editor.emit(call.op, *call.args, **call.kwargs)


def _reshape(editor: Editor, call: PackedCall) -> Node:
    return editor.emit(aten.reshape.default, call.args[0], list(call.shape))


def _expand(editor: Editor, call: PackedCall) -> Node:
    return editor.emit(aten.expand.default, call.args[0], list(call.shape))


def _norm_of_flat_rows(editor: Editor, call: PackedCall) -> Node:
    """At rank 4 or 5, torch asks whether there are rows, to learn if the channels come last."""
    x, normalized, *others = call.args

    def run(x: Tensor, normalized: list[int], others: list[Any], kwargs: dict[str, Any]) -> Tensor:
        flat = x.flatten(0, x.dim() - len(normalized) - 1)
        return call.op(flat, normalized, *others, **kwargs).reshape(x.shape)

    if len(call.shape) < 4:
        return _same_call(editor, call)
    return editor.trace(run, x, normalized, others, call.kwargs)


def _as_linear(editor: Editor, call: PackedCall) -> Node:
    """A convolution would ask whether there are rows."""
    named = dict(
        zip(("input", "weight", "bias", "stride", "padding", "dilation", "groups"), call.args)
    )
    named |= call.kwargs

    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        groups = named.get("groups", 1)
        if groups == 1:
            return F.linear(x.mT, weight[..., 0], bias).mT
        blocks = weight[..., 0].unflatten(0, (groups, -1))
        y = (blocks @ x.unflatten(1, (groups, -1))).flatten(1, 2)
        return y if bias is None else y + bias[:, None]

    return editor.trace(run, named["input"], named["weight"], named.get("bias"))


def flat_loss(editor: Editor, call: PackedCall) -> Node:
    """As ``[rows, classes]``: at any higher rank, torch asks whether there are rows."""

    def run(args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        scores, labels, *others = args
        loss = call.op(scores.movedim(1, -1).flatten(0, -2), labels.flatten(), *others, **kwargs)
        return loss.reshape(labels.shape) if loss.dim() else loss

    return editor.trace(run, call.args, call.kwargs)


def _never_declines(node: Node) -> None:
    pass


def _guards_on_group_width(node: Node) -> None:
    """To split the weight into its groups, torch asks whether each has one channel."""
    named = arguments(node)
    groups, weight = named["groups"], fake_value(named["weight"])
    widths = weight.shape[0] // groups, weight.shape[1]
    if groups != 1 and not all(provably(width == 1) or provably(width > 1) for width in widths):
        raise Refusal(f"the groups of {op_name(node)} have a width that varies")


def _guards_on_row_count(node: Node) -> None:
    """These run padded, on zeros, at which they and their gradients are finite."""
    raise Refusal(f"{op_name(node)} needs the row count at compile time, so it runs padded")


def _backward_guards_on_row_count(node: Node) -> None:
    if needs_grad(node):
        _guards_on_row_count(node)


@dataclass(frozen=True)
class Rule:
    # Which rows of its operands each row of the result reads. May refuse.
    row_map: Callable[[Node], rows.RowMap] | None = None
    # The rows that the op reads of an operand whose rows it does not carry on, if not all.
    partial_read: Callable[[reads.Read, Layout], RowSelector | None] | None = None
    # Where no attention has said so, the op's word for an operand's batch and length.
    guess_layout: Callable[[reads.Read], Layout | None] | None = None
    # For an op along the length, the positions of an operand that each of the result's reads.
    shift: Callable[[Node, Node, Layout], shifts.Sources | None] | None = None
    # Refuses a call that cannot run on packed rows.
    check: Callable[[Node], None] = _never_declines
    build: Callable[[Editor, PackedCall], Node] = _same_call
    # Whether an operand that has only the batch or only the length may be repeated for each row.
    broadcasts: bool = False


def _each(ops: Iterable[Any], rule: Rule) -> dict[Any, Rule]:
    return dict.fromkeys(ops, rule)


_POINTWISE = Rule(rows.of_broadcast, broadcasts=True)
_GATES = {*overloads("mul.Tensor multiply.Tensor add.Tensor sub.Tensor"), *MASKED_FILLS, *WHERES}

# A later entry replaces an earlier one. Pointwise ops are found by their tag.
RULES: dict[Any, Rule] = {
    operator.getitem: Rule(rows.of_getitem),
    **_each(RESHAPES, Rule(rows.of_reshape, build=_reshape)),
    **_each(PERMUTES, Rule(rows.of_permute)),
    aten.expand.default: Rule(rows.of_broadcast, build=_expand, broadcasts=True),
    aten.stack.default: Rule(rows.of_join),
    aten.cat.default: Rule(rows.of_join, shift=shifts.of_cat),
    aten.flip.default: Rule(shift=shifts.of_flip),
    aten.roll.default: Rule(shift=shifts.of_roll),
    **_each(
        overloads("conv1d conv1d.padding conv2d conv2d.padding"),
        Rule(
            rows.of_convolution,
            shift=shifts.of_convolution,
            check=_guards_on_group_width,
            build=_as_linear,
        ),
    ),
    **_each(
        overloads("gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell"),
        Rule(rows.of_cell, check=_guards_on_row_count),
    ),
    **_each(_GATES, Rule(rows.of_broadcast, reads.by_mask, reads.layout_by_mask, broadcasts=True)),
    aten.masked_select.default: Rule(None, reads.by_mask, reads.layout_by_mask),
    **_each(MATMULS, Rule(rows.of_matmul, reads.by_matmul, reads.layout_by_weights)),
    aten.addmm.default: Rule(rows.of_matmul),
    aten.einsum.default: Rule(rows.of_einsum, reads.by_einsum, reads.layout_by_weights),
    **_each(LOSSES, Rule(rows.of_loss, reads.by_label, build=flat_loss)),
    **_each(ALONG_DIMS, Rule(rows.of_rowwise)),
    aten.rms_norm.default: Rule(rows.of_rowwise, build=_norm_of_flat_rows),
    aten.select.int: Rule(rows.of_rowwise, reads.by_select, reads.layout_by_index),
    aten.slice.Tensor: Rule(rows.of_rowwise, reads.by_slice, shift=shifts.of_slice),
    aten.constant_pad_nd.default: Rule(rows.of_rowwise, shift=shifts.of_pad),
    aten.gather.default: Rule(rows.of_rowwise, reads.by_gather, reads.layout_by_index),
    aten.index_select.default: Rule(rows.of_rowwise, reads.by_index_select, reads.layout_by_index),
    aten.take_along_dim.default: Rule(None, reads.by_gather, reads.layout_by_index),
    aten.index.Tensor: Rule(None, reads.by_index, reads.layout_by_index),
    aten.logsumexp.default: Rule(rows.of_rowwise, check=_guards_on_row_count),
    aten.log_sigmoid.default: Rule(rows.of_broadcast, check=_guards_on_row_count),
    **_each(
        overloads("cumsum cumprod prod.dim_int"),
        Rule(rows.of_rowwise, check=_backward_guards_on_row_count),
    ),
    **_each(SHAPE_ONLY, Rule()),
}


def rule_for(node: Node) -> Rule:
    """A write has no rule, and nor has a draw from the generator, which packing would change."""
    if node.op != "call_function" or written_by(node) or draws(node):
        return Rule()
    if isinstance(node.target, Opaque):
        return Rule(functools.partial(of_function, rule_for=rule_for))
    return RULES.get(node.target) or (_POINTWISE if is_pointwise(node.target) else Rule())
