"""Label each tensor's batch and length axes, starting at attention calls and at masks."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterator

import torch
from torch.fx import Node

from ragged_compile._torch.graphs import tensors_in
from ragged_compile.ops.support import ATTENTION
from ragged_compile.rewrite import Editor, Refusal
from ragged_compile.rewrite.effects import written_by
from ragged_compile.rewrite.match import (
    calls,
    fake_value,
    is_tensor,
    is_weight,
    nodes_in,
    op_name,
    operand,
    rank,
)
from ragged_compile.rewrite.match.attention import Attention, match_attention

from .facts import Facts
from .hoisting import Hoisting
from .layouts import Axis, Layout, attention_layout, sizes
from .loops import TAKE_POSITIONS, layout_by_steps
from .partial_reads import Read, layout_by_index, layout_by_mask, layout_by_weights
from .row_maps import RowMap
from .rules import rule_for
from .shifts import Sources
from .visible_keys import score_terms

aten = torch.ops.aten


def _check_attention(node: Node, call: Attention) -> None:
    """Refuse a call that the kernel would read differently."""
    operands, device = (call.query, call.key, call.value), fake_value(node).device
    if not ATTENTION.runs_on(device):
        raise Refusal(f"packing has no kernels for {device.type}")
    if {rank(given) for given in operands} not in ({3}, {4}):
        raise Refusal("attention's operands are not [batch, heads, length, width]")
    if call.key_batch is not None or len({sizes(given)[0] for given in (*operands, node)}) > 1:
        raise Refusal("attention's queries and keys belong to different batches")
    if sizes(call.query)[:-1] != sizes(node)[:-1]:
        raise Refusal("attention broadcasts its queries over the heads")
    if call.has_symbolic_settings:
        raise Refusal("attention's scale or dropout rate is not a constant")


class AxisLabels:
    """``layouts`` has each value that holds rows. Labels spread from an ``origin`` to its kin.

    A label only says how a value could be cut into rows, so a wrong one can cost time but not
    change a result.
    """

    def __init__(self, editor: Editor, facts: Facts) -> None:
        hoisting = facts.hoisting
        self.layouts: dict[Node, Layout] = {}
        self.origin: dict[Node, Node] = {}
        self.row_maps: dict[Node, RowMap] = {}
        self.attention: dict[Node, Attention] = {}
        self.refusals: dict[Node, Refusal] = {}
        self._effects, self._hoistable = editor.effects, hoisting.hoistable
        self._rowless: set[Node] = set()
        self._pinned: set[Node] = set()  # by a write, or by the address of their memory
        nodes = [node for node in editor.graph.nodes if tensors_in(fake_value(node))]
        for node in nodes:
            try:
                self._pinned.add(node)
                self._check_memory(node)
                self._pinned.remove(node)
                self._describe(node)
            except Refusal as refusal:
                self.refusals[node] = refusal

        for call in self.attention.values():
            self._part_score_terms(call.bias, hoisting)
        for call in self.attention.values():
            for given in (call.query, call.key, call.value):
                self.spread(given, attention_layout(given))
        for node in nodes:
            if calls(node, TAKE_POSITIONS) and operand(node) not in self.layouts:
                self.spread(operand(node), layout_by_steps(node, facts, self.row_maps.get))
        # A mask is better evidence than an index.
        for guess in (layout_by_mask, layout_by_weights, layout_by_index):
            for node in (node for node in nodes if rule_for(node).guess_layout is guess):
                for given in filter(is_tensor, node.all_input_nodes):
                    if given not in self.layouts and given not in hoisting.hoistable:
                        self.spread(given, guess(Read(node, given, facts)))

    def row_aligned_inputs(self, node: Node) -> list[Node]:
        """The operands whose rows are the node's own."""
        layout = self.layouts.get(node)
        return [
            given
            for given, expected in (self._operand_layouts(node, layout) if layout else ())
            if expected is not None and self.layouts.get(given) == expected
        ]

    def shifted_inputs(self, node: Node) -> dict[Node, Sources]:
        """The operands whose rows the node moves or mixes along the length."""
        layout = self.layouts.get(node)
        return {
            given: sources
            for given, expected, sources in (self._shifts(node, layout) if layout else ())
            if self.layouts.get(given) == expected
        }

    def _shifts(self, node: Node, layout: Layout) -> Iterator[tuple[Node, Layout, Sources]]:
        shift, row_map = rule_for(node).shift, self.row_maps.get(node)
        if shift is None or node in self._pinned or (row_map and not row_map.mixes(layout)):
            return
        for given in filter(is_tensor, node.all_input_nodes):
            own = _with_length_of(given, node, layout)
            sources = own and shift(node, given, layout)
            if own and sources and self._hoistable.issuperset(nodes_in(sources.inputs)):
                yield given, own, sources

    def _check_memory(self, node: Node) -> None:
        way_out = "Make a new tensor instead."
        if written_by(node):
            raise Refusal(f"{op_name(node)} edits memory that is read elsewhere", way_out)
        if not self._effects.is_stable(node):
            raise Refusal(f"the result of {op_name(node)} is edited in place", way_out)
        if self._effects.is_addressed(node):
            raise Refusal(f"as_strided may read any row behind {op_name(node)}", "Use slices.")

    def _describe(self, node: Node) -> None:
        if node.target is operator.getitem and operand(node) not in self.row_maps:
            return
        if call := match_attention(node):
            _check_attention(node, call)
            self.attention[node] = call
        elif row_map := rule_for(node).row_map:
            self.row_maps[node] = row_map(node)

    def _part_score_terms(self, term: Node | None, hoisting: Hoisting) -> None:
        """In a sum of biases, one term may hold the queries' rows and another the keys'."""
        if term is None or term in hoisting.hoistable:
            return
        parts = score_terms(term)
        if sum(part not in hoisting.hoistable for part in parts) > 1:
            self._rowless.add(term)
        for part in parts:
            self._part_score_terms(part, hoisting)

    def _operand_layouts(self, node: Node, layout: Layout) -> Iterator[tuple[Node, Layout | None]]:
        if row_map := self.row_maps.get(node):
            yield from ((given, row_map.backward(given, layout)) for given in row_map.operands)
        elif node in self.attention and layout == attention_layout(node):
            yield self.attention[node].query, layout

    def spread(self, origin: Node, layout: Layout | None) -> None:
        """Label a value that has no label yet, and all that holds the same rows."""
        pending = deque([(origin, layout)])
        while pending:
            node, layout = pending.popleft()
            if layout is None or node in self.layouts or node in self._rowless or is_weight(node):
                continue
            if ATTENTION.runs_on(tensors_in(fake_value(node))[0].device):
                self.layouts[node], self.origin[node] = layout, origin
                pending += self._operand_layouts(node, layout)
                pending += [(given, own) for given, own, _ in self._shifts(node, layout)]
                pending += [(user, self._result_layout(user, node, layout)) for user in node.users]

    def _result_layout(self, node: Node, given: Node, layout: Layout) -> Layout | None:
        if node in self.attention:
            is_query = self.attention[node].query is given
            return layout if is_query and layout == attention_layout(node) else None
        row_map = self.row_maps.get(node)
        if row_map and given in row_map.operands and (found := row_map.forward(given, layout)):
            return found
        found = _with_length_of(node, given, layout) if rule_for(node).shift else None
        return found if found and any(n is given for n, *_ in self._shifts(node, found)) else None


def _with_length_of(node: Node, other: Node, layout: Layout) -> Layout | None:
    """The layout of ``other``, for a node that has the same batch and a length of its own."""
    own, theirs, dim = sizes(node), sizes(other), layout.length.dim
    if (
        len(own) != len(theirs)
        or theirs[dim] != layout.length.size
        or len(layout.dims) < len(layout.axes)
    ):
        return None
    if layout.batch is not None and own[layout.batch.dim] != theirs[layout.batch.dim]:
        return None
    return Layout.along(own, None, dim) and Layout(layout.batch, Axis(dim, own[dim]))
