"""The ops that read only some rows of an operand: masked pooling, indexing, a loss, attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ragged_compile.aten import MASKED_FILLS, MATMULS, RESHAPES, WHERES, overloads
from ragged_compile.rewrite import Refusal, arguments
from ragged_compile.rewrite.effects import Effects
from ragged_compile.rewrite.match import fake_value, fill_value, is_tensor, needs_grad, rank
from ragged_compile.rewrite.match.attention import Attention

from .hoisting import Masks, counts_up, varying_dims
from .layouts import Layout, Sizes, sizes
from .row_maps import LOSSES
from .selectors import HIDDEN, Atom, Flagged, Keys, Picked, Position

aten = torch.ops.aten

_MULTIPLIES = frozenset(overloads("mul.Tensor multiply.Tensor"))
_GATHERS = frozenset(overloads("gather take_along_dim"))
_INDEXERS = _GATHERS | frozenset(overloads("index.Tensor index_select"))

# A fill between this and HIDDEN is surely meant as a mask, but proves nothing.
_WEAK_FILL = -1e3


def gate(node: Node, operand: Node) -> tuple[Node, int] | None:
    """For an elementwise op, the tensor that switches ``operand`` off, and the value that does."""
    args: Any = node.args
    if sum(given is operand for given in args) != 1 or len(args) < 2:
        return None
    if node.target in _MULTIPLIES:
        other = args[1] if args[0] is operand else args[0]
        # The gradient of a weight is the operand's value, even where the weight is zero.
        return (other, 0) if is_tensor(other) and not needs_grad(other) else None
    if node.target in MASKED_FILLS and args[0] is operand:
        return args[1], 1
    if node.target in WHERES and args[0] is not operand:
        return args[0], int(args[1] is not operand)
    return None


def guess_layout(node: Node, operand: Node, masks: Masks) -> Layout | None:
    """Where no attention has said so, take a reader's word for the operand's batch and length."""
    shape = sizes(operand)
    if (found := gate(node, operand)) and masks.varies_by_call(found[0]) and shape == sizes(node):
        varying = varying_dims(found[0], masks.effects)
        dims = sorted(dim + len(shape) - rank(found[0]) for dim in varying)
        if masks.is_known(found[0], node) and 0 < len(dims) < min(3, len(shape)):
            return Layout.along(shape, dims[0] if dims[1:] else None, dims[-1])
    elif (
        len(shape) > 2 and node.args[0] is operand and node.target in {aten.select.int, *_INDEXERS}
    ):
        return Layout.along(shape, 0, 1)
    return None


def rows_read(node: Node, operand: Node, layout: Layout, masks: Masks) -> Atom | None:
    """The rows of ``operand`` that ``node`` reads, or None if it may read them all."""
    others = [given for given in node.all_input_nodes if given is not operand]
    shape = sizes(operand)
    if found := gate(node, operand):
        flags, unread = found
        dims = {dim + len(shape) - rank(flags) for dim in varying_dims(flags, masks.effects)}
        usable = masks.is_known(flags, node) and masks.varies_by_call(flags)
        if usable and shape == sizes(node) and layout.length.dim in dims and dims <= layout.dims:
            return Flagged(flags, unread, layout, shape)
    if not all(masks.is_known(other, node) for other in others):
        return None
    if node.target in (*MATMULS, aten.einsum.default):
        return _weighted_sum(node, operand, layout, others)
    if not node.args or node.args[0] is not operand or operand in node.args[1:]:
        return None
    if node.target in LOSSES:
        return _labelled(node, layout)
    if node.target is aten.index.Tensor and operand in node.args[1]:  # type: ignore[operator]
        return None
    if node.target is aten.index.Tensor and any(fake_value(i).dtype == torch.bool for i in others):
        index: Any = node.args[1]
        fits = len(index) == 1 and layout.dims == set(range(rank(index[0])))
        order = (*range(rank(index[0])), *[None] * (len(shape) - rank(index[0])))
        return Flagged(index[0], 0, layout, shape, order) if fits else None
    if position := _position(node, layout, shape, masks.effects):
        return position
    if node.target is aten.index.Tensor:
        indexed = [dim for dim, index in enumerate(node.args[1]) if index is not None]  # type: ignore[arg-type]
        return Picked(node, layout) if layout.length.dim in indexed else None
    if node.target in _INDEXERS and arguments(node)["dim"] in (
        layout.length.dim,
        layout.length.dim - len(shape),
    ):
        return Picked(node, layout)
    return None


def _weighted_sum(node: Node, operand: Node, layout: Layout, others: list[Node]) -> Atom | None:
    """Pooling written as a product with the mask."""
    if len(others) != 1 or needs_grad(others[0]):
        return None
    (weights,), shape = others, sizes(operand)
    if node.target is aten.einsum.default:
        equation, factors = node.args[:2]
        terms = str(equation).replace(" ", "").partition("->")[0].split(",")
        if len(terms) != 2 or "." in str(equation):
            return None
        own, other = terms if factors[0] is operand else terms[::-1]  # type: ignore[index]
        if not set(other) <= set(own) or len(set(own)) + len(set(other)) < len(own + other):
            return None
        order = tuple(other.index(letter) if letter in other else None for letter in own)
    else:
        *lead, rows, columns = range(len(shape)) if len(shape) > 1 else (0, 0)
        on_left = node.args[0] is weights
        if (
            rank(weights) != len(shape)
            or len(shape) < 2
            or sizes(weights)[rows if on_left else columns] != 1
        ):
            return None
        order = (*lead, columns, None) if on_left else (*lead, None, rows)
    wide = {at for at, dim in enumerate(order) if dim is not None and sizes(weights)[dim] != 1}
    fits = wide == layout.dims and all(sizes(weights)[order[at]] == shape[at] for at in wide)  # type: ignore[index]
    return Flagged(weights, 0, layout, shape, order) if fits else None


def label_layout(layout: Layout) -> Layout | None:
    """The layout of a loss's labels, which lack the scores' dimension 1."""
    return layout.with_axes([None if a.dim == 1 else a.at(max(a.dim - 1, 0)) for a in layout.axes])


def label_sizes(scores: Node) -> Sizes:
    """The labels' own sizes may be other symbols, whose product alone is known to agree."""
    return sizes(scores)[:1] + sizes(scores)[2:]


def _labelled(node: Node, layout: Layout) -> Atom | None:
    named = arguments(node)
    labels, own, ignored = named["target"], label_layout(layout), named["ignore_index"]
    if own is None or fake_value(labels).is_floating_point() or rank(labels) == 0:
        return None
    return Flagged(labels, ignored, own, label_sizes(named["self"]))


def _position(node: Node, layout: Layout, shape: Sizes, effects: Effects) -> Position | None:
    if any(shape[axis.dim] != axis.size for axis in layout.axes):
        return None
    length, batch = layout.length.dim, layout.batch.dim if layout.batch else None
    if node.target is aten.index.Tensor:
        indices: dict[int | None, Any] = dict(enumerate(arguments(node)["indices"]))
        position, sequence = indices.get(length), indices.get(batch)
        if position is None or sizes(position) != (layout.grid[0],):
            return None
        in_order = layout.batch is None or (
            sequence is not None
            and sizes(sequence) == sizes(position)
            and counts_up(sequence, effects)
        )
        return Position(position, 0) if in_order else None
    if node.target not in (aten.select.int, aten.slice.Tensor, *_GATHERS):
        return None
    named = arguments(node)
    if named["dim"] not in (length, length - len(shape)):
        return None
    if node.target is aten.select.int:
        return Position(named["index"])
    if sizes(node)[length] != 1:
        return None
    if node.target is aten.slice.Tensor:
        # A start before the beginning is clamped, where a position would be out of range.
        start = named["start"] or 0
        return Position(start) if isinstance(start, int) and start >= -2 else None
    index = named.get("index") or named["indices"]
    whole_batch = batch is None or sizes(index)[batch] == layout.grid[0]
    by_sequence = whole_batch and varying_dims(index, effects) <= {batch}
    return Position(index, batch) if by_sequence else None


def addends(node: Node) -> Iterator[Node]:
    if node.target is aten.add.Tensor and arguments(node)["alpha"] == 1:
        for term in node.args[:2]:
            if is_tensor(term):
                yield term  # type: ignore[misc]


def score_terms(node: Node) -> list[Node]:
    """What a bias is summed or reshaped from."""
    return list(addends(node)) or node.all_input_nodes[: node.target in RESHAPES]


def visible_keys(node: Node, call: Attention, masks: Masks) -> Keys:
    """Describe the keys that an attention call can see, or say why any key may count."""
    known, pending = [], [(call.bias, node)] if call.bias is not None else []
    while pending:
        term, reader = pending.pop()
        if masks.is_known(term, reader):
            known.append(term)
        elif masks.effects.is_stable(term):
            pending += [(part, term) for part in addends(term)]
    mask = call.mask if call.mask is not None and masks.is_known(call.mask, node) else None
    if mask is not call.mask and (known or call.fill != -math.inf):
        raise Refusal("attention's mask is computed from the model's own results")

    per_key = [
        term for term in (mask, *known) if term and sizes(term)[-1:] == sizes(call.key)[-2:-1]
    ]
    hiding = any(map(masks.varies_by_call, per_key))
    if not hiding and call.causal:
        return Keys(None, (), -math.inf, rank(call.query))
    if not hiding:
        raise Refusal("attention has no padding mask, so every key is read")
    fills = [call.fill] if mask is not None else []
    fills += [-abs(number) for term in known for number in _constants_behind(term)]
    if HIDDEN < (fill := min(fills, default=0)) <= _WEAK_FILL or (mask and call.fill > HIDDEN):
        raise Refusal(
            f"attention masks with {fill:g}, which a large score could outweigh",
            "Mask with a bool tensor, -inf or torch.finfo(torch.float32).min.",
        )
    return Keys(mask, tuple(known), call.fill, rank(call.query))


def _constants_behind(node: Node) -> Iterator[float]:
    seen, pending = {node}, [node]
    while pending:
        step = pending.pop()
        for given in (step, *step.args) if step.op == "call_function" else ():
            if step.target is not aten.slice.Tensor and (number := fill_value(given)) is not None:
                yield number
        fresh = [given for given in step.all_input_nodes if given not in seen]
        seen.update(fresh)
        pending += fresh
