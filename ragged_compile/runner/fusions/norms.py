"""``norm(x + residual)`` in one pass, for a layer norm or an RMS norm of any common spelling."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ragged_compile.aten import CASTS
from ragged_compile.ops import NORM
from ragged_compile.rewrite import Editor, arguments
from ragged_compile.rewrite.match import (
    calls,
    constant_scalar,
    fake_value,
    only_user,
    operand,
    rank,
    same_sizes,
    shape,
)

from .patterns import (
    ADD,
    MUL,
    POW,
    has_rows,
    is_row_major,
    is_undisturbed,
    match,
    replace,
    spans,
)

aten = torch.ops.aten

_MEAN_SQUARE = ((aten.mean.dim,), (POW, "squared", 2), "dims", True)
_SCALED = (MUL, "x", ((aten.rsqrt.default,), (ADD, _MEAN_SQUARE, "eps")))


class _Norm(NamedTuple):
    x: Node
    weight: Node | None
    bias: Node | None
    eps: Any
    centered: bool
    region: tuple[Node, ...]


def fuse_norm(editor: Editor, node: Node) -> None:
    norm = _match_op(node) or _match_formula(node)
    if norm is None or not isinstance(norm.eps, float) or not has_rows(norm.x):
        return
    x, last = norm.x, max(norm.region)
    if not (
        all(given is None or spans(given, x) for given in (norm.weight, norm.bias))
        and fake_value(last).dtype == fake_value(x).dtype
        and same_sizes(shape(last), shape(x))
        and is_row_major(last)
        and is_undisturbed(editor, norm.region)
    ):
        return
    others = [user for user in x.users if user not in norm.region]
    terms = _terms(x)
    if terms and not (
        is_undisturbed(editor, (x, *norm.region))
        and all(last < user for user in others)
        and (not others or is_row_major(x))
    ):
        terms = None
    keeps_sum = bool(terms and others)
    with editor.before(last):
        operands = (*(terms or (x, None)), norm.weight, norm.bias)
        results = editor.emit(NORM, *operands, norm.eps, norm.centered, keeps_sum)
        normalized = editor.emit(operator.getitem, results, 0)
        if keeps_sum:
            replace(editor, x, editor.emit(operator.getitem, results, 1), others)
    replace(editor, last, normalized)


def _terms(total: Node) -> tuple[Node, Node] | None:
    """The operands of a sum, the first of which has its shape."""
    found = match((ADD, "a", "b"), total)
    if found is None or not all(spans(term, total) for term in found.named.values()):
        return None
    a, b = found.named.values()
    orders = ((a, b), (b, a))
    return next((terms for terms in orders if same_sizes(shape(terms[0]), shape(total))), None)


def _match_op(node: Node) -> _Norm | None:
    if not calls(node, (aten.layer_norm.default, aten.rms_norm.default)):
        return None
    named, centered = arguments(node), node.target is aten.layer_norm.default
    if len(named["normalized_shape"]) != 1:
        return None
    eps = named["eps"]
    if eps is None and fake_value(node).dtype == torch.float32:
        eps = torch.finfo(torch.float32).eps
    return _Norm(named["input"], named["weight"], named.get("bias"), eps, centered, (node,))


def _match_formula(node: Node) -> _Norm | None:
    """``x * rsqrt(mean(x ** 2) + eps)``, with the casts around it and the weight after it."""
    found = match(_SCALED, node)
    if found is None or not has_rows(found.named["x"]):
        return None
    sides = [found.named["x"], found.named["squared"]]
    region = [*found.region, *filter(_is_widening, sides)]
    x, squared = (operand(side) if _is_widening(side) else side for side in sides)
    if x is not squared or list(found.named["dims"] or ()) not in ([-1], [rank(x) - 1]):
        return None
    last, weight = node, None
    while (user := only_user(last)) is not None:
        if weight is None and (product := match((MUL, "a", "b"), user)):
            others = [given for given in product.named.values() if given is not last]
            if not others or not spans(others[0], x) or rank(others[0]) != 1:
                break
            weight = others[0]
        elif not (calls(user, CASTS) and fake_value(user).dtype == fake_value(x).dtype):
            break
        region.append(last := user)
    return _Norm(x, weight, None, constant_scalar(found.named["eps"]), False, tuple(region))


def _is_widening(node: Node) -> bool:
    is_cast = calls(node, CASTS) and fake_value(node).dtype == torch.float32
    return is_cast and has_rows(operand(node))
