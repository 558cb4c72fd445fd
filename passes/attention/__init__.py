"""Attention written out as two products and a softmax becomes one attention node.

softmax((q @ k.mT * scale + bias).masked_fill(~mask, fill)) @ v
-> dense_attention(q, k, v, mask=mask, bias=bias, fill=fill, scale=scale)

A mask that is proven to be causal, or a window, then becomes a setting of the call.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile import ops
from ragged_compile.aten import CASTS, COPIES, MASKED_FILLS, RESHAPES, WHERES, overloads
from ragged_compile.ops.dropout import DROPOUT
from ragged_compile.ops.support import ATTENTION
from ragged_compile.rewrite import Editor, Refusal, Replacement, Size, apply, arguments, provably
from ragged_compile.rewrite.match import (
    calls,
    constant_scalar,
    data_users,
    fake_value,
    fill_value,
    is_one,
    is_tensor,
    look_through,
    needs_grad,
    operand,
    permutation,
    rank,
    same_sizes,
    shape,
    without_copies,
)
from ragged_compile.rewrite.match.fills import HIDING_FILL, may_hold_a_fill
from ragged_compile.rewrite.match.index_map import match_gathered
from ragged_compile.rewrite.match.later_mask import LaterMask, Weighing, match_later_mask
from ragged_compile.rewrite.match.lazy_view import Step, View, run_steps, with_later_views
from ragged_compile.rewrite.match.mask_structure import NEGATIONS
from ragged_compile.rewrite.match.products import (
    Product,
    Scale,
    broadcast,
    match_product,
    match_scalar_factor,
    match_scalings,
    weighted,
)
from ragged_compile.rewrite.replace import is_lossless

from .masks import skip_other_sequences, split_mask_from_bias, state_structure
from .sinks import Sink, is_softmax_of_rows, match_sink

aten = torch.ops.aten

# In these, a score plus the least number is that number.
_WIDE = (torch.float32, torch.bfloat16)
_FLOORS = frozenset(overloads("max.other maximum clamp_min"))
_SIGNS = dict.fromkeys(overloads("add.Tensor add.Scalar"), 1) | dict.fromkeys(
    overloads("sub.Tensor sub.Scalar subtract.Tensor"), -1
)


class Bias(NamedTuple):
    term: Any
    weight: Any = 1


class Mask(NamedTuple):
    condition: Any
    hides: bool  # whether True marks the scores that are filled
    fill: Any


class Tanh(NamedTuple):
    """With the scales around it, a soft cap."""


class Floor(NamedTuple):
    """A clamp at the dtype's least number, which only turns ``-inf`` into that."""

    least: float


ScoreEdit = Scale | Bias | Mask | Floor
Edit = ScoreEdit | Weighing


@dataclass(frozen=True)
class UnfusedAttention:
    score_matmul: Product
    value_matmul: Product
    edits: list[tuple[ScoreEdit | Tanh, Node]]  # in program order, each with the node that makes it
    path: list[Node]  # from the first product to the probabilities
    softmax: Node
    later_mask: LaterMask | None
    sink: Sink | None


def fuse_attention(editor: Editor) -> None:
    apply(editor, _fuse)
    apply(editor, split_mask_from_bias)
    apply(editor, partial(skip_other_sequences, editor))
    apply(editor, partial(state_structure, editor))


def _fuse(node: Node) -> Replacement | None:
    """softmax(q @ k.mT) @ v -> dense_attention(q, k, v)"""
    found = match_unfused(node)
    if found is None:
        return None
    _check_path(found, node)
    groups = _batch_and_heads(found, node)
    query, query_scales = _without_scales(found.score_matmul.left)
    key, key_scales = _without_scales(found.score_matmul.right.transpose())
    scored, mixed = shape(found.path[0])[:-2], shape(found.path[-1])[:-2]
    query = query.regroup(scored, groups).expand([*groups, *query.shape[-2:]])
    key, values = key.regroup(scored, groups), found.value_matmul.right.regroup(mixed, groups)

    edits: list[Edit] = [*query_scales, *key_scales]
    for edit, at in found.edits:
        if not isinstance(edit, Tanh):
            edits.append(_regrouped(edit, shape(at)[:-2], groups))
    settings: dict[str, Any] = {"softcap": _softcap(found), "nan_if_empty": True}
    if (least := _masks_as_bias(found, node)) is not None:
        edits = [edit._replace(fill=least) if isinstance(edit, Mask) else edit for edit in edits]
    settings["fill"] = _fill(found) if least is None else -math.inf
    if found.sink:
        # A finite fill would not move with the other scores.
        if found.later_mask or -math.inf < settings["fill"] > HIDING_FILL:
            raise Refusal("the softmax has a sink, and a mask that does not hide its keys")
        edits.append(_regrouped(Bias(found.sink.logits, -1), shape(found.softmax)[:-2], groups))
        settings |= {"sink": True, "nan_if_empty": False}
    later = found.later_mask
    if later and _repeats_the_mask(later, found, settings["fill"]):
        # It only changes what a query with no key gets: zeros, unless it multiplies a NaN.
        is_nan = later.multiplies and settings["fill"] == -math.inf
        settings |= {"fill": -math.inf, "nan_if_empty": is_nan}
    elif later:
        view = View(later.mask).regroup(shape(later.node)[:-2], groups)
        edits.append(later.moved(view))
    seeds, dropout_p = _dropout(found.path, groups)
    attend = partial(_attend, dropout_p=dropout_p, **settings)

    sizes = [*mixed, query.shape[2], values.shape[3]]
    result = View(node).then(aten.reshape.default, sizes, sizes=sizes)
    last, steps = with_later_views(node, result.permute(found.value_matmul.order))
    message = "fused two products and a softmax into one attention call"
    return Replacement(attend, (query, key, values, seeds, edits, steps), message, outputs=[last])


def _attend(
    queries: View,
    keys: View,
    values: View,
    seeds: View | None,
    edits: list[Edit],
    steps: list[Step],
    **settings: Any,
) -> Tensor:
    query, scale, mask, bias = queries.build(), 1.0, None, None
    dtype, value, of_rows = query.dtype, values.build(), None
    for edit in edits:
        given: Any = edit[0].build() if isinstance(edit[0], View) else edit[0]
        if isinstance(edit, Weighing):
            if edit.by_query:
                of_rows = partial(edit.apply, given)
            else:
                value = edit.apply(given.mT, value)
        elif isinstance(edit, Floor):
            bias = None if bias is None else bias.clamp_min(given)
        elif isinstance(edit, Mask):
            visible = ~given if edit.hides else given
            if edit.fill is None:
                mask = visible if mask is None else mask & visible
            else:
                bias = torch.zeros_like(visible, dtype=dtype) if bias is None else bias
                bias = torch.where(visible, bias, edit.fill)
        elif isinstance(edit, Bias):
            if not isinstance(given, Tensor):
                given = query.new_ones(()) * given
            elif not given.is_floating_point():
                given = given.to(torch.promote_types(dtype, torch.float32))
            term = weighted(given, edit.weight)
            bias = term if bias is None else bias + term
        else:
            scaling = Scale(given, edit.divides)
            bias = None if bias is None else scaling.apply(bias)
            if isinstance(given, int | float):
                scale = scaling.apply(scale)
            else:
                # The kernel's scale is a constant, and fixing this one's value would add a guard.
                query = scaling.apply(query)
    output = ops.dense_attention(
        query if query.dtype == dtype else query.to(dtype),
        keys.build(),
        value,
        mask=mask,
        bias=bias,
        seeds=None if seeds is None else seeds.build(),
        scale=scale,
        **settings,
    )
    return run_steps(of_rows(output) if of_rows else output, steps)


def _repeats_the_mask(later: LaterMask, found: UnfusedAttention, fill: Any) -> bool:
    masks = [(edit, at) for edit, at in found.edits if isinstance(edit, Mask)]
    # Under a finite fill, a bias that holds another mask could leave the weight to hidden keys.
    biases = [edit.term for edit, _ in found.edits if isinstance(edit, Bias)]
    is_masked_twice = fill > -math.inf and any(map(may_hold_a_fill, filter(is_tensor, biases)))
    if len(masks) != 1 or fill > HIDING_FILL or is_masked_twice:
        return False
    ((mask, at),) = masks
    return same_sizes(shape(at), shape(later.node)) and later.hides_as(mask.condition, mask.hides)


def match_unfused(node: Node) -> UnfusedAttention | None:
    """Match at the second product."""
    value_matmul = match_product(node, in_order_of_left=True)
    if value_matmul is None or value_matmul.has_vector or value_matmul.left.steps:
        return None
    after = [value_matmul.left.source]
    later_mask = None
    while True:
        if _keeps_scores(after[-1]) or calls(after[-1], (DROPOUT,)):
            after.append(operand(after[-1]))
        elif later_mask is None and (later_mask := match_later_mask(after[-1])):
            after.append(later_mask.probabilities)
        else:
            break
    softmax = after[-1]
    sink = match_sink(softmax)
    if sink is None and not is_softmax_of_rows(softmax):
        return None
    route = _route_to_product(sink.scores if sink else operand(softmax), set())
    if route is None:
        return None
    scores = match_product(route[0][1])
    assert scores is not None
    edits: list[tuple[ScoreEdit | Tanh, Node]] = [(Scale(scores.alpha), route[0][1])]
    if scores.addend is not None:
        edits.append((Bias(scores.addend, scores.beta), route[0][1]))
    edits += [(edit, at) for edit, at in route if edit is not None]
    path = [at for _, at in route] + after[::-1]
    return UnfusedAttention(scores, value_matmul, edits, path, softmax, later_mask, sink)


def _same_matrices(first: Node, second: Node) -> bool:
    """Whether the two hold as many matrices of one shape, however their batch is grouped."""
    return (
        rank(first) >= 2
        and same_sizes(shape(first)[-2:], shape(second)[-2:])
        and provably(math.prod(shape(first)[:-2]) == math.prod(shape(second)[:-2]))
    )


def _keeps_scores(node: Node) -> bool:
    if not calls(node, RESHAPES | COPIES | CASTS):
        return False
    return (
        _same_matrices(operand(node), node)
        and fake_value(node).device == fake_value(operand(node)).device
    )


def _route_to_product(
    node: Node, seen: set[Node]
) -> list[tuple[ScoreEdit | Tanh | None, Node]] | None:
    """The nodes from a product up to this one, each with what it does to the scores."""
    if node in seen:
        return None
    seen.add(node)
    if product := match_product(node):
        return None if product.has_vector or product.order else [(None, node)]
    for scores, edit in _readings(node):
        if not is_tensor(scores) or not _same_matrices(scores, node):
            continue
        if route := _route_to_product(scores, seen):
            return [*route, (edit, node)]
    return None


def _readings(node: Node) -> Iterator[tuple[Any, ScoreEdit | Tanh | None]]:
    """Each operand that may be the scores, with what the node then does to them."""
    if _keeps_scores(node):
        yield operand(node), None
    elif calls(node, _SIGNS):
        (first, second, *_), alpha = node.args, arguments(node)["alpha"]
        if not isinstance(alpha, Node):
            yield first, Bias(second, _SIGNS[node.target] * alpha)
        if alpha == _SIGNS[node.target] == 1:
            yield second, Bias(first)
    elif calls(node, (aten.tanh.default,)):
        yield operand(node), Tanh()
    elif calls(node, _FLOORS) and fake_value(node).dtype in _WIDE:
        least = torch.finfo(fake_value(node).dtype).min
        for scores, bound in (node.args, node.args[::-1]):
            if (fill_value(bound) if is_tensor(bound) else constant_scalar(bound)) == least:
                yield scores, Floor(least)
    elif calls(node, MASKED_FILLS):
        yield node.args[0], Mask(node.args[1], True, node.args[2])
    elif calls(node, WHERES):
        condition, first, second = node.args
        yield first, Mask(condition, False, second)
        yield second, Mask(condition, True, first)
    else:
        for scaled, scale in match_scalings(node):
            # A factor that is the same for every key can move to the query.
            if not is_tensor(scale.factor) or all(map(is_one, shape(scale.factor)[-1:])):
                yield scaled, scale


def _check_path(found: UnfusedAttention, node: Node) -> None:
    first, value_matmul = found.path[0], found.value_matmul
    dtype = fake_value(first).dtype
    if not ATTENTION.runs_on(device := fake_value(node).device):
        raise Refusal(f"there is no attention kernel for {device.type}")
    for step in found.path:
        if len(data_users(step)) > 1:
            what = "scores" if step < found.softmax else "attention probabilities"
            raise Refusal(f"the {what} are also read elsewhere", "Do not keep or return them.")
        if not dtype.is_floating_point or not is_lossless(dtype, fake_value(step).dtype):
            raise Refusal(f"the scores are rounded to {fake_value(step).dtype} on the way")
    if fake_value(node).dtype != dtype:
        raise Refusal(f"the scores are {dtype}, but the values {fake_value(node).dtype}")
    if value_matmul.addend is not None or value_matmul.alpha != 1:
        raise Refusal("the product with the values is scaled or added to in the same call")
    batch = value_matmul.left.shape[:-2]
    if not provably(math.prod(broadcast(value_matmul.right.shape[:-2], batch)) == math.prod(batch)):
        raise Refusal("one set of probabilities mixes several sets of values")
    if any(
        provably(size == 0)
        for size in (*shape(first), *shape(node), found.score_matmul.left.shape[-1])
    ):
        raise Refusal("an operand is empty")
    caches = (found.score_matmul.right.source, value_matmul.right.source)
    is_tuned = ATTENTION.is_tuned_for(fake_value(node))
    if not is_tuned and not any(match_gathered(cache).gathers for cache in caches):
        raise Refusal(f"the attention kernel has no fast path for {dtype}")


def _batch_and_heads(found: UnfusedAttention, node: Node) -> tuple[Size, Size]:
    """Split the batch of matrices as the program does, even if its products are 3-D."""
    operands = (found.score_matmul.left, found.score_matmul.right, found.value_matmul.right)
    around = [operand(v.source) for v in operands if calls(v.source, RESHAPES) and not v.steps]
    around += [user for user in data_users(node) if calls(user, RESHAPES)]
    batch = shape(found.softmax)[:-2]
    for candidate in (found.softmax, *found.path, *around):
        sizes = shape(candidate)[:-2]
        if len(sizes) >= 2 and provably(math.prod(sizes) == math.prod(batch)):
            return sizes[0], math.prod(sizes[1:])
    return math.prod(batch), 1


def _without_scales(view: View) -> tuple[View, list[Scale]]:
    """Take the scalar factors off an operand, from behind its transposes too."""
    behind = [without_copies(view.source)]
    while permutation(behind[-1]):
        behind.append(without_copies(operand(behind[-1])))
    if (scaling := match_scalar_factor(behind[-1])) is None:
        return view, []
    bare = View(scaling[0])
    for transpose in reversed(behind[:-1]):
        bare = bare.permute(permutation(transpose) or ())
    for step in view.steps:
        is_permute = step.op is aten.permute.default
        bare = bare.permute(*step.arguments) if is_permute else bare.reshape(step.shape)
    bare, scales = _without_scales(bare)
    return bare, [*scales, scaling[1]]


def _regrouped(edit: ScoreEdit, batch: Sequence[Size], groups: Sequence[Size]) -> Edit:
    """The edit with its tensor as small as it can be, and broadcasting to the 4-D scores."""
    given: Any = edit[0]
    if isinstance(edit, Floor) or not is_tensor(given):
        return edit
    hides = isinstance(edit, Mask) and edit.hides
    while True:
        given = look_through(given, lambda step: step.target in COPIES | {aten.expand.default})
        if not isinstance(edit, Mask) or not calls(given, NEGATIONS):
            break
        if fake_value(operand(given)).dtype != torch.bool:
            break
        given, hides = operand(given), not hides
    view = View(given).regroup(batch, groups)
    if isinstance(edit, Mask):
        return Mask(view, hides, None)
    return Bias(view, edit.weight) if isinstance(edit, Bias) else Scale(view, edit.divides)


def _softcap(found: UnfusedAttention) -> float | None:
    """``c * tanh(x)`` is ``|c| * tanh(c * x / |c|)``, so later scales still multiply the scale."""
    cap: float | None = None
    only_scaled = True
    for edit, _ in found.edits:
        if isinstance(edit, Tanh):
            if not only_scaled:
                raise Refusal(
                    "the scores are capped after a mask, a bias or another cap", "Cap them first."
                )
            cap = 1.0
        elif cap is not None and isinstance(edit, Scale):
            if isinstance(edit.factor, Node):
                raise Refusal("the cap of the scores is not a constant")
            cap = abs(edit.apply(cap))
        only_scaled = only_scaled and isinstance(edit, Scale)
    if cap is not None and not 0 < cap < math.inf:
        raise Refusal(f"the scores are capped at {cap}")
    return cap


def _masks_as_bias(found: UnfusedAttention, node: Node) -> float | None:
    """Their fill, if a later edit changes the masked scores, so that they must be a bias."""
    kinds = [type(edit) for edit, _ in found.edits]
    masks = [(edit, fake_value(at).dtype) for edit, at in found.edits if isinstance(edit, Mask)]
    fills = {(_fill_value(edit.fill, dtype), dtype) for edit, dtype in masks}
    is_least = [dtype in _WIDE and fill == torch.finfo(dtype).min for fill, dtype in fills]
    is_biased = is_least == [True] and Bias in kinds[kinds.index(Mask) :]
    if (is_biased or Floor in kinds) and (needs_grad(node) or found.later_mask):
        what = (
            "a bias is added after a mask with a finite fill" if is_biased else "they are clamped"
        )
        raise Refusal(f"{what}, which changes a gradient of the scores", "Add the bias first.")
    if Floor in kinds and masks and not is_biased:
        raise Refusal("the scores are both masked and clamped")
    return next(iter(fills))[0] if is_biased else None


def _fill(found: UnfusedAttention) -> float:
    """What a masked score is by the time of the softmax."""
    fill = None
    for edit, at in found.edits:
        if isinstance(edit, Mask):
            new = _fill_value(edit.fill, fake_value(at).dtype)
            if fill not in (None, new):
                raise Refusal(f"two masks fill the scores with different values, {fill} and {new}")
            fill = new
        elif fill is not None and isinstance(edit, Bias) and fill != -math.inf:
            raise Refusal("a bias is added after a mask with a finite fill", "Add the bias first.")
        elif fill is not None and isinstance(edit, Scale):
            if isinstance(edit.factor, Node) or not edit.factor > 0:
                raise Refusal("the scores are masked, and then scaled by what may not be positive")
            fill = _fill_value(edit.apply(fill), fake_value(at).dtype)
    return (
        -math.inf if fill is None else _fill_value(fill, fake_value(operand(found.softmax)).dtype)
    )


def _fill_value(argument: Any, dtype: torch.dtype) -> float:
    fill = constant_scalar(argument)
    if fill is None and is_tensor(argument) and fake_value(argument).dtype == dtype:
        fill = fill_value(argument)
    if fill is None or not fill < math.inf:
        raise Refusal("the masked scores are not filled with one constant")
    return -math.inf if fill < torch.finfo(dtype).min else float(fill)


def _dropout(path: list[Node], groups: Sequence[Size]) -> tuple[View | None, float]:
    """The seeds and the rate."""
    steps = [step for step in path if step.target is DROPOUT]
    if not steps:
        return None, 0.0
    named = arguments(steps[0])
    if len(steps) > 1:
        raise Refusal("the probabilities go through dropout twice")
    if isinstance(named["dropout_p"], Node):
        raise Refusal("the dropout probability is not a constant")
    return View(named["seeds"]).regroup(shape(steps[0])[:-2], groups), named["dropout_p"]
