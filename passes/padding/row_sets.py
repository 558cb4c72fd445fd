"""Turn a region's live rows into indices, just before the first node that wants them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ragged_compile._torch.graphs import tensors_in
from ragged_compile.rewrite import Editor
from ragged_compile.rewrite.match import fake_value

from .layouts import Grid, sizes
from .liveness import Liveness, Region
from .pack_ops import Rows
from .row_masks import KeysInRegion, RowMasks
from .selectors import IndexedRows, MaskedRows, Position, RowSelector, SlicedRows, VisibleKeys

aten = torch.ops.aten


def _list_rows(keep: Tensor) -> tuple[Tensor, ...]:
    flat = keep.flatten().nonzero()[:, 0]
    return flat // keep.shape[1], flat % keep.shape[1], F.pad(keep.sum(1).cumsum(0), (1, 0))


def _device_of(node: Node) -> torch.device:
    return tensors_in(fake_value(node))[0].device


class RowSets:
    def __init__(self, editor: Editor, liveness: Liveness) -> None:
        self.editor, self.liveness = editor, liveness
        self.masks = RowMasks(editor, liveness.hoisting.variation)
        self._rows: dict[Region, Rows] = {}
        self._positions: dict[tuple[Position, Grid], Rows] = {}

    def of(self, region: Region, anchor: Node) -> Rows:
        if region not in self._rows:
            last = anchor.prev
            grid = self.liveness.labels.layouts[region.members[0]].grid
            if region.position is not None:
                self._rows[region] = self._at(region.position, grid, anchor)
            else:
                keep = self._keep(region, grid, anchor)
                sequence, position, offsets = self.editor.trace(_list_rows, keep)
                self._rows[region] = Rows(sequence, position, offsets, keep)
            # A checkpoint must not recompute the rows: their number would be a new unknown.
            while (last := last.next) is not anchor:
                last.meta.pop("recompute", None)
                last.meta.pop("ac_graph_id", None)
        return self._rows[region]

    def _at(self, at: Position, grid: Grid, anchor: Node) -> Rows:
        device = _device_of(anchor)

        def one_each(index: Any, batch: int, length: int) -> tuple[Tensor, ...]:
            if isinstance(index, Tensor):
                first = tuple(slice(None) if d == at.batch_dim else 0 for d in range(index.dim()))
                position = index[first].expand(batch).to(device, torch.int64)
            else:
                position = torch.full((batch,), index, dtype=torch.int64, device=device)
            steps = torch.arange(batch + 1, device=device)
            return steps[:-1], torch.where(position < 0, position + length, position), steps

        if (at, grid) not in self._positions:
            self._hoist(anchor, at.index)
            sequence, position, offsets = self.editor.trace(one_each, at.index, *grid)
            self._positions[at, grid] = Rows(sequence, position, offsets, None)
        return self._positions[at, grid]

    def _keep(self, region: Region, grid: Grid, anchor: Node) -> Node:
        calls = self._attention_over(region)
        marks = [
            self._mark(selector, grid, anchor)
            for selector in region.live
            if not (isinstance(selector, VisibleKeys) and selector.is_causal_only)
        ]
        if not marks or any(call.keys.is_causal_only and not call.holds_queries for call in calls):
            device = _device_of(anchor)
            return self.editor.emit(aten.ones.default, list(grid), dtype=torch.bool, device=device)
        keep = self.masks.union(marks)
        # The rows added here are computed too, so the order is such that each step covers them.
        if any(call.keys.is_causal_only for call in calls):
            keep = self.masks.with_earlier_rows(keep)
        for call in calls:
            if call.keys.may_be_fully_masked:
                keep = self.masks.with_fully_masked_sequences(keep, call)
        return keep

    def _attention_over(self, region: Region) -> list[KeysInRegion]:
        """Each distinct mask over keys in the region."""
        found: dict[KeysInRegion, None] = {}
        regions = self.liveness.regions
        for node, keys in self.liveness.keys.items():
            call, queries = self.liveness.labels.attention[node], regions.get(node)
            if keys in region.live and region in (regions.get(call.key), regions.get(call.value)):
                within = queries is region or (queries and queries.position in region.live)
                length = sizes(call.query)[-2]
                holds = bool(within) and length == sizes(call.key)[-2]
                found[KeysInRegion(keys, holds, length, call.causal, call.window)] = None
        return list(found)

    def _mark(self, selector: RowSelector, grid: Grid, anchor: Node) -> Node:
        match selector:
            case Position():
                return self.masks.at(self._at(selector, grid, anchor).position, grid)
            case MaskedRows():
                self._hoist(anchor, selector.mask, selector.unread)
                return self.masks.masked(selector)
            case VisibleKeys():
                self._hoist(anchor, selector.mask, *selector.biases)
                return self.masks.visible(selector, grid)
            case IndexedRows():
                self._hoist(anchor, *selector.user.all_input_nodes[1:])
                return self.masks.indexed(selector)
            case SlicedRows(user):
                self._hoist(anchor, *user.all_input_nodes[1:])
                inner = self.of(self.liveness.regions[user], anchor)
                shorter = self.liveness.labels.layouts[user].grid
                keep = inner.keep or self.masks.at(inner.position, shorter)
                return self.masks.behind_slice(user, keep, grid)

    def _hoist(self, anchor: Node, *given: object) -> None:
        self.liveness.hoisting.hoist([node for node in given if isinstance(node, Node)], anchor)
