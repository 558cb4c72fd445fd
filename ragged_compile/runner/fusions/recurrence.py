"""One step of the gated delta rule, and a short convolution of each channel by itself."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from ragged_compile.ops.recurrence import DELTA_STEP, SHORT_CONVOLUTION
from ragged_compile.rewrite import Editor, arguments, hint
from ragged_compile.rewrite.match import calls, fake_value, is_tensor, rank, same_sizes, shape

from .patterns import ADD, MUL, is_row_major, is_undisturbed, match, replace

aten = torch.ops.aten

_SUM, _SUB, _UNSQUEEZE = (aten.sum.dim_IntList,), (aten.sub.Tensor,), (aten.unsqueeze.default,)
_DELTA = (MUL, (_SUB, "value", (_SUM, (MUL, "a", "b"), "dims")), "beta")
_UPDATED = (ADD, "decayed", (MUL, "key", (_UNSQUEEZE, _DELTA, "dim")))
_OUTPUT = (_SUM, (MUL, _UPDATED, "query"), "output dims")
_LONGEST = 16  # a longer input repays the library's preparation


def _is_float32(given: Any, sizes: Any) -> bool:
    is_float = is_tensor(given) and fake_value(given).dtype == torch.float32
    return is_float and same_sizes(shape(given), sizes)


def fuse_delta_step(editor: Editor, node: Node) -> None:
    if (found := match(_OUTPUT, node)) is None or not is_tensor(found.named["decayed"]):
        return
    named, (_, _, updated, *_) = found.named, found.region
    decaying = match((MUL, "a", "b"), named["decayed"])
    dims = {*(named["dims"] or [0]), *(named["output dims"] or [0]), named["dim"]}
    is_recall = {named["a"], named["b"]} == {named["decayed"], named["key"]}
    if decaying is None or rank(updated) != 4 or not (is_recall and dims <= {-2, 2}):
        return
    batch, heads, depth, width = shape(updated)
    factors = list(decaying.named.values())
    state, decay = factors if _is_float32(factors[0], shape(updated)) else factors[::-1]
    operands = state, decay, *(named[name] for name in ("key", "value", "beta", "query"))
    rests = (depth, width), (1, 1), (depth, 1), (width,), (1,), (depth, 1)
    region = (*found.region, *decaying.region)
    if (
        all(_is_float32(x, (batch, heads, *rest)) for x, rest in zip(operands, rests))
        and is_row_major(updated)
        and is_row_major(node)
        and all(user in region or node < user for user in updated.users)
        and is_undisturbed(editor, region)
    ):
        with editor.before(node):
            results = editor.emit(DELTA_STEP, *operands)
            new, output = (editor.emit(operator.getitem, results, at) for at in range(2))
        replace(editor, updated, new, [user for user in updated.users if user not in region])
        replace(editor, node, output)


def fuse_short_convolution(editor: Editor, node: Node) -> None:
    if not calls(node, (aten.conv1d.default,)) or rank(node) != 3:
        return
    x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
    is_plain = [stride, padding, dilation] in ([[1], [0], [1]], [1, 0, 1])
    if (
        is_plain
        and isinstance(groups, int)
        and same_sizes((groups, groups), (shape(x)[1], shape(weight)[0]))
        and _is_float32(node, shape(node))
        and _is_float32(x, shape(x))
        and is_row_major(node)
        and hint(shape(x)[2]) <= _LONGEST
    ):
        with editor.before(node):
            replace(editor, node, editor.emit(SHORT_CONVOLUTION, x, weight, bias))
