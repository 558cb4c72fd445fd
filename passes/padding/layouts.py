"""Where a tensor holds its batch and length, and what it looks like packed.

A packed tensor keeps the padded one's rank. Its batch has size 1 and its length is the number of
rows kept, so that a row-wise op runs on it with the arguments that it had.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch.fx import Node

from ragged_compile._torch.shapes import is_data_dependent
from ragged_compile.rewrite import expression
from ragged_compile.rewrite.match import fake_value, rank

Sizes = tuple[sympy.Expr, ...]
ONE = sympy.Integer(1)


def sizes(node: Node) -> Sizes:
    """The node's shape, or that of its first result."""
    results = fake_value(node)
    first = results[0] if isinstance(results, list | tuple) else results
    return tuple(map(expression, first.shape))


def exact_quotient(size: sympy.Expr, factor: sympy.Expr) -> sympy.Expr | None:
    """``size / factor``, if that is a whole number whatever the symbols are."""
    if factor == 0:
        return None
    ratio = size / factor
    if not ratio.is_integer and ratio.has(sympy.Add):
        ratio = sympy.cancel(ratio)
    return ratio if ratio.is_integer else None


class Grid(NamedTuple):
    batch: sympy.Expr
    length: sympy.Expr


@dataclass(frozen=True)
class Axis:
    """One factor of a dimension, which splits into ``[outer, size, rest]``."""

    dim: int
    size: sympy.Expr
    outer: sympy.Expr = ONE

    def at(self, dim: int) -> Axis:
        return Axis(dim, self.size, self.outer)

    def reshaped(self, old: Sizes, new: Sizes) -> Axis | None:
        """The same axis after a reshape, unless the reshape cuts through it."""
        before = math.prod(old[: self.dim], start=self.outer)
        passed = ONE
        for dim, size in enumerate(new):
            outer = exact_quotient(before, passed)
            if outer is None:
                return None
            if exact_quotient(size, outer * self.size) is not None:
                return Axis(dim, self.size, outer)
            passed *= size
        return None

    def precedes(self, other: Axis) -> bool:
        if self.dim != other.dim:
            return self.dim < other.dim
        return exact_quotient(other.outer, self.outer * self.size) is not None


@dataclass(frozen=True)
class Layout:
    batch: Axis | None  # None for a batch of one
    length: Axis

    @staticmethod
    def along(shape: Sizes, batch_dim: int | None, length_dim: int) -> Layout | None:
        """The layout with these whole dimensions, if there are positions to choose among."""
        batch = ONE if batch_dim is None else shape[batch_dim]
        length = shape[length_dim]
        if not (_is_settled(batch) and _is_settled(length)) or length == 1:
            return None
        batch_axis = None if batch_dim is None or batch == 1 else Axis(batch_dim, batch)
        return Layout(batch_axis, Axis(length_dim, length))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.length,) if self.batch is None else (self.batch, self.length)

    @property
    def dims(self) -> set[int]:
        return {axis.dim for axis in self.axes}

    @property
    def grid(self) -> Grid:
        return Grid(ONE if self.batch is None else self.batch.size, self.length.size)

    def with_axes(self, axes: list[Axis | None]) -> Layout | None:
        if axes[-1] is None or None in axes:
            return None
        return Layout(axes[0] if self.batch else None, axes[-1])

    def packed_sizes(self, shape: Sizes, count: sympy.Expr) -> Sizes:
        result = list(shape)
        for axis in self.axes:
            result[axis.dim] = exact_quotient(result[axis.dim], axis.size)
        result[self.length.dim] *= count
        return tuple(result)

    def packed(self, count: sympy.Expr) -> Layout:
        batch, length = self.batch, self.length
        shares = batch is not None and batch.dim == length.dim and batch.precedes(length)
        outer = exact_quotient(length.outer, self.grid.batch) if shares else length.outer
        return Layout(None, Axis(length.dim, count, outer))

    def split(self, shape: Sizes) -> tuple[list[sympy.Expr], list[int]]:
        """A shape in which each axis is a whole dimension, and the places of the axes in it."""
        swapped = self.batch is not None and not self.batch.precedes(self.length)
        parts: list[sympy.Expr] = []
        places = {}
        for dim, size in enumerate(shape):
            passed = ONE
            for axis in self.axes[:: -1 if swapped else 1]:
                if axis.dim == dim:
                    parts += [exact_quotient(axis.outer, passed)] if axis.outer != passed else []
                    places[axis] = len(parts)
                    parts.append(axis.size)
                    passed = axis.outer * axis.size
            parts += [exact_quotient(size, passed)] if size != passed else []
        return parts, [places[axis] for axis in self.axes]


def attention_layout(operand: Node) -> Layout | None:
    """That of ``[batch, heads, length, width]``, or of the same without heads."""
    return Layout.along(sizes(operand), 0, rank(operand) - 2)


def _is_settled(size: sympy.Expr) -> bool:
    """Whether a size is not 0, and no data decides it."""
    return size != 0 and not is_data_dependent(size)
