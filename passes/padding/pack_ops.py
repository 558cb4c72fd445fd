"""Compute a region's rows in the graph, and move values into and out of packed form."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ragged_compile.rewrite import Editor, arguments, provably
from ragged_compile.rewrite.match import fake_value, operand, rank

from .hoisting import varying_dims
from .layouts import ONE, Layout, Sizes, sizes
from .selectors import HIDDEN, SEEN, Flagged, Keys, Picked, Position

aten = torch.ops.aten

Grid = tuple[sympy.Expr, sympy.Expr]


@dataclass(eq=False, frozen=True)
class Rows:
    """The rows that are kept, sequence by sequence."""

    sequence: Node  # [count]
    position: Node  # [count]
    offsets: Node  # [batch + 1]
    keep: Node | None  # [batch, length], or None when each sequence has exactly one row

    @property
    def count(self) -> sympy.Expr:
        return sizes(self.position)[0]


def _list_rows(keep: Tensor) -> tuple[Tensor, ...]:
    flat = keep.flatten().nonzero()[:, 0]
    return flat // keep.shape[1], flat % keep.shape[1], F.pad(keep.sum(1).cumsum(0), (1, 0))


def rows_where(editor: Editor, keep: Node) -> Rows:
    sequence, position, offsets = editor.trace(_list_rows, keep)
    return Rows(sequence, position, offsets, keep)


def rows_at(editor: Editor, atom: Position, grid: Grid) -> Rows:
    def one_each(index: Any, batch: int, length: int) -> tuple[Tensor, ...]:
        if isinstance(index, Tensor):
            first = tuple(slice(None) if d == atom.batch_dim else 0 for d in range(index.dim()))
            position = index[first].expand(batch).long()
        else:
            position = torch.full((batch,), index, dtype=torch.int64, device="cpu")
        steps = torch.arange(batch + 1, device="cpu")
        return steps[:-1], torch.where(position < 0, position + length, position), steps

    sequence, position, offsets = editor.trace(one_each, atom.index, *grid)
    return Rows(sequence, position, offsets, None)


def one_hot(editor: Editor, rows: Rows, grid: Grid) -> Node:
    def mark(position: Tensor, length: int) -> Tensor:
        return position[:, None] == torch.arange(length, device="cpu")

    return editor.trace(mark, rows.position, grid[1])


def _reshape(editor: Editor, node: Node, shape: Any) -> Node:
    same = sizes(node) == tuple(shape)
    return node if same else editor.emit(aten.reshape.default, node, list(shape))


def _move(editor: Editor, node: Node, source: list[int], destination: list[int]) -> Node:
    order = [dim for dim in range(rank(node)) if dim not in source]
    for place, dim in sorted(zip(destination, source)):
        order.insert(place, dim)
    return node if order == sorted(order) else editor.emit(aten.permute.default, node, order)


def rows_first(editor: Editor, node: Node, layout: Layout, shape: Sizes = ()) -> Node:
    """View as ``[batch, length, ...]``, without the batch if the layout has none.

    ``shape`` is the node's own, in the layout's symbols if the node has others.
    """
    parts, places = layout.split(shape or sizes(node))
    return _move(editor, _reshape(editor, node, parts), places, list(range(len(places))))


def lay_out(editor: Editor, node: Node, layout: Layout, shape: Sizes) -> Node:
    """The inverse of `rows_first`."""
    _, places = layout.split(shape)
    return _reshape(editor, _move(editor, node, list(range(len(places))), places), shape)


def _index(rows: Rows, layout: Layout) -> list[Node]:
    return [rows.sequence, rows.position][-len(layout.axes) :]


def pack(editor: Editor, padded: Node, layout: Layout, rows: Rows, shape: Sizes = ()) -> Node:
    shape = shape or sizes(padded)
    by_row = rows_first(editor, padded, layout, shape)
    taken = editor.emit(aten.index.Tensor, by_row, _index(rows, layout))
    return lay_out(editor, taken, layout.packed(rows.count), layout.packed_sizes(shape, rows.count))


def repack(
    editor: Editor, packed: Node, layout: Layout, shape: Sizes, old: Rows, new: Rows
) -> Node:
    """Keep only the rows ``new``, all of which are among ``old``."""

    def take(values: Tensor, keep: Tensor | None, sequence: Tensor, position: Tensor) -> Tensor:
        if keep is None:
            return values[sequence]
        return values[keep.flatten().cumsum(0).view(keep.shape)[sequence, position] - 1]

    values = rows_first(editor, packed, layout.packed(old.count))
    taken = editor.trace(take, values, old.keep, new.sequence, new.position)
    return lay_out(editor, taken, layout.packed(new.count), layout.packed_sizes(shape, new.count))


def unpack(editor: Editor, packed: Node, layout: Layout, shape: Sizes, rows: Rows) -> Node:
    """Back to the padded shape, with zeros in the rows that were not kept."""
    values = rows_first(editor, packed, layout.packed(rows.count))
    full = [*(axis.size for axis in layout.axes), *sizes(values)[1:]]
    zeros = editor.emit(aten.new_zeros.default, values, full)
    filled = editor.emit(aten.index_put.default, zeros, _index(rows, layout), values)
    return lay_out(editor, filled, layout, shape)


def repeat_row(editor: Editor, packed: Node, layout: Layout, shape: Sizes, rows: Rows) -> Node:
    """Show each sequence's one row at every position, which needs no memory."""
    values = rows_first(editor, packed, layout.packed(rows.count))
    if layout.batch is not None:
        values = editor.emit(aten.unsqueeze.default, values, 1)
    lead = [axis.size for axis in layout.axes]
    wide = editor.emit(aten.expand.default, values, [*lead, *sizes(values)[len(lead) :]])
    return lay_out(editor, wide, layout, shape)


def _by_row(layout: Layout, shape: Sizes) -> Sizes:
    return tuple(size if dim in layout.dims else ONE for dim, size in enumerate(shape))


def spread(editor: Editor, per_row: Node, layout: Layout, shape: Sizes) -> Node:
    """Make a ``[batch, length]`` tensor broadcast against one with this layout and shape."""
    narrow = _by_row(layout, shape)
    parts, places = layout.split(narrow)
    lead = [axis.size for axis in layout.axes]
    rest = [size for place, size in enumerate(parts) if place not in places]
    per_row = _reshape(editor, per_row, [*lead, *[1] * len(rest)])
    return lay_out(editor, editor.emit(aten.expand.default, per_row, lead + rest), layout, narrow)


def flagged_rows(editor: Editor, atom: Flagged) -> Node:
    full = len(atom.shape)
    order = atom.order or [*[None] * full, *range(rank(atom.flags))][-full:]
    varying = varying_dims(atom.flags, editor.effects)

    def differs(flags: Tensor, unread: int, shape: list[int]) -> Tensor:
        flags = flags[tuple(slice(None if d in varying else 1) for d in range(flags.dim()))]
        unused = [dim for dim in range(flags.dim()) if dim not in order]
        placed = flags.permute(*(dim for dim in order if dim is not None), *unused)
        lengths = [1 if dim is None else flags.shape[dim] for dim in order]
        return (placed.reshape(lengths) != unread).expand(shape)

    narrow = _by_row(atom.layout, atom.shape)
    flags = editor.trace(differs, atom.flags, atom.unread, list(narrow))
    flags = rows_first(editor, flags, atom.layout, narrow)
    if rest := list(range(len(atom.layout.axes), rank(flags))):
        flags = editor.emit(aten.any.dims, flags, rest)
    return _reshape(editor, flags, atom.layout.grid)


def picked_rows(editor: Editor, atom: Picked) -> Node:
    """Run the indexing op on the rows' own numbers, to see which it takes."""
    reader, (batch, length) = atom.reader, atom.layout.grid
    shape = sizes(operand(reader))
    numbers = editor.emit(aten.arange.default, batch * length, device="cpu")
    numbers = editor.emit(
        aten.expand.default, spread(editor, numbers, atom.layout, shape), list(shape)
    )
    taken = editor.emit(reader.target, numbers, *reader.args[1:], **reader.kwargs)  # type: ignore[arg-type]

    def mark(taken: Tensor, batch: int, length: int) -> Tensor:
        keep = taken.new_zeros(batch * length, dtype=torch.bool)
        return keep.index_put([taken.flatten()], keep.new_ones(())).view(batch, length)

    return editor.trace(mark, taken, batch, length)


def sliced_rows(editor: Editor, reader: Node, inner: Node, grid: Grid) -> Node:
    named = arguments(reader)
    nothing = editor.emit(aten.new_zeros.default, inner, list(grid))
    bounds = named["start"], named["end"], named["step"]
    return editor.emit(aten.slice_scatter.default, nothing, inner, 1, *bounds)


def over_heads(scores: Tensor, attention_rank: int) -> Tensor:
    """A mask or bias as ``[batch, heads, queries, keys]``, any of which may be 1."""
    scores = scores[(None,) * (attention_rank - scores.dim())]
    return scores if attention_rank == 4 else scores[:, None]


def _offsets(keys: Keys, mask: Tensor | None, biases: list[Tensor]) -> Tensor:
    """What the mask and the biases add to the scores."""
    terms = [over_heads(bias.detach(), keys.rank) for bias in biases]
    offsets = functools.reduce(operator.add, terms) if terms else None
    if mask is None:
        assert offsets is not None
        return offsets
    mask = over_heads(mask, keys.rank)
    offsets = mask.new_zeros((), dtype=torch.float32) if offsets is None else offsets
    return torch.where(
        mask, offsets.float(), max(keys.fill, -1e30) if keys.fill > -math.inf else keys.fill
    )


def without_repeats(editor: Editor, scores: Node) -> Node:
    """Cut a mask or bias to size 1 wherever it does not vary, so that less of it is computed."""
    varying = varying_dims(scores, editor.effects)
    for dim, size in enumerate(fake_value(scores).shape):
        if dim not in varying and provably(size > 1):
            scores = editor.emit(aten.narrow.default, scores, dim, 0, 1)
    return scores


def _mask_operands(editor: Editor, keys: Keys) -> tuple[Node | None, list[Node]]:
    mask = keys.mask and without_repeats(editor, keys.mask)
    return mask, [without_repeats(editor, bias) for bias in keys.biases]


def visible_rows(editor: Editor, keys: Keys, grid: Grid) -> Node:
    def visible(mask: Tensor | None, biases: list[Tensor], batch: int, length: int) -> Tensor:
        seen = ~(_offsets(keys, mask, biases) <= HIDDEN) if biases else over_heads(mask, keys.rank)  # type: ignore[arg-type]
        return seen.any((1, 2)).expand(batch, length)

    return editor.trace(visible, *_mask_operands(editor, keys), *grid)


def with_earlier_rows(editor: Editor, keep: Node) -> Node:
    """Under a causal mask alone, a row reads every row before it."""

    def extend(keep: Tensor) -> Tensor:
        steps = torch.arange(keep.shape[1], device="cpu")
        return steps <= torch.where(keep, steps, -1).amax(1, keepdim=True)

    return editor.trace(extend, keep)


def with_starved_sequences(editor: Editor, keep: Node, keys: Keys, own: bool, causal: bool) -> Node:
    """Keep the whole of each sequence in which a query sees no key, yet has finite scores.

    Its softmax spreads over the hidden keys. With ``own``, the queries are among the kept rows.
    """

    def extend(keep: Tensor, mask: Tensor | None, biases: list[Tensor]) -> Tensor:
        offsets = _offsets(keys, mask, biases)
        seen, finite = offsets > SEEN, offsets > -math.inf
        if causal:
            # Query i sees keys 0 to i. With fewer queries than keys, the extra ones do no harm.
            steps = torch.arange(keep.shape[1], device="cpu")
            queries = (
                steps
                if offsets.shape[2:3] == (1,)
                else torch.arange(offsets.shape[2], device="cpu")
            )
            past = queries[:, None] >= steps
            seen, finite = seen & past, finite & past
        starved = (finite.any(3) & ~seen.any(3)).any(1)
        return keep | (starved & keep if own else starved).any(1, keepdim=True)

    return editor.trace(extend, keep, *_mask_operands(editor, keys))
