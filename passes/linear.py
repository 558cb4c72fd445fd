"""Linear layers on our own kernel: projections of one input merged, activations fused.

Before: ``linear(x, wq), linear(x, wk), linear(x, wv)`` and ``gelu(linear(x, w))``.
After: ``ragged.linear(x, [wq, wk, wv])`` and ``ragged.linear(x, [w], activation="gelu")``.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile import ops
from ragged_compile.aten import CASTS, GROUPED_PRODUCTS, RESHAPES, overloads
from ragged_compile.ops.head_loss import HEAD_LOSS
from ragged_compile.ops.support import LINEAR
from ragged_compile.rewrite import Editor, Refusal, Replacement, apply, arguments, hint
from ragged_compile.rewrite.match import (
    activation_name,
    calls,
    data_users,
    fake_value,
    is_one,
    is_tensor,
    is_weight,
    look_through,
    needs_grad,
    only_user,
    operand,
    permutation,
    rank,
    same_sizes,
    shape,
)
from ragged_compile.rewrite.match.products import match_product

aten = torch.ops.aten

_LAYERS = frozenset(overloads("linear addmm matmul mm einsum"))
# With fewer, the logits take less memory than a layer's activations.
_LEAST_CLASSES = 4096
_MEAN = 1  # among the reductions
_CONVOLUTIONS = (aten.conv2d.default, aten.conv3d.default)


@dataclass(frozen=True)
class Linear:
    node: Node
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool  # whether the weight is [inputs, outputs]

    @property
    def width(self) -> Any:
        return shape(self.node)[-1]


def match_linear(node: Node) -> Linear | None:
    is_layer = calls(node, _LAYERS) and LINEAR.runs_on(fake_value(node).device)
    product = match_product(node) if is_layer else None
    if product is None or product.alpha != 1 or product.beta != 1:
        return None
    right = product.right
    if node.target is aten.einsum.default and all(map(is_one, right.shape[:-2])):
        right = right.reshape(right.shape[-2:])
    if len(right.shape) != 2 or product.left.steps or product.order:
        return None
    bias, stored = product.addend, right.transpose()
    if any(step.op is not aten.permute.default for step in stored.steps):
        return None
    if bias is not None and not same_sizes(shape(bias), shape(node)[-1:]):
        return None
    weight = _before_rounding(stored.source)
    # A product of two activations is no layer, and Inductor has its own ideas for it.
    if node.target is not aten.linear.default and weight.op != "placeholder":
        return None
    x, transposed = product.left.source, bool(stored.steps)
    return Linear(node, x, weight, bias and _before_rounding(bias), transposed)


def _before_rounding(node: Node) -> Node:
    """The kernel rounds or widens a weight itself, and under ``freeze`` does so only once."""
    if not calls(node, CASTS) or needs_grad(node):
        return node
    source = operand(node)
    same_place = fake_value(source).device == fake_value(node).device
    rounded = (fake_value(source).dtype, fake_value(node).dtype) == (torch.float32, torch.bfloat16)
    widened = fake_value(source).dtype == torch.int8 and rank(source) == 2
    return source if (rounded or widened) and same_place else node


def speed_up_linears(editor: Editor) -> None:
    if editor.options.precision == "full":
        apply(editor, _fuse_loss)
    # In a convolutional network the few linears are no part of the time.
    has_convolutions = any(node.target in _CONVOLUTIONS for node in editor.graph.nodes)
    if not has_convolutions or _is_mostly_linear(editor):
        apply(editor, functools.partial(_rewrite, editor))
    apply(editor, functools.partial(_rewrite_experts, editor))


def _fuse_loss(node: Node) -> Replacement | None:
    """cross_entropy(linear(x, w), labels) -> head_loss(x, w, labels)"""
    if not calls(node, (aten.cross_entropy_loss.default,)) or rank(operand(node)) != 2:
        return None
    named, path = arguments(node), [operand(node)]
    while _keeps_rows(path[-1]):
        path.append(operand(path[-1]))
    head, labels = match_linear(path[-1]), named["target"]
    if head is None or hint(head.width) < _LEAST_CLASSES:
        return None
    if any(len(data_users(step)) > 1 for step in path):
        raise Refusal("the logits are also read elsewhere, so they are held whole")
    dtypes = {fake_value(given).dtype for given in (head.x, head.weight, head.node)}
    is_plain = not (head.bias or named["weight"] or named["label_smoothing"] or len(dtypes) > 1)
    if not (is_plain and rank(labels) == 1 and LINEAR.is_tuned_for(fake_value(head.x))):
        raise Refusal("the head has a bias, or its loss has weights or smoothing")
    if fake_value(node).dtype != torch.float32 or not isinstance(named["ignore_index"], int):
        return None

    def run(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        ignored = named["ignore_index"]
        weight = weight.t() if head.transposed else weight
        losses = HEAD_LOSS(x.flatten(0, -2), weight, labels.long(), ignored)
        total = losses.sum() if named["reduction"] else losses
        return total / (labels != ignored).sum() if named["reduction"] == _MEAN else total

    message = "fused the head with its loss, on the rows that have a label"
    return Replacement(run, (head.x, head.weight, labels), message)


def _keeps_rows(node: Node) -> bool:
    if calls(node, CASTS):
        return fake_value(node).dtype == torch.float32 and fake_value(operand(node)).is_cpu
    is_still = calls(node, RESHAPES) or permutation(node) in ([0, 1], (0, 1))
    return is_still and same_sizes(shape(node)[-1:], shape(operand(node))[-1:])


def _rewrite_experts(editor: Editor, node: Node) -> Replacement | None:
    if str(node.target) not in GROUPED_PRODUCTS or needs_grad(node):
        return None
    x, weights, ends, *others = arguments(node).values()
    if ends is None or any(others) or (rank(x), rank(weights)) != (2, 3):
        return None
    if not LINEAR.is_tuned_for(fake_value(node)) or fake_value(x).dtype != fake_value(node).dtype:
        raise Refusal(f"the linear kernel is not tuned for {fake_value(node).dtype}")
    stored = look_through(weights, lambda step: bool(permutation(step)))
    frozen = editor.options.freeze and _is_frozen(editor, stored)
    precision = editor.options.precision if frozen else "full"

    def run(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return ops.GROUPED_LINEAR(x, weights.transpose(1, 2), ends, frozen, precision)

    message = "ran the chosen experts on the tuned kernel"
    message += f", with {precision} weights" * (precision != "full")
    return Replacement(run, (x, weights, ends), message)


def _is_mostly_linear(editor: Editor) -> bool:
    cost = {True: 0, False: 0}
    for node in editor.graph.nodes:
        if (linear := match_linear(node)) or node.target in _CONVOLUTIONS:
            weight = linear.weight if linear else operand(node, 1)
            outputs = shape(node)[-1] if linear else shape(weight)[0]
            per_output = hint(fake_value(weight).numel()) // max(hint(outputs), 1)
            cost[linear is not None] += hint(fake_value(node).numel()) * per_output
    return cost[True] * 20 > cost[False]


def _rewrite(editor: Editor, node: Node) -> Replacement | None:
    first = match_linear(node)
    if first is None or not fake_value(node).is_floating_point():
        return None
    is_lowered = editor.options.precision != "full" and fake_value(node).dtype == torch.float16
    if not (LINEAR.is_tuned_for(fake_value(node)) or is_lowered):
        raise Refusal(f"the linear kernel is not tuned for {fake_value(node).dtype}")

    siblings = [first] + [
        other
        for user in sorted(first.x.users)
        if user is not node and (other := match_linear(user)) and other.x is first.x
    ]
    if gated := _match_gate(first, siblings):
        product, activation, pair = gated
        return _replacement(editor, pair, [product], activation, gated=True)
    user = only_user(node)
    if user is not None and (name := activation_name(user)):
        return _replacement(editor, [first], [user], name)
    group = [first]
    if _can_merge(editor, first, first):
        group += [other for other in siblings[1:] if _can_merge(editor, other, first)]
    return _replacement(editor, group, [linear.node for linear in group], "none")


def _match_gate(first: Linear, siblings: list[Linear]) -> tuple[Node, str, list[Linear]] | None:
    """``activation(linear(x, gate)) * linear(x, up)``, of which ``first`` is either linear."""
    for other in siblings[1:]:
        for gate, up in ((first, other), (other, first)):
            activated, product = only_user(gate.node), only_user(up.node)
            if activated is None or not (name := activation_name(activated)):
                continue
            joined = calls(product, (aten.mul.Tensor,)) and only_user(activated) is product
            if joined and same_sizes([gate.width], [up.width]):
                return product, name, [gate, up]  # type: ignore[return-value]
    return None


def _can_merge(editor: Editor, linear: Linear, first: Linear) -> bool:
    """A merged result is a slice, so nothing may write to it or see its strides."""
    effects, node, anchor = editor.effects, linear.node, first.node
    user = only_user(node)
    operands = [given for given in (linear.x, linear.weight, linear.bias) if is_tensor(given)]
    return (
        not (effects.escapes(node) or effects.writes(node))
        and not (user is not None and activation_name(user))
        and all(given < anchor and not effects.writes(given) for given in operands)  # type: ignore[operator,arg-type]
        and node.meta["autocast"] == anchor.meta["autocast"]
        and node.meta.get("ac_graph_id") == anchor.meta.get("ac_graph_id")
        and needs_grad(node) == needs_grad(anchor)
        and needs_grad(linear.weight) == needs_grad(first.weight)
        # A computed weight would keep the others from their low precision.
        and (
            editor.options.precision == "full"
            or is_weight(linear.weight) == is_weight(first.weight)
        )
    )


def _is_frozen(editor: Editor, node: Node) -> bool:
    return is_weight(node) and not needs_grad(node) and not editor.effects.writes(node)


def _replacement(
    editor: Editor, group: list[Linear], outputs: list[Node], activation: str, gated: bool = False
) -> Replacement:
    frozen = editor.options.freeze and all(_is_frozen(editor, linear.weight) for linear in group)
    precision = editor.options.precision if frozen else "full"
    settings: Any = {"activation": activation, "gated": gated, "frozen": frozen}

    def run(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> Any:
        weights = [w.t() if linear.transposed else w for w, linear in zip(weights, group)]
        result = ops.linear(x, weights, biases, **settings, precision=precision)
        return result.split([w.shape[0] for w in weights], -1) if len(outputs) > 1 else result

    if gated:
        message = f"fused a gated pair of linears with {activation}"
    elif activation != "none":
        message = f"fused a linear with {activation}"
    elif len(group) > 1:
        message = f"merged {len(group)} linears of one input"
    else:
        message = "ran a linear on the tuned kernel"
    if frozen:
        message += f", with {'prepacked' if precision == 'full' else precision} weights"
    elif editor.options.precision != "full":
        message += ", in full precision as its weights are not parameters"
    inputs = (group[0].x, [linear.weight for linear in group], [linear.bias for linear in group])
    return Replacement(run, inputs, message, outputs)
