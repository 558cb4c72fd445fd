"""The ways in which an op reads only some rows of an operand: a mask, an index, a label."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ragged_compile.aten import MASKED_FILLS, WHERES
from ragged_compile.aten.einsum import parse_einsum
from ragged_compile.rewrite import arguments
from ragged_compile.rewrite.match import fake_value, is_tensor, needs_grad, nodes_in, rank
from ragged_compile.rewrite.match.products import MULTIPLICATIONS

from .facts import Facts
from .layouts import Layout, Sizes, sizes
from .selectors import IndexedRows, MaskedRows, Position, RowSelector

aten = torch.ops.aten


@dataclass(frozen=True)
class Read:
    """One op's use of one operand."""

    user: Node
    operand: Node
    facts: Facts

    @property
    def shape(self) -> Sizes:
        return sizes(self.operand)

    @property
    def others(self) -> list[Node]:
        return [given for given in self.user.all_input_nodes if given is not self.operand]

    @property
    def is_decided_early(self) -> bool:
        """Whether the operand appears once, and all else is known before the packed work."""
        once = nodes_in((self.user.args, self.user.kwargs)).count(self.operand) == 1
        return once and all(self.facts.hoisting.is_known(other, self.user) for other in self.others)

    @property
    def is_of_source(self) -> bool:
        """Whether the operand is what an op indexes or scores, by arguments that are known."""
        return self.user.args[0] is self.operand and self.is_decided_early


class Gate(NamedTuple):
    mask: Node
    unread: int  # the mask's value that switches the operand off
    dims: frozenset[int]  # of the operand, along which the mask varies


def _weights_mask(read: Read, weights: Any) -> Node | None:
    """A tensor that is known early, and is 0 only where these weights are."""
    if weights in read.facts.supports:
        return read.facts.supports[weights]
    # The gradient of a weight is the operand's value, even where the weight is zero.
    if not is_tensor(weights) or weights is read.operand or needs_grad(weights):
        return None
    hoisting = read.facts.hoisting
    is_mask = hoisting.is_known(weights, read.user) and hoisting.varies_by_call(weights)
    return weights if is_mask else None


def match_gate(read: Read) -> Gate | None:
    """An elementwise op whose result does not depend on the operand where a mask says so."""
    user = read.user
    args: Any = user.args
    selects = user.target is aten.masked_select.default
    if sum(given is read.operand for given in args) != 1:
        return None
    mask: Any
    if user in read.facts.unhidden:
        mask, unread = read.facts.unhidden[user], 0
    elif selects or user.target in MASKED_FILLS:
        mask, unread = (args[1] if args[0] is read.operand else None), int(not selects)
    elif user.target in WHERES:
        mask, unread = args[0], int(args[1] is not read.operand)
    elif user.target in MULTIPLICATIONS:
        mask, unread = args[args[0] is read.operand], 0
    else:
        return None
    if (mask := _weights_mask(read, mask)) is None or rank(mask) > len(read.shape):
        return None
    shift = len(read.shape) - rank(mask)
    dims = frozenset(dim + shift for dim in read.facts.variation.varying_dims(mask))
    # Along a dimension in which the operand is broadcast, each of its elements meets many flags.
    return None if any(read.shape[dim] == 1 for dim in dims) else Gate(mask, unread, dims)


def layout_by_mask(read: Read) -> Layout | None:
    gate = match_gate(read)
    if gate is None or not 0 < len(gate.dims) < min(3, len(read.shape)):
        return None
    *batch, length = sorted(gate.dims)
    return Layout.along(read.shape, batch[0] if batch else None, length)


def layout_by_index(read: Read) -> Layout | None:
    is_indexed = len(read.shape) > 2 and read.is_of_source
    return Layout.along(read.shape, 0, 1) if is_indexed else None


def layout_by_weights(read: Read) -> Layout | None:
    """``[batch, length, width]``, if a product gives each such row a weight that may be 0."""
    layout = Layout.along(read.shape, 0, 1) if len(read.shape) == 3 else None
    find = by_einsum if read.user.target is aten.einsum.default else by_matmul
    return layout if layout and find(read, layout) else None


def by_mask(read: Read, layout: Layout) -> RowSelector | None:
    """``h * mask``, ``h.masked_fill(mask, c)`` or ``where(mask, h, c)``"""
    gate = match_gate(read)
    if gate is None or layout.length.dim not in gate.dims or not gate.dims <= layout.dims:
        return None
    return MaskedRows(gate.mask, gate.unread, layout, read.shape)


def by_matmul(read: Read, layout: Layout) -> RowSelector | None:
    """``weights[:, None] @ h`` or ``h.mT @ weights[..., None]``"""
    if len(read.others) != 1 or not 2 <= len(read.shape) == rank(read.others[0]):
        return None
    *batch, rows, columns = range(len(read.shape))
    on_left = read.user.args[0] is not read.operand
    return _weighted(read, layout, (*batch, columns, None) if on_left else (*batch, None, rows))


def by_einsum(read: Read, layout: Layout) -> RowSelector | None:
    """``einsum("bld,bl->bd", h, weights)``"""
    named = arguments(read.user)
    factors = named["tensors"]
    if len(factors) != 2 or len(read.others) != 1:
        return None
    einsum = parse_einsum(named["equation"], [rank(factor) for factor in factors])
    own, other = einsum.operands if factors[0] is read.operand else einsum.operands[::-1]
    order = tuple(other.index(label) if label in other else None for label in own)
    return None if einsum.has_diagonal else _weighted(read, layout, order)


def _weighted(read: Read, layout: Layout, order: tuple[int | None, ...]) -> RowSelector | None:
    """A product in which each row meets weights of its own, which are the same for its features."""
    if (mask := _weights_mask(read, read.others[0])) is None:
        return None
    placed = [1 if dim is None else sizes(mask)[dim] for dim in order]
    wanted = [size if dim in layout.dims else 1 for dim, size in enumerate(read.shape)]
    return MaskedRows(mask, 0, layout, read.shape, order) if placed == wanted else None


def label_layout(layout: Layout) -> Layout | None:
    """The layout of a loss's labels, which lack the scores' dimension 1."""
    return layout.with_axes([None if a.dim == 1 else a.at(max(a.dim - 1, 0)) for a in layout.axes])


def label_sizes(scores: Node) -> Sizes:
    """The labels' own sizes may be other symbols, whose product alone is known to agree."""
    return sizes(scores)[:1] + sizes(scores)[2:]


def by_label(read: Read, layout: Layout) -> RowSelector | None:
    """A loss skips the rows whose labels are all ``ignore_index``."""
    named = arguments(read.user)
    labels, own = named["target"], label_layout(layout)
    if not read.is_of_source or own is None:
        return None
    if fake_value(labels).is_floating_point() or rank(labels) == 0:
        return None
    return MaskedRows(labels, named["ignore_index"], own, label_sizes(read.operand))


def _works_along_length(read: Read, layout: Layout) -> bool:
    dim = arguments(read.user)["dim"]
    return read.is_of_source and dim is not None and dim % len(read.shape) == layout.length.dim


def _has_whole_axes(read: Read, layout: Layout) -> bool:
    return all(read.shape[axis.dim] == axis.size for axis in layout.axes)


def by_select(read: Read, layout: Layout) -> RowSelector | None:
    """``h[:, 0]``"""
    is_position = _works_along_length(read, layout) and _has_whole_axes(read, layout)
    return Position(arguments(read.user)["index"]) if is_position else None


def by_slice(read: Read, layout: Layout) -> RowSelector | None:
    """``h[:, :1]``"""
    if not (_works_along_length(read, layout) and _has_whole_axes(read, layout)):
        return None
    start = arguments(read.user)["start"] or 0
    # A start before the beginning is clamped, where a position would be out of range.
    is_position = sizes(read.user)[layout.length.dim] == 1 and isinstance(start, int)
    return Position(start) if is_position and start >= -2 else None


def by_index_select(read: Read, layout: Layout) -> RowSelector | None:
    return IndexedRows(read.user, layout) if _works_along_length(read, layout) else None


def by_gather(read: Read, layout: Layout) -> RowSelector | None:
    """``gather`` or ``take_along_dim``"""
    if not _works_along_length(read, layout):
        return None
    (index,), batch = read.others, layout.batch.dim if layout.batch else None
    one_row_each = (
        _has_whole_axes(read, layout)
        and sizes(read.user)[layout.length.dim] == 1
        and (batch is None or sizes(index)[batch] == layout.grid.batch)
        and read.facts.variation.varying_dims(index) <= {batch}
    )
    return Position(index, batch) if one_row_each else IndexedRows(read.user, layout)


def by_index(read: Read, layout: Layout) -> RowSelector | None:
    """``h[mask]``, ``h[arange(B), last]`` or any other indexing of the length."""
    if not read.is_of_source:
        return None
    indices: list[Node | None] = arguments(read.user)["indices"]
    if any(fake_value(index).dtype in (torch.bool, torch.uint8) for index in read.others):
        mask, *others = indices
        if mask is None or others or layout.dims != set(range(rank(mask))):
            return None
        order = (*range(rank(mask)), *[None] * (len(read.shape) - rank(mask)))
        return MaskedRows(mask, 0, layout, read.shape, order)

    by_dim = dict(enumerate(indices))
    if (position := by_dim.get(layout.length.dim)) is None:
        return None
    one_row_each = _has_whole_axes(read, layout) and sizes(position) == (layout.grid.batch,)
    if one_row_each and layout.batch is not None:
        sequence = by_dim.get(layout.batch.dim)
        one_row_each = (
            sequence is not None
            and sizes(sequence) == sizes(position)
            and read.facts.variation.counts_up(sequence)
        )
    return Position(position, 0) if one_row_each else IndexedRows(read.user, layout)
