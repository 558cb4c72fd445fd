"""How the rows of an op's result depend on the rows of its operands."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ragged_compile.aten.einsum import parse_einsum
from ragged_compile.aten.rowwise import along
from ragged_compile.rewrite import Refusal, arguments
from ragged_compile.rewrite.match import is_tensor, nodes_in, op_name, operand, permutation, rank

from .hoisting import is_pointwise_convolution
from .layouts import Axis, Layout, sizes

aten = torch.ops.aten

NO_REDUCTION = 0
MASK_FIRST = (
    'Mask the value before this op. padding="ignore" spares only positions that are returned, '
    "and keeps what the model reads exact."
)

# For each dimension of the result, the operand's matching dimension, if it has one.
Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class RowMap:
    """Row ``(b, l)`` of the result reads only row ``(b, l)`` of each listed operand."""

    node: Node
    operands: dict[Node, Dims | None]  # None for a reshape
    mixed: frozenset[int] = frozenset()  # result dimensions along which that is false

    def forward(self, given: Node, layout: Layout) -> Layout | None:
        """The result's layout, given an operand's."""
        dims = self.operands[given]
        if dims is None:
            return _reshaped(layout, given, self.node)
        axes = [axis.at(dims.index(axis.dim)) if axis.dim in dims else None for axis in layout.axes]
        result = layout.with_axes(axes)
        return result if result and self.backward(given, result) == layout else None

    def backward(self, given: Node, layout: Layout) -> Layout | None:
        """The operand's layout, unless it lacks an axis or the op works across one."""
        dims = self.operands[given]
        if dims is None:
            return _reshaped(layout, self.node, given)
        if self.mixes(layout):
            return None
        return layout.with_axes([self._axis_in(given, dims, axis) for axis in layout.axes])

    def mixes(self, layout: Layout) -> bool:
        return bool(self.mixed & layout.dims)

    def is_shared(self, given: Node, layout: Layout) -> bool:
        """Whether every row reads the whole operand, as it does a bias or a weight."""
        dims, shape = self.operands[given], sizes(given)
        return dims is not None and all(
            dim is None or shape[dim] == 1 for dim in map(dims.__getitem__, layout.dims)
        )

    def _axis_in(self, given: Node, dims: Dims, axis: Axis) -> Axis | None:
        dim = dims[axis.dim]
        if dim is None or sizes(given)[dim] != sizes(self.node)[axis.dim]:
            return None
        return axis.at(dim)


def _reshaped(layout: Layout, old: Node, new: Node) -> Layout | None:
    return layout.with_axes([axis.reshaped(sizes(old), sizes(new)) for axis in layout.axes])


def _row_map(
    node: Node, operands: list[tuple[Node, Dims | None]], mixed: Iterable[int] = ()
) -> RowMap:
    found = RowMap(node, dict(operands), frozenset(mixed))
    # An operand is replaced wherever it appears, so it must play the same part throughout.
    appearances = nodes_in((node.args, node.kwargs))
    for given, dims in found.operands.items():
        if appearances.count(given) != operands.count((given, dims)):
            raise Refusal(f"{op_name(node)} takes one value in two roles")
    return found


def _every_dim(node: Node) -> tuple[int, ...]:
    return tuple(range(len(sizes(node))))


def _right_aligned(given: Node, node: Node) -> Dims:
    return (*[None] * (len(sizes(node)) - rank(given)), *range(rank(given)))


def of_getitem(node: Node) -> RowMap:
    return _row_map(node, [(operand(node), _every_dim(node))])


def of_reshape(node: Node) -> RowMap:
    return _row_map(node, [(operand(node), None)])


def of_permute(node: Node) -> RowMap:
    return _row_map(node, [(operand(node), tuple(permutation(node) or ()))])


def of_broadcast(node: Node) -> RowMap:
    tensors = filter(is_tensor, arguments(node).values())
    return _row_map(node, [(given, _right_aligned(given, node)) for given in tensors])


def of_join(node: Node) -> RowMap:
    """``cat`` or ``stack``"""
    parts, dim = arguments(node).values()
    dim %= rank(node)
    if any(rank(part) != rank(parts[0]) for part in parts):
        raise Refusal("cat joins tensors of different ranks")
    dims: Dims = _every_dim(node)
    if rank(parts[0]) < rank(node):
        dims = (*range(dim), None, *range(dim, rank(node) - 1))
    return _row_map(node, [(part, dims) for part in parts], [dim])


def of_loss(node: Node) -> RowMap:
    named, every = arguments(node), _every_dim(node)
    if named["reduction"] != NO_REDUCTION or not rank(named["target"]) == rank(node) > 0:
        raise Refusal(f"{op_name(node)} reads padded positions", "Give them an ignored label.")
    scores = tuple(dim + (dim > 0) for dim in every)
    return _row_map(node, [(named["self"], scores), (named["target"], every)])


def of_einsum(node: Node) -> RowMap:
    named = arguments(node)
    einsum = parse_einsum(named["equation"], [rank(given) for given in named["tensors"]])
    if einsum.has_diagonal:
        raise Refusal("einsum takes a diagonal")
    operands: list[tuple[Node, Dims | None]] = [
        (given, tuple(labels.index(label) if label in labels else None for label in einsum.result))
        for given, labels in zip(named["tensors"], einsum.operands)
    ]
    return _row_map(node, operands)


def of_matmul(node: Node) -> RowMap:
    *addends, left, right = filter(is_tensor, arguments(node).values())
    if rank(left) < 2:
        raise Refusal(f"{op_name(node)} multiplies by a vector on the left")
    if rank(right) == 1:
        return _row_map(node, [(left, _every_dim(node))])
    rows, columns = _right_aligned(left, node), _right_aligned(right, node)
    operands: list[Any] = [(term, _right_aligned(term, node)) for term in addends]
    operands += [(left, (*rows[:-1], None)), (right, (*columns[:-2], None, columns[-1]))]
    return _row_map(node, operands)


def of_convolution(node: Node) -> RowMap:
    if not is_pointwise_convolution(node):
        raise Refusal(f"{op_name(node)} reads padded positions", MASK_FIRST)
    return _row_map(node, [(operand(node), (0, None, 2))], [1])


def of_cell(node: Node) -> RowMap:
    """One step of a recurrent layer."""
    return _row_map(node, [(given, (0, None)) for given in nodes_in(node.args[:2])], [1])


def of_rowwise(node: Node) -> RowMap:
    """An op of the shared table, which works across some dimensions and keeps the others apart."""
    named, result_rank = arguments(node), len(sizes(node))
    if named.get("scale_grad_by_freq"):
        raise Refusal("embedding scales its gradient by counts that include the pads")
    across = along(node.target, named, rank)
    assert across is not None
    every = range(rank(named[across.rows[0]]))
    kept = [dim for dim in every if not across.dropped or dim not in across.dims]
    # An embedding adds a dimension, which is not one of rows.
    dims = (*kept, *[None] * result_rank)[:result_rank]
    mixed = [at for at, dim in enumerate(dims) if dim is None or dim in across.dims]
    return _row_map(node, [(named[name], dims) for name in across.rows], mixed)
