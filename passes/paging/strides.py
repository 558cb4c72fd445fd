"""Follow the views between a read of pages and its consumer, as strides into table and page.

`indexed` replays views on the tensor that is stored. Pages have no such tensor: each view has to
become strides that the kernel can take.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ragged_compile.aten import COPIES, PERMUTES, RESHAPES, SLICES, SPLITS, overloads
from ragged_compile.ops.paged import READ, PageView
from ragged_compile.rewrite import Refusal, Size, arguments, provably
from ragged_compile.rewrite.match import (
    calls,
    fake_value,
    is_one,
    operand,
    permutation,
    quotient,
    shape,
    size_of,
)

aten = torch.ops.aten

_REPEATS = frozenset(overloads("expand repeat repeat_interleave.self_int"))
VIEWS = COPIES | PERMUTES | RESHAPES | SPLITS | SLICES | _REPEATS | {operator.getitem}


class Factor(NamedTuple):
    """One step along it moves so far in the table, and so far within a page."""

    size: Size
    table: Size = 0
    page: Size = 0

    @property
    def is_repeat(self) -> bool:
        return provably(self.table == 0) and provably(self.page == 0)


Dim = tuple[Factor, ...]  # outermost first


class Strided(NamedTuple):
    read: Node
    dims: Sequence[Dim]
    table_offset: Size = 0
    page_offset: Size = 0


def read_behind(node: Node) -> Node | None:
    """The read of pages that this node is a view of."""
    while calls(node, VIEWS):
        node = operand(node)
    return node if node.target is READ else None


def follow(node: Node) -> Strided:
    """Describe a node for which `read_behind` finds a read."""
    if node.target is READ:
        *table, heads, width = shape(node)
        dims = [Factor(size, table=math.prod(table[at + 1 :])) for at, size in enumerate(table)]
        dims += [Factor(heads, page=width), Factor(width, page=1)]
        return Strided(node, [_tidied([factor]) for factor in dims])
    if node.target is operator.getitem:
        return _piece(operand(node), node)
    given = follow(operand(node))
    if calls(node, COPIES):
        return given
    if (order := permutation(node)) is not None:
        return given._replace(dims=[given.dims[dim] for dim in order])
    if calls(node, RESHAPES):
        return given._replace(dims=_regrouped(given.dims, shape(node)))
    return _sliced(given, node) if calls(node, SLICES) else _repeated(given, node)


def as_page_view(given: Strided, batch: Sequence[Size]) -> PageView:
    """Lay out attention's keys or values, where the queries have the leading sizes ``batch``."""
    *leading, keys, width = [()] * (len(batch) + 2 - len(given.dims)) + list(given.dims)
    sequences, *head_dims = [dim or _tidied([Factor(size)]) for dim, size in zip(leading, batch)]
    heads = list(_tidied([factor for dim in head_dims for factor in dim]))
    # Query head h reads head h // copies, which covers the copies that are adjacent.
    while heads and heads[-1].is_repeat:
        heads.pop()
    if any(factor.is_repeat for factor in heads):
        raise Refusal("heads are tiled (0 1 0 1), not repeated in place (0 0 1 1)")
    in_table = all(provably(factor.page == 0) for factor in (*sequences, *keys))
    in_page = all(provably(factor.table == 0) for factor in (*heads, *width))
    if not (in_table and in_page) or len(keys) > 1:
        raise Refusal(
            "attention takes its heads, length or width from other dimensions than the cache has",
            "Give from_dense the length_dim and heads_dim of this past.",
        )
    head, features = (*heads, Factor(1))[0], (*width, Factor(1, page=1))[0]
    if len(heads) > 1 or len(width) > 1 or not provably(features.page == 1):
        raise Refusal("the heads are not evenly spaced runs of a page")
    entries = [*sequences, *(keys or [Factor(1)])]
    return PageView(
        given.page_offset,
        head.size,
        features.size if is_one(head.size) else head.page,
        features.size,
        given.table_offset,
        [factor.size for factor in entries],
        [factor.table for factor in entries],
    )


def _tidied(factors: Sequence[Factor]) -> Dim:
    """Without factors of size 1, and with each pair merged that steps as one."""
    merged: list[Factor] = []
    for inner in factors:
        if is_one(inner.size):
            continue
        if merged and all(provably(a == b * inner.size) for a, b in zip(merged[-1][1:], inner[1:])):
            inner = inner._replace(size=merged.pop().size * inner.size)
        merged.append(inner)
    return tuple(merged)


def _regrouped(dims: Sequence[Dim], sizes: Sequence[Size]) -> list[Dim]:
    pending = list(_tidied([factor for dim in dims for factor in dim]))
    result: list[Dim] = []
    for size in reversed(sizes):
        taken: list[Factor] = []
        covered: Size = 1
        while not provably(covered == size):
            factor, rest = pending.pop() if pending else None, quotient(size, covered)
            if factor is None or rest is None:
                raise Refusal("cannot follow a reshape of the cache")
            if quotient(rest, factor.size) is None:
                if (outer := quotient(factor.size, rest)) is None:
                    raise Refusal("cannot follow a reshape of the cache")
                pending.append(Factor(outer, factor.table * rest, factor.page * rest))
                factor = factor._replace(size=rest)
            taken.insert(0, factor)
            covered = covered * factor.size
        result.insert(0, _tidied(taken))
    return result


def _narrowed(given: Strided, dim: int, start: Size, size: Size | None, step: Size = 1) -> Strided:
    """Keep ``size`` steps from ``start``. With no size, the dimension goes too."""
    dims = list(given.dims)
    if len(dims[dim]) > 1:
        raise Refusal("cannot follow a slice of dimensions that were merged or repeated")
    factor = (*dims[dim], Factor(1))[0]
    if size is None:
        del dims[dim]
    else:
        dims[dim] = _tidied([Factor(size, factor.table * step, factor.page * step)])
    offsets = (given.table_offset + start * factor.table, given.page_offset + start * factor.page)
    return Strided(given.read, dims, *offsets)


def _sliced(given: Strided, node: Node) -> Strided:
    named = arguments(node)
    dim = named["dim"]
    full, start = shape(operand(node))[dim], size_of(named.get("index", named.get("start")))
    step = size_of(named.get("step", 1))
    size = None if node.target is aten.select.int else shape(node)[dim]
    end = size_of(named.get("end", 0))
    if start is None:
        start = 0
    elif size is not None and is_one(step) and (end is None or provably(end >= full)):
        start = full - size
    elif provably(start < 0):
        start = full + start if provably(full + start >= 0) else torch.sym_max(full + start, 0)
    elif not provably(start >= 0):
        raise Refusal(f"cannot tell from which end of the cache the index {start} counts")
    return _narrowed(given, dim, start, size, step)


def _piece(split: Node, node: Node) -> Strided:
    given, dim, index = follow(operand(split)), arguments(split)["dim"], node.args[1]
    assert isinstance(index, int)
    if split.target is aten.unbind.int:
        return _narrowed(given, dim, index % len(fake_value(split)), None)
    start = sum(piece.shape[dim] for piece in fake_value(split)[:index])
    return _narrowed(given, dim, start, shape(node)[dim])


def _repeated(given: Strided, node: Node) -> Strided:
    sizes, named = shape(node), arguments(node)
    dims = [()] * (len(sizes) - len(given.dims)) + list(given.dims)
    if node.target is aten.expand.default:
        dims = [dim or (Factor(size),) for dim, size in zip(dims, sizes)]
    elif node.target is aten.repeat.default:
        dims = [(Factor(size_of(copies)), *dim) for dim, copies in zip(dims, named["repeats"])]
    elif named["dim"] is None:
        raise Refusal("cannot follow a repeat of the flattened cache")
    else:
        dims[named["dim"]] += (Factor(size_of(named["repeats"])),)
    return given._replace(dims=[_tidied(dim) for dim in dims])
