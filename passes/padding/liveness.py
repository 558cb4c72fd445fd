"""Walk back from the outputs to find the live rows of each value: those that something reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from ragged_compile._torch.graphs import tensors_in
from ragged_compile.aten import SHAPE_ONLY
from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.match import fake_value, op_name, rank
from ragged_compile.rewrite.match.attention import Attention

from .axes import AxisLabels, slices_length
from .hoisting import Hoisting
from .layouts import Layout, attention_layout, sizes
from .partial_reads import Read
from .rules import rule_for
from .selectors import LiveRows, Position, RowSelector, SlicedRows, VisibleKeys
from .visible_keys import score_terms, visible_keys

# A value read in this many different ways is, in practice, read whole: by a loop over time, say.
_MOST_SELECTORS = 16

_RETURNED = Refusal(
    "padded positions are returned, so they are computed",
    'Return only what you read, such as the pooled value, or pass padding="ignore" with '
    "fullgraph=True if you never read outputs at masked positions.",
)
_MASK_FIRST = (
    'Mask the value before this op. padding="ignore" spares only positions that are returned, '
    "and keeps what the model reads exact."
)


@dataclass(eq=False)
class Region:
    """Connected values that are all packed on one set of rows, the union of their live rows."""

    live: LiveRows = field(default_factory=dict)
    members: list[Node] = field(default_factory=list)

    @property
    def position(self) -> Position | None:
        """The one row that is kept of each sequence, if that is all."""
        (first, *others) = self.live
        return first if isinstance(first, Position) and not others else None


class WholeRead(NamedTuple):
    user: Node
    operand: Node
    why: Refusal


class _Side(NamedTuple):
    """The queries or the keys of an attention call, and which of them are live."""

    source: Node
    live: LiveRows


class Liveness:
    """``regions`` has each value of which only some rows are live. All others are read whole."""

    def __init__(self, editor: Editor) -> None:
        self.hoisting = Hoisting(editor)
        self.labels = AxisLabels(editor, self.hoisting)
        self.keys: dict[Node, VisibleKeys] = {}  # for each attention call that hides keys
        self.whole_reads: list[WholeRead] = []
        self.masked: set[Node] = set()  # the origins of the labels that some mask applies to
        self._score_sums: set[Node] = set()
        self._live: dict[Node, LiveRows] = {}
        self._whole: set[Node] = set()
        self._links: list[tuple[Node, Node]] = []
        for node in reversed(editor.graph.nodes):
            if node in self.labels.attention:
                self._visit_attention(node, self.labels.attention[node])
            elif node.target in SHAPE_ONLY:
                self._whole.add(node)
            elif node not in self._score_sums:
                self._visit(node)
        self.regions = self._group()

    def _live_rows(self, node: Node) -> LiveRows | None:
        live = self._live.get(node)
        return None if node in self._whole or not live or len(live) > _MOST_SELECTORS else live

    def _read(self, operand: Node, *selectors: RowSelector) -> None:
        self._live.setdefault(operand, {}).update(dict.fromkeys(selectors))
        if not all(isinstance(selector, Position) for selector in selectors):
            self.masked.add(self.labels.origin[operand])

    def _read_whole(self, user: Node, operand: Node, why: Refusal | None = None) -> None:
        self._whole.add(operand)
        if why is not None and operand in self.labels.layouts:
            self.whole_reads.append(WholeRead(user, operand, why))

    def _visit(self, node: Node) -> None:
        live, aligned = self._live_rows(node), self.labels.row_aligned_inputs(node)
        operands = [given for given in node.all_input_nodes if tensors_in(fake_value(given))]
        row_map = self.labels.row_maps.get(node)
        sliced = [given for given in operands if self._is_sliced(node, given)]
        if live and (row_map is None or (row_map.mixes(self.labels.layouts[node]) and not sliced)):
            live = None
            self._whole.add(node)
        for given in operands:
            if live and given in aligned:
                self._read(given, *live)
                self._links.append((node, given))
            elif live and given in sliced:
                self._read(given, SlicedRows(node))
            elif selector := self._partial_read(node, given):
                self._read(given, selector)
            else:
                # An op that only carries rows on is not why they are read.
                self._read_whole(
                    node, given, None if given in aligned + sliced else self._why(node)
                )

    def _partial_read(self, node: Node, operand: Node) -> RowSelector | None:
        layout, find = self.labels.layouts.get(operand), rule_for(node).partial_read
        return find(Read(node, operand, self.hoisting), layout) if layout and find else None

    def _is_sliced(self, node: Node, operand: Node) -> bool:
        outer, inner = self.labels.layouts.get(operand), self.labels.layouts.get(node)
        if outer is None or inner is None or not slices_length(node, outer):
            return False
        return (
            self.hoisting.hoistable.issuperset(node.all_input_nodes[1:])
            and inner.length.size == sizes(node)[inner.length.dim]
            and (inner.batch, inner.length.dim) == (outer.batch, outer.length.dim)
        )

    def _why(self, user: Node) -> Refusal:
        if user.op == "output":
            return _RETURNED
        reads = Refusal(f"{op_name(user)} reads padded positions", _MASK_FIRST)
        return self.labels.refusals.get(user, reads)

    def _visit_attention(self, node: Node, call: Attention) -> None:
        live = self._live_rows(node) if self.labels.row_aligned_inputs(node) else None
        if live:
            self._read(call.query, *live)
            self._links.append((node, call.query))
        else:
            self._whole.update((node, call.query))

        keys, why = None, None
        try:
            keys = self._packable_keys(node, call, live)
        except Refusal as refusal:
            why = refusal
            if why.way_out and call.key in self.labels.origin:
                self.masked.add(self.labels.origin[call.key])
        for given in (call.key, call.value):
            if keys:
                self._read(given, keys)
            else:
                self._read_whole(node, given, why)
        if keys:
            self.keys[node] = keys
            self._links.append((call.key, call.value))

        if call.mask is not None:
            self._whole.add(call.mask)
        if call.bias is not None:
            shape, sides = sizes(call.bias), {}
            if shape[:1] == sizes(node)[:1] and len(shape) == rank(node):
                if live:
                    sides[Layout.along(shape, 0, len(shape) - 2)] = _Side(call.query, live)
                if keys:
                    sides[Layout.along(shape, 0, len(shape) - 1)] = _Side(call.key, {keys: None})
            self._visit_bias(call.bias, sides)

    def _packable_keys(
        self, node: Node, call: Attention, live: LiveRows | None
    ) -> VisibleKeys | None:
        keys = visible_keys(node, call, self.hoisting)
        layouts, origin = self.labels.layouts, self.labels.origin
        for given in (call.key, call.value):
            if given not in layouts or layouts[given] != attention_layout(given):
                return None
        if not keys.is_causal_only:
            self.masked.add(origin[call.key])
        if origin.get(call.query) is not origin[call.key]:
            return None if keys.is_causal_only else keys
        # Packing the keys alone would split the merged projection to save little.
        if live is None:
            return None
        at_fixed_place = any(isinstance(s, Position) and isinstance(s.index, int) for s in live)
        return None if keys.is_causal_only and at_fixed_place else keys

    def _visit_bias(self, term: Node, sides: dict[Layout | None, _Side]) -> None:
        """A term computed from the queries or from the keys is live only where those are."""
        row_map, parts = self.labels.row_maps.get(term), score_terms(term)
        layout = self.labels.layouts.get(term)
        if term in self.hoisting.hoistable:
            self._whole.add(term)
        elif row_map and parts and len(term.users) == 1:
            self._score_sums.add(term)
            for part in parts:
                moved = {row_map.backward(part, at): side for at, side in sides.items() if at}
                self._visit_bias(part, moved)
        elif layout is not None and layout in sides:
            self._read(term, *sides[layout].live)
            self._links.append((term, sides[layout].source))
        else:
            self._whole.add(term)

    def _group(self) -> dict[Node, Region]:
        regions = {
            node: Region(dict(live), [node])
            for node in self._live
            if (live := self._live_rows(node))
        }
        positions = {node: region.position for node, region in regions.items()}
        for first, second in self._links:
            if first in regions and second in regions and positions[first] == positions[second]:
                small, large = sorted((regions[first], regions[second]), key=_size)
                if small is not large:
                    large.live.update(small.live)
                    large.members += small.members
                    regions.update(dict.fromkeys(small.members, large))
        return regions


def _size(region: Region) -> int:
    return len(region.members)
