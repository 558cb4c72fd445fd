"""Bound a value in the graph without computing it, from the norm before it and the weights.

A score that is lowered by 10,000 gets no weight, provided that the scores are far smaller than
that. A bound on them proves so for a key that is skipped. It is a 0-D float32 tensor.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import CASTS, COPIES, PERMUTES, RESHAPES, SLICES, SPLITS, overloads
from ragged_compile.ops.dropout import DROPOUT
from ragged_compile.rewrite import Editor, arguments
from ragged_compile.rewrite.match import (
    calls,
    constant_scalar,
    fake_value,
    is_empty,
    is_tensor,
    operand,
    permutation,
    rank,
)
from ragged_compile.rewrite.match.attention import Attention, match_attention

from .hoisting import Hoisting
from .layouts import sizes

aten = torch.ops.aten

# No element of the result is larger in magnitude than the operand's element in its place.
_SHRINK = COPIES | CASTS | frozenset(overloads("relu gelu silu mish tanh neg abs detach"))
# Each element of the result is one of the operand's.
_REARRANGE = RESHAPES | PERMUTES | SLICES | SPLITS | {operator.getitem, aten.expand.default}
_NORMS = frozenset(overloads("layer_norm rms_norm"))
_SUMS = frozenset(overloads("add.Tensor sub.Tensor"))
_PRODUCTS = frozenset(overloads("mul.Tensor div.Tensor"))


class Bound(NamedTuple):
    """Each is a node, or a tensor while it is traced, or a number."""

    peak: Any  # of the magnitude of any element
    length: Any  # of the Euclidean length of any vector along the last dimension


class _Unbounded(Exception):
    pass


def _measured(x: Tensor) -> Bound:
    x = torch.atleast_1d(x.detach().float())
    return Bound(x.abs().amax(), torch.linalg.vector_norm(x, dim=-1).amax())


def _root_width(node: Node) -> float:
    width = sizes(node)[-1:] or (1,)
    if not isinstance(width[0], int) and not width[0].is_Integer:
        raise _Unbounded
    return math.sqrt(width[0])


class Bounds:
    def __init__(self, editor: Editor, hoisting: Hoisting) -> None:
        self.editor, self.hoisting = editor, hoisting
        self._found: dict[Node, Bound | None] = {}

    def peak(self, node: Node) -> Node | None:
        try:
            return self._of(node).peak
        except _Unbounded:
            return None

    def of_scores(self, node: Node, call: Attention) -> Node | None:
        """Of ``scale * query @ key.mT``, at any pair of positions."""
        try:
            query, key = self._of(call.query), self._of(call.key)
            scale = abs(1 / _root_width(call.query) if call.scale is None else call.scale)
        except _Unbounded:
            return None
        with self.editor.before(node):
            return self.editor.trace(lambda q, k: scale * q * k, query.length, key.length)

    def _of(self, given: Any) -> Bound:
        if isinstance(given, Node) and self.editor.effects.writes(given):
            raise _Unbounded
        if not isinstance(given, Node) or constant_scalar(given) is not None:
            number = abs(constant_scalar(given) or 0)
            return Bound(number, number)
        if given not in self._found:
            self._found[given] = None
            self._found[given] = self._derive(given)
        if (found := self._found[given]) is None:
            raise _Unbounded
        return found

    def _emit(self, node: Node, formula: Callable[..., tuple[Any, Any]], *inputs: Any) -> Bound:
        with self.editor.before(node.next if node.op == "call_function" else self._first_call()):
            return Bound(*self.editor.trace(lambda *given: tuple(formula(*given)), *inputs))

    def _first_call(self) -> Node:
        return next(node for node in self.editor.graph.nodes if node.op == "call_function")

    def _derive(self, node: Node) -> Bound:
        if calls(node, SPLITS):
            return self._of(operand(node))
        if not is_tensor(node) or is_empty(node) or node.op == "get_attr":
            raise _Unbounded
        if node in self.hoisting.hoistable:
            return self._emit(node, _measured, node)
        if calls(node, _REARRANGE):
            return self._of_view(node)
        if calls(node, _SHRINK) and fake_value(node).is_floating_point():
            return self._of(operand(node))
        if calls(node, _NORMS):
            return self._of_norm(node)
        if calls(node, _SUMS | _PRODUCTS):
            return self._of_arithmetic(node)
        if calls(node, (aten.linear.default, aten.addmm.default)):
            return self._of_linear(node)
        if node.target is aten.embedding.default:
            return self._of(operand(node))
        if node.target is DROPOUT:
            return self._scaled(node, self._of(operand(node)), arguments(node)["dropout_p"])
        if node.target is aten.cat.default:
            peaks = [self._of(part).peak for part in arguments(node)["tensors"]]
            return self._from_peak(node, sum, peaks)
        if call := match_attention(node):
            mixed = self._of(call.value)  # a weighted mean of the values
            return self._scaled(node, mixed, call.dropout_p)
        raise _Unbounded

    def _from_peak(self, node: Node, formula: Callable[..., Any], *inputs: Any) -> Bound:
        root = _root_width(node)
        return self._emit(node, lambda *given: (peak := formula(*given), peak * root), *inputs)

    def _scaled(self, node: Node, bound: Bound, dropout_p: Any) -> Bound:
        if not isinstance(dropout_p, int | float) or dropout_p >= 1:
            raise _Unbounded
        return self._emit(node, lambda *both: [x / (1 - dropout_p) for x in both], *bound)  # type: ignore[arg-type]

    def _of_view(self, node: Node) -> Bound:
        source, bound = operand(node), self._of(operand(node))
        order = permutation(node)
        keeps_vectors = calls(node, RESHAPES) and sizes(node)[-1:] == sizes(source)[-1:]
        if keeps_vectors or (order and order[-1] == rank(node) - 1):
            return bound
        return self._from_peak(node, lambda peak: peak * 1, bound.peak)

    def _of_norm(self, node: Node) -> Bound:
        named = arguments(node)
        if len(named["normalized_shape"]) != 1:
            raise _Unbounded
        weight, bias, root = (
            self._of(named["weight"] or 1),
            self._of(named.get("bias")),
            _root_width(node),
        )

        def formula(one: Tensor, weight: Bound, bias: Bound) -> tuple[Any, Any]:
            return one * root * weight.peak + bias.peak, one * root * weight.peak + bias.length

        return self._emit(node, formula, self._one(node), weight, bias)

    def _one(self, node: Node) -> Node:
        with self.editor.before(node):
            return self.editor.emit(aten.ones.default, [], device=fake_value(node).device)

    def _of_linear(self, node: Node) -> Bound:
        named = arguments(node)
        is_linear = node.target is aten.linear.default
        x, weight, bias = (
            named[n]
            for n in (("input", "weight", "bias") if is_linear else ("mat1", "mat2", "self"))
        )
        is_plain = named.get("alpha", 1) == named.get("beta", 1) == 1 and rank(weight) == 2
        if (
            not is_plain
            or weight not in self.hoisting.hoistable
            or self.editor.effects.writes(weight)
        ):
            raise _Unbounded
        root = _root_width(node)

        def formula(x: Bound, weight: Tensor, bias: Bound) -> tuple[Any, Any]:
            """|w_i . x| <= |w_i| |x|, for each output i"""
            norms = torch.linalg.vector_norm(weight.detach().float(), dim=int(is_linear))
            whole = torch.linalg.vector_norm(norms)
            return norms.amax() * x.length + bias.peak, whole * x.length + bias.peak * root

        return self._emit(node, formula, self._of(x), weight, self._of(bias))

    def _of_arithmetic(self, node: Node) -> Bound:
        first, second = node.args
        root = _root_width(node)
        if _is_normalized(node) and not self.editor.effects.writes(operand(node)):
            return self._emit(node, lambda one: (one * root, one * root), self._one(node))
        if node.target is aten.div.Tensor:
            if not (divisor := self._of(second).peak) or isinstance(divisor, Node):
                raise _Unbounded
            second = 1 / divisor
        if node.kwargs.get("alpha", 1) != 1:
            raise _Unbounded
        # An operand that is broadcast along the last dimension repeats its elements in a vector.
        wide = [is_tensor(x) and sizes(x)[-1:] == sizes(node)[-1:] for x in (first, second)]  # type: ignore[arg-type]

        def formula(a: Bound, b: Bound) -> tuple[Any, Any]:
            lengths = [x.length if full else x.peak * root for x, full in zip((a, b), wide)]
            if calls(node, _SUMS):
                return a.peak + b.peak, lengths[0] + lengths[1]
            by_first = wide[0] and first not in self.hoisting.hoistable
            return a.peak * b.peak, lengths[0] * b.peak if by_first else a.peak * lengths[1]

        return self._emit(node, formula, self._of(first), self._of(second))


def _is_normalized(node: Node) -> bool:
    """``y / sqrt(mean(y ** 2) + eps)`` or ``y * rsqrt(...)``, as in a hand-written norm."""
    y, factor = node.args
    root = {aten.div.Tensor: aten.sqrt.default, aten.mul.Tensor: aten.rsqrt.default}
    if not isinstance(factor, Node) or factor.target is not root.get(node.target):  # type: ignore[call-overload]
        return False
    mean = operand(factor)
    if mean.target is aten.add.Tensor and not mean.kwargs:
        eps, mean = constant_scalar(mean.args[1]), operand(mean)
        if eps is None or eps < 0:
            return False
    if mean.target is not aten.mean.dim or sizes(mean) != (*sizes(node)[:-1], 1):
        return False
    squares = operand(mean)
    return (squares.target, squares.args) in (
        (aten.pow.Tensor_Scalar, (y, 2)),
        (aten.mul.Tensor, (y, y)),
        (aten.square.default, (y,)),
    )
