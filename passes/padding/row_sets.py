"""Turn a region's need into its rows, at the first node that wants them."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from ragged_compile.rewrite import Editor

from . import pack_ops as build
from .layouts import sizes
from .liveness import Analysis, Region
from .pack_ops import Grid, Rows
from .selectors import Atom, Flagged, Keys, Picked, Position, Sliced

aten = torch.ops.aten


class RegionRows:
    def __init__(self, editor: Editor, analysis: Analysis) -> None:
        self.editor, self.analysis = editor, analysis
        self._rows: dict[Region, Rows] = {}
        self._positions: dict[tuple[Position, Grid], Rows] = {}

    def of(self, region: Region, anchor: Node) -> Rows:
        if region not in self._rows:
            last = anchor.prev
            grid = self.analysis.grids.layouts[region.members[0]].grid
            if region.position is not None:
                self._rows[region] = self._at(region.position, grid, anchor)
            else:
                self._rows[region] = build.rows_where(self.editor, self._keep(region, grid, anchor))
            # A checkpoint must not recompute the rows: their number would be a new unknown.
            while (last := last.next) is not anchor:
                last.meta.pop("recompute", None)
                last.meta.pop("ac_graph_id", None)
        return self._rows[region]

    def _at(self, atom: Position, grid: Grid, anchor: Node) -> Rows:
        if (atom, grid) not in self._positions:
            self._hoist(anchor, atom.index)
            self._positions[atom, grid] = build.rows_at(self.editor, atom, grid)
        return self._positions[atom, grid]

    def _keep(self, region: Region, grid: Grid, anchor: Node) -> Node:
        editor = self.editor
        calls = self._attention_over(region)
        marks = [
            self._mark(atom, grid, anchor)
            for atom in region.need
            if not (isinstance(atom, Keys) and atom.is_causal_only)
        ]
        if not marks or any(keys.is_causal_only and not own for keys, own, _ in calls):
            return editor.emit(aten.ones.default, list(grid), dtype=torch.bool, device="cpu")
        keep = functools.reduce(functools.partial(editor.emit, aten.logical_or.default), marks)
        # The rows added here are computed too, so the order is such that each step covers them.
        if any(keys.is_causal_only for keys, _, _ in calls):
            keep = build.with_earlier_rows(editor, keep)
        for keys, own, causal in calls:
            if keys.can_starve:
                keep = build.with_starved_sequences(editor, keep, keys, own, causal)
        return keep

    def _attention_over(self, region: Region) -> dict[tuple[Keys, bool, bool], None]:
        """Each distinct mask over the region's keys, and whether its queries are in the region."""
        found: dict[tuple[Keys, bool, bool], None] = {}
        for node, keys in self.analysis.keys.items():
            if keys in region.need:
                call, queries = self.analysis.grids.attention[node], self.analysis.regions.get(node)
                if region in map(self.analysis.regions.get, (call.key, call.value)):
                    own = queries is region or (
                        queries is not None and queries.position in region.need
                    )
                    own = own and sizes(call.query)[-2] == sizes(call.key)[-2]
                    found[keys, own, call.causal] = None
        return found

    def _mark(self, atom: Atom, grid: Grid, anchor: Node) -> Node:
        editor = self.editor
        match atom:
            case Position():
                return build.one_hot(editor, self._at(atom, grid, anchor), grid)
            case Flagged():
                self._hoist(anchor, atom.flags, atom.unread)
                return build.flagged_rows(editor, atom)
            case Keys():
                self._hoist(anchor, atom.mask, *atom.biases)
                return build.visible_rows(editor, atom, grid)
            case Picked():
                self._hoist(anchor, *atom.reader.all_input_nodes[1:])
                return build.picked_rows(editor, atom)
            case Sliced():
                self._hoist(anchor, *atom.reader.all_input_nodes[1:])
                inner = self.of(self.analysis.regions[atom.reader], anchor)
                shorter = self.analysis.grids.layouts[atom.reader].grid
                keep = inner.keep or build.one_hot(editor, inner, shorter)
                return build.sliced_rows(editor, atom.reader, keep, grid)

    def _hoist(self, anchor: Node, *given: object) -> None:
        self.analysis.masks.hoist([node for node in given if isinstance(node, Node)], anchor)
