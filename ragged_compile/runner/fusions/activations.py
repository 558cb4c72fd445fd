"""Activations that the linear pass leaves apart, as the epilogue of the product before them."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from ragged_compile.aten import RESHAPES
from ragged_compile.rewrite import Editor, arguments
from ragged_compile.rewrite.match import (
    activation_name,
    calls,
    fake_value,
    is_tensor,
    operand,
    same_sizes,
    shape,
)

from .halves import halves_of
from .patterns import ADD, MUL, POW, is_undisturbed, match, replace

aten = torch.ops.aten

_LINEAR = torch.ops.ragged._linear.default
_CUBIC = (ADD, "x", (MUL, (POW, "x", 3), 0.044715))
_GELU = (
    MUL,
    (MUL, "x", 0.5),
    (ADD, ((aten.tanh.default,), (MUL, _CUBIC, math.sqrt(2 / math.pi))), 1),
)


def name_gelu(editor: Editor, node: Node) -> None:
    """The tanh form of GELU, which GPT-2 and T5 spell out."""
    found = match(_GELU, node)
    if found is None or not is_tensor(x := found.named["x"]):
        return
    keeps_dtype = (
        fake_value(x).is_floating_point() and fake_value(x).dtype == fake_value(node).dtype
    )
    if keeps_dtype and is_undisturbed(editor, found.region):
        with editor.before(node):
            gelu = editor.emit(aten.gelu.default, x, approximate="tanh")
        replace(editor, node, gelu)


def fuse_activation(editor: Editor, node: Node) -> None:
    if (name := activation_name(node)) and (chain := _back_to_product(operand(node))):
        _move_into_product(editor, node, [node, *chain], name, gated=False)


def fuse_gate(editor: Editor, node: Node) -> None:
    """``activation(a) * b``, where a product gives ``[a, b]``."""
    if match((MUL, "a", "b"), node) is None or len(node.all_input_nodes) != 2:
        return
    for activated, up in (node.all_input_nodes, node.all_input_nodes[::-1]):
        if not (name := activation_name(activated)):
            continue
        whole, parts = halves_of(operand(activated), up)
        if whole is not None and (chain := _back_to_product(whole)):
            _move_into_product(editor, node, [node, activated, *parts, *chain], name, gated=True)
            return


def _back_to_product(node: Node) -> list[Node]:
    """The reshapes that keep the width, and last the product, if it has no epilogue yet."""
    chain = [node]
    while calls(chain[-1], RESHAPES):
        chain.append(operand(chain[-1]))
    product = chain[-1]
    is_plain = calls(product, (_LINEAR,)) and tuple(product.args[3:5]) == ("none", False)
    return chain if is_plain and same_sizes(shape(node)[-1:], shape(product)[-1:]) else []


def _move_into_product(
    editor: Editor, last: Node, region: list[Node], activation: str, gated: bool
) -> None:
    product = region[-1]
    is_private = all(user in region for node in region[1:] for user in node.users)
    if not is_private or not is_undisturbed(editor, region):
        return
    named = arguments(product)
    weights, biases = list(named["weights"]), list(named["biases"])
    is_pair = len(weights) == 2 and same_sizes(*map(shape, weights))
    if gated and len(weights) != 1 and not is_pair:
        return
    with editor.before(last):
        if gated and not is_pair:
            half = shape(last)[-1]
            weights, biases = (
                [given and editor.emit(aten.narrow.default, given, 0, at, half) for at in (0, half)]
                for (given,) in (weights, biases)
            )
        storage = named["frozen"], named["precision"]
        fused = editor.emit(_LINEAR, named["x"], weights, biases, activation, gated, *storage)
        if not same_sizes(shape(fused), shape(last)):
            fused = editor.emit(aten.reshape.default, fused, list(shape(last)))
    replace(editor, last, fused)
