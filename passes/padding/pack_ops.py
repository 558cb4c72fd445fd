"""Move values into and out of packed form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.rewrite import Editor
from ragged_compile.rewrite.match import rank

from .layouts import ONE, Layout, Sizes, sizes

aten = torch.ops.aten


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


def reshape(editor: Editor, node: Node, shape: Any) -> Node:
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
    return _move(editor, reshape(editor, node, parts), places, list(range(len(places))))


def lay_out(editor: Editor, node: Node, layout: Layout, shape: Sizes) -> Node:
    """The inverse of `rows_first`."""
    _, places = layout.split(shape)
    return reshape(editor, _move(editor, node, list(range(len(places))), places), shape)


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


def spread(editor: Editor, per_row: Node, layout: Layout, shape: Sizes) -> Node:
    """Make a ``[batch, length]`` tensor broadcast against one with this layout and shape."""
    narrow = tuple(size if dim in layout.dims else ONE for dim, size in enumerate(shape))
    parts, places = layout.split(narrow)
    lead = [axis.size for axis in layout.axes]
    rest = [size for place, size in enumerate(parts) if place not in places]
    per_row = reshape(editor, per_row, [*lead, *[1] * len(rest)])
    return lay_out(editor, editor.emit(aten.expand.default, per_row, lead + rest), layout, narrow)
