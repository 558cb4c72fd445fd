"""For each op, how the rows of its result depend on the rows of its operands."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ragged_compile._torch.graphs import schema, tensors_in
from ragged_compile.aten import MATMULS, RESHAPES, overloads
from ragged_compile.aten.rowwise import along, is_pointwise
from ragged_compile.rewrite import arguments
from ragged_compile.rewrite.match import fake_value, is_tensor, permutation, rank

from .layouts import Axis, Layout, sizes

aten = torch.ops.aten

PRODUCTS = MATMULS | frozenset(overloads("linear addmm einsum"))
LOSSES = frozenset(overloads("cross_entropy_loss nll_loss nll_loss_nd"))
NO_REDUCTION = 0

# For each dimension of the result, the operand's matching dimension, if it has one.
Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class Rule:
    """Row ``(b, l)`` of the result reads only row ``(b, l)`` of each listed operand."""

    operands: dict[Node, Dims | None]  # None for a reshape
    mixed: frozenset[int] = frozenset()  # result dimensions along which that is false

    def forward(self, node: Node, operand: Node, layout: Layout) -> Layout | None:
        """The result's layout, given an operand's."""
        dims = self.operands[operand]
        if dims is None:
            return _reshaped(layout, operand, node)
        axes = [axis.at(dims.index(axis.dim)) if axis.dim in dims else None for axis in layout.axes]
        result = layout.with_axes(axes)
        return result if result and self.backward(node, operand, result) == layout else None

    def backward(self, node: Node, operand: Node, layout: Layout) -> Layout | None:
        """The operand's layout, unless it lacks an axis or the op works across one."""
        dims = self.operands[operand]
        if dims is None:
            return _reshaped(layout, node, operand)
        if self.mixed & layout.dims:
            return None
        return layout.with_axes([self._axis_in(node, operand, axis) for axis in layout.axes])

    def is_shared(self, operand: Node, layout: Layout) -> bool:
        """Whether every row reads the whole operand, as it does a bias or a weight."""
        dims, shape = self.operands[operand], sizes(operand)
        return dims is not None and all(
            dim is None or shape[dim] == 1 for dim in map(dims.__getitem__, layout.dims)
        )

    def _axis_in(self, node: Node, operand: Node, axis: Axis) -> Axis | None:
        dim = self.operands[operand][axis.dim]  # type: ignore[index]
        if dim is None or sizes(operand)[dim] != sizes(node)[axis.dim]:
            return None
        return axis.at(dim)


def _reshaped(layout: Layout, old: Node, new: Node) -> Layout | None:
    return layout.with_axes([axis.reshaped(sizes(old), sizes(new)) for axis in layout.axes])


def broadcasts(node: Node) -> bool:
    return node.target is aten.expand.default or is_pointwise(node.target)


def rule_for(node: Node) -> Rule | None:
    if node.op != "call_function" or not tensors_in(fake_value(node)):
        return None
    found = _describe(node)
    if found is None:
        return None
    operands, mixed = found
    # Each operand is replaced wherever it appears, so it must play the same part throughout.
    appearances: list[Node] = []
    map_arg((node.args, node.kwargs), appearances.append)
    rule = Rule(dict(operands), frozenset(mixed))
    for operand, dims in rule.operands.items():
        if appearances.count(operand) != operands.count((operand, dims)):
            return None
    return rule


def _describe(node: Node) -> tuple[list[tuple[Node, Dims | None]], list[int]] | None:
    target, result_rank = node.target, len(sizes(node))
    every = tuple(range(result_rank))
    first: Any = node.args[0] if node.args else None
    if target is operator.getitem:
        return ([(first, every)], []) if rule_for(first) else None
    if schema(target) is None:
        return None
    named = arguments(node)
    if target in RESHAPES:
        return [(first, None)], []
    if (order := permutation(node)) is not None:
        return [(first, tuple(order))], []
    if broadcasts(node):
        given = filter(is_tensor, named.values())
        return [(operand, _right_aligned(rank(operand), result_rank)) for operand in given], []
    if target in (aten.cat.default, aten.stack.default):
        dim = named["dim"] % result_rank
        dims = every if target is aten.cat.default else _without(dim, result_rank)
        regular = all(rank(part) == rank(first[0]) for part in first)
        return ([(part, dims) for part in first], [dim]) if regular else None
    if target in LOSSES:
        per_row = named["reduction"] == NO_REDUCTION and rank(named["target"]) == result_rank > 0
        scores = tuple(dim + (dim > 0) for dim in every)
        return ([(first, scores), (named["target"], every)], []) if per_row else None
    if target in PRODUCTS - {aten.linear.default}:
        operands = _factors(node, named, result_rank)
        return None if operands is None else (operands, [])
    if target is aten.embedding.default and named["scale_grad_by_freq"]:
        return None

    across = along(target, named, rank)
    if across is None:
        return None
    kept = [
        d for d in range(rank(named[across.rows[0]])) if not across.dropped or d not in across.dims
    ]
    # An embedding adds a dimension, which is not one of rows.
    dims = (*kept, *[None] * result_rank)[:result_rank]
    mixed = [at for at, dim in enumerate(dims) if dim is None or dim in across.dims]
    return [(named[name], dims) for name in across.rows], mixed


def _right_aligned(operand_rank: int, result_rank: int) -> Dims:
    return (*[None] * (result_rank - operand_rank), *range(operand_rank))


def _without(new_dim: int, result_rank: int) -> Dims:
    return (*range(new_dim), None, *range(new_dim, result_rank - 1))


def _factors(node: Node, named: dict[str, Any], result_rank: int) -> list[Any] | None:
    if node.target is aten.einsum.default:
        inputs, arrow, output = named["equation"].replace(" ", "").partition("->")
        terms = inputs.split(",")
        if not arrow or "." in inputs or any(len(set(term)) < len(term) for term in terms):
            return None
        return [
            (factor, tuple(term.index(letter) if letter in term else None for letter in output))
            for factor, term in zip(named["tensors"], terms)
        ]
    *addend, left, right = (given for given in named.values() if is_tensor(given))
    if rank(left) < 2:
        return None
    if rank(right) == 1:
        return [(left, tuple(range(result_rank)))]
    rows, columns = (_right_aligned(rank(factor), result_rank) for factor in (left, right))
    return [
        *[(term, _right_aligned(rank(term), result_rank)) for term in addend],
        (left, (*rows[:-1], None)),
        (right, (*columns[:-2], None, columns[-1])),
    ]
