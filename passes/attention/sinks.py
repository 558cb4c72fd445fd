"""A softmax with one more logit, whose probability is then dropped.

softmax(cat([scores, sink], -1))[..., :-1]
"""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from ragged_compile.aten import overloads
from ragged_compile.rewrite import arguments
from ragged_compile.rewrite.match import (
    calls,
    data_users,
    fake_value,
    is_one,
    is_tensor,
    operand,
    rank,
    shape,
)
from ragged_compile.rewrite.match.fills import may_hold_a_fill

aten = torch.ops.aten

_SOFTMAXES = frozenset(overloads("softmax.int _softmax special_softmax"))


class Sink(NamedTuple):
    scores: Node
    logits: Node


def _is_along_rows(node: Node) -> bool:
    return arguments(node)["dim"] in (-1, rank(operand(node)) - 1)


def is_softmax_of_rows(node: Node) -> bool:
    return calls(node, _SOFTMAXES) and _is_along_rows(node)


def match_sink(node: Node) -> Sink | None:
    """At the slice."""
    if not calls(node, (aten.slice.Tensor,)) or not _is_along_rows(node):
        return None
    named, softmax = arguments(node), operand(node)
    if (
        named["start"]
        or (named["end"], named["step"]) != (-1, 1)
        or not is_softmax_of_rows(softmax)
    ):
        return None
    joined, region = _without_shift(operand(softmax))
    if not calls(joined, (aten.cat.default,)) or len(parts := arguments(joined)["tensors"]) != 2:
        return None
    scores, logits = parts
    region = [softmax, joined, *region]
    is_private = all(user in (*region, node) for inner in region for user in data_users(inner))
    is_column = arguments(joined)["dim"] in (-1, rank(joined) - 1) and is_one(shape(logits)[-1])
    dtypes = {fake_value(given).dtype for given in (scores, logits, node)}
    is_plain = len(dtypes) == 1 and not may_hold_a_fill(logits)
    return Sink(scores, logits) if is_private and is_column and is_plain else None


def _without_shift(node: Node) -> tuple[Node, list[Node]]:
    """The ``x`` of ``x - x.max(-1, keepdim=True).values``, which has the same softmax."""
    if calls(node, (aten.sub.Tensor,)) and arguments(node)["alpha"] == 1:
        x, values = operand(node), node.args[1]
        if isinstance(values, Node) and is_tensor(values) and values.target is operator.getitem:
            peak = operand(values)
            is_peak = calls(peak, (aten.max.dim,)) and values.args[1] == 0 and operand(peak) is x
            if is_peak and _is_along_rows(peak) and arguments(peak)["keepdim"]:
                return x, [node, values, peak, *(user for user in peak.users if not user.users)]
    return node, []
