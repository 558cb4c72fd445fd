"""Find each value's batch and length, by following rows outwards from attention and from masks."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import torch
from torch.fx import Node

from ragged_compile._torch.graphs import tensors_in
from ragged_compile.rewrite import Editor, Refusal, arguments
from ragged_compile.rewrite.match import fake_value, is_tensor, is_weight, op_name, rank
from ragged_compile.rewrite.match.attention import Attention, match_attention

from .hoisting import Masks
from .layouts import Axis, Layout, sizes
from .partial_reads import gate, guess_layout, score_terms
from .row_maps import Rule, rule_for

aten = torch.ops.aten


def attention_layout(operand: Node) -> Layout | None:
    return Layout.along(sizes(operand), 0, rank(operand) - 2)


def check_attention(node: Node, call: Attention) -> None:
    """Refuse a call that the kernel would read differently."""
    operands = (call.query, call.key, call.value)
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


class Grids:
    """``layouts`` has each value that holds rows. Values with one ``origin`` hold the same rows."""

    def __init__(self, editor: Editor, masks: Masks) -> None:
        nodes = list(editor.graph.nodes)
        self.layouts: dict[Node, Layout] = {}
        self.origin: dict[Node, Node] = {}
        self.rules: dict[Node, Rule] = {}
        self.attention: dict[Node, Attention] = {}
        self.refusals: dict[Node, Refusal] = {}
        self._rowless: set[Node] = set()
        for node in nodes:
            if not editor.effects.is_stable(node):
                self.refusals[node] = Refusal(f"the result of {op_name(node)} is edited in place")
            elif call := match_attention(node):
                try:
                    check_attention(node, call)
                    self.attention[node] = call
                except Refusal as refusal:
                    self.refusals[node] = refusal
            elif rule := rule_for(node):
                self.rules[node] = rule

        for call in self.attention.values():
            self._part_score_terms(call.bias, masks)
        for call in self.attention.values():
            for operand in (call.query, call.key, call.value):
                self._spread(operand, attention_layout(operand))
        readings = [
            (node, given) for node in nodes for given in filter(is_tensor, node.all_input_nodes)
        ]
        # A mask is better evidence than an index.
        for node, given in sorted(readings, key=lambda pair: gate(*pair) is None):
            if given not in self.layouts and given not in masks.early and is_tensor(node):
                self._spread(given, guess_layout(node, given, masks))

    def carried(self, node: Node) -> list[Node]:
        """The operands whose rows are the node's own."""
        layout = self.layouts.get(node)
        return [
            given
            for given, expected in (self._operand_layouts(node, layout) if layout else ())
            if expected is not None and self.layouts.get(given) == expected
        ]

    def _part_score_terms(self, term: Node | None, masks: Masks) -> None:
        """In a sum of biases, one term may hold the queries' rows and another the keys'."""
        if term is None or term in masks.early:
            return
        parts = score_terms(term)
        if sum(part not in masks.early for part in parts) > 1:
            self._rowless.add(term)
        for part in parts:
            self._part_score_terms(part, masks)

    def _operand_layouts(self, node: Node, layout: Layout) -> Iterator[tuple[Node, Layout | None]]:
        if rule := self.rules.get(node):
            yield from ((given, rule.backward(node, given, layout)) for given in rule.operands)
        elif node in self.attention and layout == attention_layout(node):
            yield self.attention[node].query, layout

    def _spread(self, origin: Node, layout: Layout | None) -> None:
        pending = deque([(origin, layout)])
        while pending:
            node, layout = pending.popleft()
            if layout is None or node in self.layouts or node in self._rowless or is_weight(node):
                continue
            if tensors_in(fake_value(node))[0].device.type != "cpu":
                continue
            self.layouts[node], self.origin[node] = layout, origin
            pending += self._operand_layouts(node, layout)
            pending += [(user, self._result_layout(user, node, layout)) for user in node.users]

    def _result_layout(self, node: Node, operand: Node, layout: Layout) -> Layout | None:
        if node in self.attention:
            is_query = self.attention[node].query is operand
            return layout if is_query and layout == attention_layout(node) else None
        rule = self.rules.get(node)
        if rule is None or operand not in rule.operands:
            return None
        if slices_length(node, layout):
            dim = layout.length.dim
            shorter = Layout.along(sizes(node), None, dim)
            return shorter and Layout(layout.batch, Axis(dim, sizes(node)[dim]))
        return rule.forward(node, operand, layout)
