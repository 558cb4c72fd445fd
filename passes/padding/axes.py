"""Label each tensor's batch and length axes, starting at attention calls and at masks."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterator

import torch
from torch.fx import Node

from ragged_compile._torch.graphs import tensors_in
from ragged_compile.ops.support import ATTENTION
from ragged_compile.rewrite import Editor, Refusal, arguments
from ragged_compile.rewrite.effects import written_by
from ragged_compile.rewrite.match import fake_value, is_tensor, is_weight, op_name, operand, rank
from ragged_compile.rewrite.match.attention import Attention, match_attention

from .hoisting import Hoisting
from .layouts import Axis, Layout, attention_layout, sizes
from .partial_reads import Read, layout_by_index, layout_by_mask
from .row_maps import RowMap
from .rules import rule_for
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


def slices_length(node: Node, layout: Layout) -> bool:
    """Whether the node is a slice along the length of an operand with this layout."""
    if node.target is not aten.slice.Tensor:
        return False
    named = arguments(node)
    shape, dim = sizes(named["self"]), layout.length.dim
    return named["dim"] % len(shape) == dim and shape[dim] == layout.length.size


class AxisLabels:
    """``layouts`` has each value that holds rows. Labels spread from an ``origin`` to its kin.

    A label only says how a value could be cut into rows, so a wrong one can cost time but not
    change a result.
    """

    def __init__(self, editor: Editor, hoisting: Hoisting) -> None:
        self.layouts: dict[Node, Layout] = {}
        self.origin: dict[Node, Node] = {}
        self.row_maps: dict[Node, RowMap] = {}
        self.attention: dict[Node, Attention] = {}
        self.refusals: dict[Node, Refusal] = {}
        self._effects = editor.effects
        self._rowless: set[Node] = set()
        nodes = [node for node in editor.graph.nodes if tensors_in(fake_value(node))]
        for node in nodes:
            try:
                self._describe(node)
            except Refusal as refusal:
                self.refusals[node] = refusal

        for call in self.attention.values():
            self._part_score_terms(call.bias, hoisting)
        for call in self.attention.values():
            for given in (call.query, call.key, call.value):
                self._spread(given, attention_layout(given))
        # A mask is better evidence than an index.
        for guess in (layout_by_mask, layout_by_index):
            for node in (node for node in nodes if rule_for(node).guess_layout is guess):
                for given in filter(is_tensor, node.all_input_nodes):
                    if given not in self.layouts and given not in hoisting.hoistable:
                        self._spread(given, guess(Read(node, given, hoisting)))

    def row_aligned_inputs(self, node: Node) -> list[Node]:
        """The operands whose rows are the node's own."""
        layout = self.layouts.get(node)
        return [
            given
            for given, expected in (self._operand_layouts(node, layout) if layout else ())
            if expected is not None and self.layouts.get(given) == expected
        ]

    def _describe(self, node: Node) -> None:
        way_out = "Make a new tensor instead."
        if written_by(node):
            raise Refusal(f"{op_name(node)} edits memory that is read elsewhere", way_out)
        if not self._effects.is_stable(node):
            raise Refusal(f"the result of {op_name(node)} is edited in place", way_out)
        if self._effects.is_addressed(node):
            raise Refusal(f"as_strided may read any row behind {op_name(node)}", "Use slices.")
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

    def _spread(self, origin: Node, layout: Layout | None) -> None:
        pending = deque([(origin, layout)])
        while pending:
            node, layout = pending.popleft()
            if layout is None or node in self.layouts or node in self._rowless or is_weight(node):
                continue
            if ATTENTION.runs_on(tensors_in(fake_value(node))[0].device):
                self.layouts[node], self.origin[node] = layout, origin
                pending += self._operand_layouts(node, layout)
                pending += [(user, self._result_layout(user, node, layout)) for user in node.users]

    def _result_layout(self, node: Node, given: Node, layout: Layout) -> Layout | None:
        if node in self.attention:
            is_query = self.attention[node].query is given
            return layout if is_query and layout == attention_layout(node) else None
        row_map = self.row_maps.get(node)
        if row_map is None or given not in row_map.operands:
            return None
        if slices_length(node, layout):
            dim = layout.length.dim
            shorter = Layout.along(sizes(node), None, dim)
            return shorter and Layout(layout.batch, Axis(dim, sizes(node)[dim]))
        return row_map.forward(given, layout)
