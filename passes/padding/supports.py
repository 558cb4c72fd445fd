"""Where a value that the model computes is certain to be 0, known before the model runs.

A value's support is a bool tensor that broadcasts to it, and is False only where the value is 0
whatever the model's weights and features are. So a product with it needs no gradient there either.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import CASTS, COPIES, MASKED_FILLS, RESHAPES, WHERES, overloads
from ragged_compile.ops.dropout import DROPOUT
from ragged_compile.rewrite import Editor, arguments
from ragged_compile.rewrite.match import (
    calls,
    constant_scalar,
    is_tensor,
    needs_grad,
    operand,
    permutation,
    rank,
)
from ragged_compile.rewrite.match.fills import WEAKEST_FILL, lowest_fill, may_hold_a_fill

from .bounds import Bounds
from .hoisting import Hoisting
from .layouts import sizes
from .pack_ops import reshape
from .thresholds import INFINITE, STRONG, thresholds
from .variation import moved_dims

aten = torch.ops.aten

SOFTMAXES = frozenset(overloads("softmax.int _softmax special_softmax"))
_KEEP_ZEROS = COPIES | CASTS | {DROPOUT, *overloads("detach neg expand div.Tensor")}


class Supports:
    def __init__(self, editor: Editor, hoisting: Hoisting, bounds: Bounds) -> None:
        self.editor, self.hoisting, self.bounds = editor, hoisting, bounds
        self._found: dict[Node, Node | None] = {}

    def of(self, node: Node) -> Node | None:
        """The support, with the node's rank. It is added to the graph, as dead code so far."""
        if node not in self._found:
            is_usable = node.op == "call_function" and self.editor.effects.is_stable(node)
            self._found[node] = None
            if is_usable and is_tensor(node):
                with self.editor.before(node):
                    self._found[node] = self._derive(node)
        return self._found[node]

    def unhidden(self, logits: Node, dim: int) -> Node | None:
        """The entries that can win a maximum, or get a weight from a softmax, along ``dim``."""
        if not self.editor.effects.is_stable(logits):
            return None
        with self.editor.before(logits):
            lowered = self._match_lowered(logits)
            if lowered is None:
                return None
            scores, offsets, fill = lowered
            bound = self.bounds.peak(scores) if fill > STRONG.hidden else None
            if fill > WEAKEST_FILL or (fill > STRONG.hidden and bound is None):
                return None

            is_filled = may_hold_a_fill(scores)
            if is_filled and fill > -math.inf:
                return None

            def mark(offsets: Tensor, bound: Tensor | None) -> Tensor:
                hidden, seen = INFINITE if is_filled else thresholds(bound)
                return ~((offsets <= hidden) & (offsets > seen).any(dim, keepdim=True))

            return self.editor.trace(mark, self._with_rank(offsets, logits), bound)

    def _is_mask(self, given: Any, user: Node) -> bool:
        known = is_tensor(given) and self.hoisting.is_known(given, user)
        return known and self.hoisting.varies_by_call(given) and not needs_grad(given)

    def _with_rank(self, given: Node, like: Node) -> Node:
        return reshape(self.editor, given, [*[1] * (rank(like) - rank(given)), *sizes(given)])

    def _match_filled(self, node: Node) -> tuple[Node, Node, float] | None:
        """``where(kept, x, fill)`` in any spelling, as ``x``, ``kept`` and ``fill``."""
        given: Any = node.args
        if calls(node, MASKED_FILLS):
            (x, mask, fill), keeps = given, False
        elif calls(node, WHERES):
            keeps = constant_scalar(given[2]) is not None
            mask, x, fill = given if keeps else (given[0], given[2], given[1])
        else:
            return None
        number = constant_scalar(fill)
        if number is None or not is_tensor(x) or not self._is_mask(mask, node):
            return None
        return x, mask if keeps else self.editor.emit(aten.logical_not.default, mask), number

    def _match_lowered(self, logits: Node) -> tuple[Node, Node, float] | None:
        """The scores, what is added to them or put in their place, and the lowest such number."""
        if filled := self._match_filled(logits):
            scores, kept, fill = filled
            fill = fill if fill == -math.inf else max(fill, 10 * STRONG.hidden)
            return scores, self.editor.emit(aten.where.Scalar, kept, 0.0, float(fill)), fill
        if not calls(logits, (aten.add.Tensor, aten.sub.Tensor)) or logits.kwargs:
            return None
        is_sum = logits.target is aten.add.Tensor
        given: Any = logits.args
        for scores, bias in [given, given[::-1]] if is_sum else [given]:
            if is_tensor(scores) and self._is_mask(bias, logits):
                offsets = self.editor.emit(aten.mul.Tensor, bias, 1.0 if is_sum else -1.0)
                return scores, offsets, lowest_fill([bias])
        return None

    def _derive(self, node: Node) -> Node | None:
        editor = self.editor
        if calls(node, SOFTMAXES):
            return self.unhidden(operand(node), arguments(node)["dim"])
        if (filled := self._match_filled(node)) and filled[2] == 0:
            return self._with_rank(filled[1], node)
        if node.target is aten.mul.Tensor:
            for factor in filter(is_tensor, node.all_input_nodes):
                if self._is_mask(factor, node):
                    return self._with_rank(editor.emit(aten.ne.Scalar, factor, 0), node)
            found = filter(None, map(self.of, node.all_input_nodes))
            return (support := next(found, None)) and self._with_rank(support, node)
        order = permutation(node)
        if not (order or calls(node, _KEEP_ZEROS | RESHAPES)) or not is_tensor(node.args[0]):
            return None
        if (support := self.of(operand(node))) is None:
            return None
        if order:
            return editor.emit(aten.permute.default, support, order)
        if not calls(node, RESHAPES):
            return self._with_rank(support, node)
        if moved := moved_dims(operand(node), node):
            kept = {new: sizes(support)[old] for old, new in moved.items()}
            return reshape(editor, support, [kept.get(dim, 1) for dim in range(rank(node))])
        support = editor.emit(aten.expand.default, support, list(sizes(operand(node))))
        return reshape(editor, support, sizes(node))
