"""Build each region again on its rows alone, beside the padded nodes, and then replace those.

No node is edited or erased here. A padded value that still has users gets an aligned replacement,
and the rest are dead code, so whatever has a side effect stays.
"""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ragged_compile._torch.graphs import is_erased
from ragged_compile.ops.attention_op import batched_attention
from ragged_compile.rewrite import Editor, Refusal, arguments
from ragged_compile.rewrite.effects import viewed_by
from ragged_compile.rewrite.match import (
    fake_value,
    is_tensor,
    look_through,
    needs_grad,
    op_name,
    operand,
    rank,
)
from ragged_compile.rewrite.match.attention import Attention
from ragged_compile.rewrite.match.listing import PACKED_ATTENTION, mark_packed
from ragged_compile.rewrite.replace import Mismatch, align

from . import pack_ops
from .hoisting import is_costly
from .layouts import Layout, Sizes, attention_layout, sizes
from .liveness import Liveness, Region
from .pack_ops import Rows
from .partial_reads import label_layout, label_sizes
from .row_maps import NO_REDUCTION, RowMap
from .row_masks import over_heads
from .row_sets import RowSets
from .rules import LOSSES, PackedCall, flat_loss, rule_for
from .sorted_routing import SortedRouting, build_packed

aten = torch.ops.aten


class Packed(NamedTuple):
    node: Node
    rows: Rows


@dataclass
class Saving:
    """The costly nodes of one region that run packed."""

    first: Node
    counts: Counter[str] = field(default_factory=Counter)


class Packer:
    def __init__(self, editor: Editor, liveness: Liveness) -> None:
        self.editor, self.hoisting = editor, liveness.hoisting
        self.labels, self.regions = liveness.labels, liveness.regions
        self.savings: dict[Region, Saving] = {}
        self._row_sets = RowSets(editor, liveness)
        self._packed: dict[Node, Packed] = {}
        self._rebuilt: dict[Node, Node] = {}  # from packed operands, but in the padded shape
        # Padded values whose dead rows are wrong. Only ops that are finite at zero may run on
        # them, since any other could make a NaN that a mask would not remove.
        self._partial: set[Node] = set()
        self._gathered: dict[tuple[Node, Layout, Sizes, Rows], Node] = {}
        self._routed_to = {
            selection: result
            for result, routing in liveness.routings.items()
            for selection in routing.selections
            if result in self.regions
        }
        self._partial |= set(self._routed_to.values())
        self._shifted, self._sorted_routings = liveness.shifted, liveness.sorted_routings
        self._worthwhile = {region for node, region in self.regions.items() if is_costly(node)}

    def run(self) -> None:
        # Masks move up the graph on the way, but never one that reads a packed value.
        nodes = list(self.editor.graph.nodes)
        for node in nodes:
            with self.editor.before(node):
                self._build(node)
        for node in reversed(nodes):
            if (node in self._packed or node in self._rebuilt) and not is_erased(node):
                self._replace(node)

    def _replace(self, node: Node) -> None:
        editor = self.editor
        if node.users:
            with editor.before(min(node.users)):
                editor.redirect(node, self._unpacked(node), node.users)
        editor.erase_unread(node)

    def _unpacked(self, node: Node) -> Node:
        editor = self.editor
        if node in self._rebuilt:
            return align(editor, self._rebuilt[node], node)
        (packed, rows), layout = self._packed[node], self.labels.layouts[node]
        if rows.keep is None and not editor.effects.escapes(node):
            repeated = pack_ops.repeat_row(editor, packed, layout, sizes(node), rows)
            return align(editor, repeated, node, may_repeat=True)
        return align(editor, pack_ops.unpack(editor, packed, layout, sizes(node), rows), node)

    def _build(self, node: Node) -> None:
        region = self.regions.get(node)
        if node in self.labels.attention:
            self._build_attention(node, self.labels.attention[node])
        elif node.target is operator.getitem and operand(node) in self._packed:
            results, rows = self._packed[operand(node)]
            item = self.editor.emit(operator.getitem, results, node.args[1])
            self._packed[node] = Packed(item, rows)
        elif node in self._routed_to:
            self._route_live_rows(node, self.regions[self._routed_to[node]])
        elif region is None:
            if node.target in LOSSES and operand(node) in self._packed:
                self._build_loss(node)
        elif node in self._sorted_routings:
            self._sort_live_rows(self._sorted_routings[node], region)
        elif node not in self.hoisting.hoistable and node not in self._partial:
            self._build_in_region(node, region)

    def _route_live_rows(self, selection: Node, region: Region) -> None:
        editor, condition = self.editor, operand(selection)
        keep = self._row_sets.keep(region, selection)
        keep = pack_ops.spread(editor, keep, self.labels.layouts[condition], sizes(condition))
        editor.redirect(
            condition, editor.emit(aten.logical_and.default, condition, keep), [selection]
        )

    def _sort_live_rows(self, routing: SortedRouting, region: Region) -> None:
        rows, layout = (
            self._row_sets.of(region, routing.result),
            self.labels.layouts[routing.result],
        )
        packed = {given: self._as_packed(given, layout, rows) for given in routing.reads.values()}
        self._record(routing.result, Packed(build_packed(self.editor, routing, packed), rows))
        for product in filter(is_costly, routing.sorted_rows):
            self._count(region, product)

    def _build_in_region(self, node: Node, region: Region) -> None:
        labels = self.labels
        shifted = self._shifted.get(node, {})
        sources = [*labels.row_aligned_inputs(node), *shifted]
        follows = any(given in self._packed or given in self._partial for given in sources)
        looks_up = node.target is aten.embedding.default and region in self._worthwhile
        if not (follows or looks_up or is_costly(node)):
            return
        try:
            # An op along the length goes from one set of rows to another, by the padded shape.
            if node.target is not operator.getitem and not shifted:
                row_map, layout = labels.row_maps[node], labels.layouts[node]
                self._check(row_map, layout)
                self._build_row_wise(row_map, layout, self._row_sets.of(region, node))
                return
        except Refusal as refusal:
            self.editor.refused(node, refusal)
        if follows:
            self._partial.add(node)

    def _check(self, row_map: RowMap, layout: Layout) -> None:
        node, rule = row_map.node, rule_for(row_map.node)
        rule.check(node)
        shares_memory = viewed_by(node) and node.target is not aten.contiguous.default
        if shares_memory and self.editor.effects.escapes(node):
            raise Refusal(f"{op_name(node)} gives a view that is returned, so it runs padded")
        if rule.broadcasts:
            return
        with_rows = [given for given in row_map.operands if row_map.backward(given, layout)]
        others = [given for given in row_map.operands if given not in with_rows]
        if not with_rows or not all(row_map.is_shared(given, layout) for given in others):
            raise Refusal(
                f"an operand of {op_name(node)} has the batch or the length, but not both"
            )

    def _build_row_wise(self, row_map: RowMap, layout: Layout, rows: Rows) -> None:
        node = row_map.node

        def convert(given: Node) -> Node:
            if given not in row_map.operands or row_map.is_shared(given, layout):
                return given
            if own := row_map.backward(given, layout):
                return self._as_packed(given, own, rows)
            # It has the batch or the length, but not both, and is repeated for each row.
            full, shape = sizes(node), (*[1] * (len(sizes(node)) - rank(given)), *sizes(given))
            shape = tuple(full[d] if d in layout.dims else size for d, size in enumerate(shape))
            return self._as_packed(given, layout, rows, shape)

        args, kwargs = map_arg((node.args, node.kwargs), convert)
        call = PackedCall(node.target, args, kwargs, layout.packed_sizes(sizes(node), rows.count))
        self._record(node, Packed(rule_for(node).build(self.editor, call), rows))

    def _record(self, node: Node, packed: Packed) -> None:
        if is_tensor(node):
            layout, found = self.labels.layouts[node], sizes(packed.node)
            wanted, length = layout.packed_sizes(sizes(node), packed.rows.count), layout.length.dim
            same_dtype = fake_value(node).dtype == fake_value(packed.node).dtype
            if not same_dtype or len(found) != len(wanted) or found[length] != wanted[length]:
                raise Mismatch(
                    f"{fake_value(packed.node)} cannot stand for the rows of {node.name}"
                )
        self._packed[node] = packed
        if is_costly(node):
            self._count(self.regions[node], node)

    def _count(self, region: Region, node: Node) -> None:
        kind = "attention call" if node in self.labels.attention else "matrix product"
        self.savings.setdefault(region, Saving(node)).counts[kind] += 1

    def _as_packed(self, node: Node, layout: Layout, rows: Rows, wide: Sizes = ()) -> Node:
        """These rows of a value, which is first broadcast to ``wide`` if that is given."""
        editor, key = self.editor, (node, layout, wide, rows)
        packed = self._packed.get(node)
        if wide or self.labels.layouts.get(node) != layout:
            packed = None
        if packed and packed.rows is rows:
            return packed.node
        if key not in self._gathered or not editor.effects.is_stable(node):
            if packed and rows.keep is None:
                taken = pack_ops.repack(editor, packed.node, layout, sizes(node), packed.rows, rows)
            else:
                padded = editor.emit(aten.expand.default, node, list(wide)) if wide else node
                taken = pack_ops.pack(editor, padded, layout, rows)
            self._gathered[key] = taken
        return self._gathered[key]

    def _build_loss(self, node: Node) -> None:
        """Rows with an ignored label add nothing to a loss, so it can take the packed scores."""
        editor, named = self.editor, arguments(node)
        scores, labels = named["self"], named["target"]
        (packed, rows), layout = self._packed[scores], label_layout(self.labels.layouts[scores])
        assert layout is not None
        shape = label_sizes(scores)
        given = {scores: packed, labels: pack_ops.pack(editor, labels, layout, rows, shape)}
        args, kwargs = map_arg((node.args, node.kwargs), lambda read: given.get(read, read))
        loss = flat_loss(editor, PackedCall(node.target, args, kwargs, ()))
        if named["reduction"] == NO_REDUCTION:
            loss = pack_ops.unpack(editor, loss, layout, shape, rows)
        self._rebuilt[node] = loss

    def _build_attention(self, node: Node, call: Attention) -> None:
        region = self.regions.get(node)
        packed_side = next((n for n in (call.key, call.value) if n in self._packed), None)
        if region is None and packed_side is None:
            return
        query_rows = self._row_sets.of(region, node) if region else None
        key_rows = None
        if packed_side is not None and call.key in self.regions and call.value in self.regions:
            key_rows = self._row_sets.of(self.regions[call.key], node)

        def side(given: Node, rows: Rows | None) -> _Side:
            layout = attention_layout(given)
            if rows is None or layout is None:
                return _Side(given, None, None)
            return _Side(self._as_packed(given, layout, rows), rows.offsets, rows.position)

        def over_scores(given: Node | None) -> Node | None:
            if given in self.hoisting.hoistable:
                given = self._row_sets.masks.without_repeats(given)
            return self.editor.safe_to_save(given) if given and needs_grad(node) else given

        result = self.editor.trace(
            lambda *operands: _attend(call, *operands),
            side(call.query, query_rows),
            side(call.key, key_rows),
            side(call.value, key_rows),
            over_scores(call.mask),
            over_scores(call.bias),
            call.seeds,
        )
        mark_packed(look_through(result, lambda step: step.target is not PACKED_ATTENTION))
        if query_rows is not None:
            self._record(node, Packed(result, query_rows))
        elif packed_side is not None:
            self._rebuilt[node] = result
            self._count(self.regions[packed_side], node)


class _Side(NamedTuple):
    """Queries, keys or values, as nodes or as traced tensors. Padded ones have no offsets."""

    heads_first: Any
    offsets: Any
    positions: Any


def _attend(
    call: Attention,
    query: _Side,
    key: _Side,
    value: _Side,
    mask: Tensor | None,
    bias: Tensor | None,
    seeds: Tensor | None,
) -> Tensor:
    given_rank = query.heads_first.dim()

    def rows_first(side: _Side) -> Tensor:
        x = (side.heads_first if given_rank == 4 else side.heads_first[:, None]).transpose(1, 2)
        return x if side.offsets is None else x[0]

    output = batched_attention(
        rows_first(query),
        rows_first(key),
        rows_first(value),
        query.offsets,
        key.offsets,
        query_positions=query.positions,
        key_positions=key.positions,
        mask=None if mask is None else over_heads(mask, given_rank),
        bias=None if bias is None else over_heads(bias, given_rank),
        seeds=seeds,
        **call.settings,
    )
    output = (output if query.offsets is None else output[None]).transpose(1, 2)
    return output if given_rank == 4 else output[:, 0]
