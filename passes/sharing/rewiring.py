"""List only the distinct rows of a set, and let every reader find those that it wants.

The listing keeps its node and its symbol, which now counts the distinct rows. So all the row-wise
nodes between the gathers and the readers stay as they are.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ragged_compile.passes.padding.hoisting import keep_from_checkpoints, move_before
from ragged_compile.passes.padding.row_sets import list_rows
from ragged_compile.rewrite import Editor, arguments
from ragged_compile.rewrite.match import operand
from ragged_compile.rewrite.match.attention import scoring_of
from ragged_compile.rewrite.match.listing import Listing, listing_of, mark_listing
from ragged_compile.rewrite.replace import align

from .row_set import RowSet
from .visibility import Masking, find_owners

aten = torch.ops.aten

_NO_REDUCTION, _MEAN = 0, 1


class _Tables(NamedTuple):
    is_first: Any  # flat: the rows that are computed
    query_offsets: Any
    row_of: Any  # [batch, length]: the computed row that stands for each, or else one past the last
    # For every row that is kept:
    key_rows: Any
    key_positions: Any
    key_offsets: Any


def _tables(keep: Tensor, owners: Tensor) -> tuple[Tensor, ...]:
    is_first = owners == torch.arange(owners.numel(), device=keep.device).view(owners.shape)
    places = F.pad(is_first.flatten().cumsum(0), (1, 0))
    row_of = places[owners]
    sequence, position, key_offsets = list_rows(keep)
    query_offsets = F.pad(is_first.sum(1).cumsum(0), (1, 0))
    return (
        is_first.flatten(),
        query_offsets,
        row_of,
        row_of[sequence, position],
        position,
        key_offsets,
    )


def rewire(editor: Editor, rows: RowSet) -> None:
    listing = rows.listing
    move_before(operand(listing), rows.late)
    maskings = dict.fromkeys(map(_masking, rows.own_attention))
    last = listing.prev
    with editor.before(listing):
        owners = editor.trace(
            find_owners, rows.keep, list(rows.features), list(maskings), rows.depends_on_position
        )
        tables = _Tables(*editor.trace(_tables, rows.keep, owners))
    keep_from_checkpoints(last, listing)
    editor.redirect(operand(listing), tables.is_first, [listing])
    of_keys = listing_of(tables.key_positions)
    mark_listing(of_keys, Listing(rows.is_whole))
    mark_listing(listing, Listing(rows.is_whole, distinct_among=of_keys.name))

    for node in (*rows.own_attention, *rows.other_attention):
        node.update_arg(4, tables.key_offsets)
        node.update_kwarg("key_rows", tables.key_rows)
        node.update_kwarg("key_positions", tables.key_positions)
    for node in rows.own_attention:
        node.update_arg(3, tables.query_offsets)
    for node in rows.lookups:
        (index,) = arguments(node)["indices"]
        _replace(
            editor,
            node,
            lambda values, table, at: values[table[at]],
            operand(node),
            tables.key_rows,
            index,
        )
    has_gaps = not rows.is_whole
    for node in rows.unpackings:
        _replace(editor, node, _unpacked, arguments(node)["values"], tables.row_of, has_gaps)
    for node in rows.losses:
        named = arguments(node)
        _replace(editor, node, _loss, node.target, named, tables.key_rows)


def _masking(attention: Node) -> Masking:
    named, scoring = arguments(attention), scoring_of(attention)
    return Masking(named["mask"], named["bias"], scoring.fill, scoring.causal, scoring.window)


def _replace(editor: Editor, old: Node, function: Any, *inputs: Any) -> None:
    with editor.before(old):
        new = align(editor, editor.trace(function, *inputs), old)
    editor.redirect(old, new, old.users)
    editor.erase_unread(old)


def _unpacked(values: Tensor, row_of: Tensor, has_gaps: bool) -> Tensor:
    if has_gaps:
        values = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return values.index_select(0, row_of.flatten()).unflatten(0, row_of.shape)


def _loss(op: Any, named: dict[str, Any], rows: Tensor) -> Tensor:
    """Each row counts as often as it occurs."""
    settings = [_NO_REDUCTION if name == "reduction" else given for name, given in named.items()]
    total = op(*settings)[rows].sum()
    if named["reduction"] != _MEAN:
        return total
    return total / (named["target"] != named["ignore_index"])[rows].sum()
