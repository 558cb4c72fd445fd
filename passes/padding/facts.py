"""All that is known of a graph's values before its costly work runs."""

from __future__ import annotations

import torch
from torch.fx import Node

from ragged_compile.aten import MATMULS, overloads
from ragged_compile.rewrite import Editor, Refusal, arguments
from ragged_compile.rewrite.match import calls, data_users, is_tensor, operand
from ragged_compile.rewrite.match.attention import match_attention

from .bounds import Bounds
from .hoisting import Hoisting
from .layouts import sizes
from .supports import SOFTMAXES, Supports
from .variation import Variation
from .visible_keys import Visibility, find_visibility

aten = torch.ops.aten

_WEIGHINGS = MATMULS | {aten.einsum.default, aten.mul.Tensor}
_TAKE_THE_LARGEST = SOFTMAXES | frozenset(overloads("max.dim amax argmax logsumexp"))


class Facts:
    """Facts that are tensors are added to the graph, and are dead code unless rows use them."""

    def __init__(self, editor: Editor) -> None:
        self.hoisting = Hoisting(editor)
        self.variation = Variation(editor.effects)
        # For each attention call, the keys that it can see, or why any may count.
        self.visibility: dict[Node, Visibility | Refusal] = {}
        # For a computed weight of some product, a mask that is False only where it is 0.
        self.supports: dict[Node, Node] = {}
        # For scores plus a bias that go only into a softmax or a maximum, the entries that count.
        self.unhidden: dict[Node, Node] = {}
        bounds = Bounds(editor, self.hoisting)
        supports = Supports(editor, self.hoisting, bounds)
        for node in list(editor.graph.nodes):
            if call := match_attention(node):
                try:
                    found = find_visibility(node, call, self.hoisting, self.variation, bounds)
                    self.visibility[node] = found
                except Refusal as refusal:
                    self.visibility[node] = refusal
            elif calls(node, _WEIGHINGS):
                for weights in self._computed_weights(node):
                    if support := supports.of(weights):
                        self.supports[weights] = support
            elif calls(node, _TAKE_THE_LARGEST) and data_users(logits := operand(node)) == [node]:
                dim = arguments(node)["dim"]
                dim = dim[0] if isinstance(dim, list) and len(dim) == 1 else dim
                is_sum = calls(logits, (aten.add.Tensor, aten.sub.Tensor)) and isinstance(dim, int)
                if is_sum and (unhidden := supports.unhidden(logits, dim)):
                    self.unhidden[logits] = unhidden
        self.hoisting.update()

    def _computed_weights(self, node: Node) -> list[Node]:
        factors = list(filter(is_tensor, node.all_input_nodes))
        if len(factors) != 2 or self.hoisting.hoistable.intersection(factors):
            return []
        if node.target is aten.mul.Tensor:
            return [
                given
                for given in factors
                if 1 in sizes(given) or given.target is aten.expand.default
            ]
        return factors
