"""What the ops that made a mask or an index prove about its elements."""

from __future__ import annotations

import torch
from torch.fx import Node

from ragged_compile.aten import RESHAPES
from ragged_compile.aten.rowwise import is_pointwise
from ragged_compile.rewrite.effects import Effects, is_random
from ragged_compile.rewrite.match import calls, fake_value, is_tensor, operand, permutation, rank

from .layouts import sizes

aten = torch.ops.aten

_BROADCASTS = (aten.expand.default, aten.repeat.default)


def moved_dims(old: Node, new: Node) -> dict[int, int] | None:
    """Where each dimension goes in a reshape that only adds or drops dimensions of size 1."""
    before, after = ({d: s for d, s in enumerate(sizes(node)) if s != 1} for node in (old, new))
    return dict(zip(before, after)) if [*before.values()] == [*after.values()] else None


class Variation:
    """Nothing is known of a value that is edited in place after it is made."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._dims: dict[Node, frozenset[int]] = {}

    def varying_dims(self, node: Node) -> frozenset[int]:
        """The dimensions along which a tensor's elements may differ."""
        if node not in self._dims:
            self._dims[node] = frozenset(self._find_dims(node))
        return self._dims[node]

    def counts_up(self, node: Node) -> bool:
        """Whether the node holds the numbers from 0 up, in any shape."""
        dtype = fake_value(node).dtype
        if not self._effects.is_stable(node) or dtype not in (torch.int64, torch.int32):
            return False
        if calls(node, RESHAPES) or (node.target is aten.add.Tensor and node.args[1] == 0):
            return self.counts_up(operand(node))
        return node.target is aten.arange.default

    def _find_dims(self, node: Node) -> set[int]:
        if node.op == "call_function" and not is_random(node) and self._effects.is_stable(node):
            # transformers gives a mask its queries by comparing their positions with 0.
            asks_sign = node.target is aten.ge.Scalar and node.args[1] == 0
            if asks_sign and self.counts_up(operand(node)):
                return set()
            if order := permutation(node):
                return {order.index(dim) for dim in self.varying_dims(operand(node))}
            if calls(node, RESHAPES) and (moved := moved_dims(operand(node), node)):
                return {moved[dim] for dim in self.varying_dims(operand(node))}
            if node.target in _BROADCASTS or is_pointwise(node.target):
                return {
                    dim + rank(node) - rank(given)
                    for given in filter(is_tensor, node.all_input_nodes)
                    for dim in self.varying_dims(given)
                }
        return {dim for dim, size in enumerate(sizes(node)) if size != 1}
