"""A viewed, repeated or gathered value, described by the tensor behind it and how it is indexed.

Each dimension is a list of factors, outermost first. In ``repeat_interleave(k, 4, dim=1)``, the
heads are a plain factor and then 4 copies. Later views and slices move the factors about.

For a dense tensor they are also replayed on it, which gives `IndexMap.stored`. Pages have no dense
tensor, so there each plain factor carries its strides into the page table and into a page.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import CASTS, COPIES, PERMUTES, RESHAPES, SLICES, SPLITS, overloads
from ragged_compile.ops.gather_op import checked_index
from ragged_compile.rewrite import Size, arguments, provably
from ragged_compile.rewrite.match import (
    calls,
    fake_value,
    is_empty,
    is_one,
    operand,
    permutation,
    quotient,
    rank,
    same_sizes,
    shape,
    size_of,
)

from .lazy_view import View
from .products import match_scalar_factor, scaled

aten = torch.ops.aten

_TILES = frozenset(overloads("repeat tile"))
_JOINS = frozenset(overloads("cat stack"))
_REPEATS = _TILES | frozenset(overloads("expand repeat_interleave.self_int"))
_VIEWS = RESHAPES | PERMUTES | COPIES | SLICES


class GatherIndex(NamedTuple):
    """A 1-D index into a dimension that has these factors."""

    entries: View
    wraps: bool  # whether eager lets a negative entry count from the end
    factors: Factors


class AxisFactor(NamedTuple):
    """Steps through the stored entries (plain), looks them up in an index, or stays (copies)."""

    size: Any  # Any, not Size: torch's annotations do not admit a symbolic size
    is_plain: bool = False
    strides: tuple[Any, ...] = ()  # one for each of `IndexMap.offsets`
    gather_index: GatherIndex | None = None

    @property
    def is_copies(self) -> bool:
        return not self.is_plain and self.gather_index is None

    @property
    def stored_size(self) -> Any:
        if self.gather_index is not None:
            return stored_size(self.gather_index.factors)
        return self.size if self.is_plain else 1

    def part(self, size: Size, step: Size = 1) -> Factors:
        """``size`` of its entries, which lie ``step`` apart."""
        strides = tuple(stride * step for stride in self.strides)
        return () if is_one(size) else (self._replace(size=size, strides=strides),)

    def continues(self, outer: AxisFactor) -> bool:
        """Whether this factor and the one outside it step as one."""
        if self.gather_index or outer.gather_index or self.is_plain != outer.is_plain:
            return False
        return same_sizes(outer.strides, [stride * self.size for stride in self.strides])


Factors = tuple[AxisFactor, ...]


def plain(size: Size, strides: tuple[Size, ...] = ()) -> Factors:
    return () if is_one(size) else (AxisFactor(size, True, strides),)


def copies(count: Size) -> Factors:
    return () if is_one(count) else (AxisFactor(count),)


def is_plain(factors: Factors) -> bool:
    return all(factor.is_plain for factor in factors)


def is_copies(factors: Factors) -> bool:
    return all(factor.is_copies for factor in factors)


def is_gathered(factors: Factors) -> bool:
    return any(factor.gather_index is not None for factor in factors)


def full_size(factors: Sequence[AxisFactor]) -> Any:
    return math.prod(factor.size for factor in factors)


def stored_size(factors: Factors) -> Any:
    return math.prod(factor.stored_size for factor in factors)


def stored_places(factors: Factors, device: torch.device) -> Tensor:
    """For each entry of a dimension, its place in the stored tensor. Call it while tracing."""
    first, *rest = factors or (AxisFactor(1),)
    places = _places_along(first, device)
    for factor in rest:
        places = (places[:, None] * factor.stored_size + _places_along(factor, device)).flatten()
    return places


def _places_along(factor: AxisFactor, device: torch.device) -> Tensor:
    if factor.is_plain:
        return torch.arange(factor.size, device=device)
    if (index := factor.gather_index) is None:
        return torch.zeros(factor.size, dtype=torch.int64, device=device)
    places = checked_index(index.entries.build(), full_size(index.factors), index.wraps)
    if is_plain(index.factors):
        return places
    return stored_places(index.factors, device).index_select(0, places)


def _spread(tensor: Tensor, dim: int, factors: Factors) -> Tensor:
    return tensor.index_select(dim, stored_places(factors, tensor.device))


def merged(factors: Sequence[AxisFactor]) -> Factors:
    found: list[AxisFactor] = []
    for factor in factors:
        if found and factor.continues(found[-1]):
            factor = factor._replace(size=found.pop().size * factor.size)
        found.append(factor)
    return tuple(found)


def _take(queue: list[AxisFactor], size: Size) -> Factors | None:
    """Remove the leading factors that make up ``size``, cutting the last one if need be."""
    for count in (*range(1, len(queue) + 1), 0):
        if provably(full_size(queue[:count]) == size):
            return tuple(queue.pop(0) for _ in range(count))
    for count, factor in enumerate(queue):
        outer = quotient(size, full_size(queue[:count]))
        inner = None if outer is None or factor.gather_index else quotient(factor.size, outer)
        if outer is not None and inner is not None:
            taken = (*queue[:count], *factor.part(outer, step=inner))
            queue[: count + 1] = factor.part(inner)
            return taken
    return None


class IndexMap(NamedTuple):
    """A method gives None where factors cannot describe its result."""

    stored: View  # of the same rank as the value
    dims: tuple[Factors, ...]
    gathers: tuple[Node, ...] = ()  # those that it reads through
    offsets: tuple[Any, ...] = ()  # where the first element is, in each base that has strides

    @staticmethod
    def of(view: View) -> IndexMap:
        return IndexMap(view, tuple(map(plain, view.shape)))

    @property
    def is_plain(self) -> bool:
        return all(map(is_plain, self.dims))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(full_size, self.dims))

    def with_dims(self, dims: Sequence[Factors], stored: View | None = None) -> IndexMap:
        view = (stored or self.stored).reshape(list(map(stored_size, dims)))
        return self._replace(stored=view, dims=tuple(map(merged, dims)))

    def with_dim(self, dim: int, factors: Factors, stored: View | None = None) -> IndexMap:
        dim %= len(self.dims)
        return self.with_dims([*self.dims[:dim], factors, *self.dims[dim + 1 :]], stored)

    def permute(self, order: Sequence[int]) -> IndexMap:
        return self.with_dims([self.dims[dim] for dim in order], self.stored.permute(order))

    def reshape(self, sizes: Sequence[Size]) -> IndexMap | None:
        if same_sizes(self.shape, sizes):
            return self
        queue = list(merged([factor for factors in self.dims for factor in factors]))
        dims = []
        for size in sizes:
            if (taken := _take(queue, size)) is None:
                return None
            dims.append(taken)
        return None if queue else self.with_dims(dims)

    def expand(self, sizes: Sequence[Size]) -> IndexMap | None:
        dims = [*[()] * (len(sizes) - len(self.dims)), *self.dims]
        for dim, size in enumerate(sizes):
            if is_one(full_size(dims[dim])):
                dims[dim] = (*dims[dim], *copies(size))
            elif not provably(full_size(dims[dim]) == size):
                return None
        return self.with_dims(dims)

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> IndexMap | None:
        outer, *inner = self.dims[dim] or (AxisFactor(1),)
        first, count = (quotient(size, full_size(inner)) for size in (start, length))
        if outer.gather_index or first is None or count is None or (inner and not is_one(step)):
            return None
        factors = (*outer.part(count, step), *inner)
        if outer.is_copies:
            return self.with_dim(dim, factors)
        sizes, span = list(self.stored.shape), stored_size(tuple(inner))
        sizes[dim] = count * span
        bounds = (first * span, first * span + sizes[dim] * step, step)
        stored = self.stored.then(aten.slice.Tensor, dim, *bounds, sizes=sizes)
        offsets = (offset + first * stride for offset, stride in zip(self.offsets, outer.strides))
        return self.with_dim(dim, factors, stored)._replace(offsets=tuple(offsets))

    def gather(self, dim: int, entries: View, wraps: bool) -> IndexMap:
        index = GatherIndex(entries, wraps, self.dims[dim])
        return self.with_dim(dim, (AxisFactor(entries.shape[0], gather_index=index),))

    def spread(self, dim: int) -> IndexMap:
        """The same value, with this dimension stored in full."""
        factors, sizes = self.dims[dim], list(self.stored.shape)
        if is_plain(factors):
            return self
        sizes[dim] = full_size(factors)
        stored = self.stored.then(_spread, dim, factors, sizes=sizes)
        return self.with_dim(dim, plain(sizes[dim]), stored)

    def through(self, node: Node) -> IndexMap | None:
        """What ``node``, a step of a `path_to`, makes of this value."""
        if calls(node, COPIES):
            return self
        if calls(node, RESHAPES):
            return self.reshape(shape(node))
        if order := permutation(node):
            return self.permute(order)
        if calls(node, _REPEATS | _JOINS):
            return _repeated(self, node)
        if calls(node, SLICES) or node.target is operator.getitem:
            return _sliced(self, node)
        if calls(node, CASTS):
            return self._replace(stored=self.stored.then(aten.to.dtype, fake_value(node).dtype))
        if scaling := match_scalar_factor(node):
            return self._replace(stored=self.stored.then(scaled, [scaling[1]]))

        gather = match_gather(node)
        assert gather is not None
        gathered = self.gather(gather.dim, gather.entries, gather.wraps)
        return gathered._replace(gathers=(*self.gathers, node))


class Gather(NamedTuple):
    source: Node
    dim: int
    entries: View  # 1-D
    wraps: bool


def match_gather(node: Node) -> Gather | None:
    """``index_select``, indexing or ``gather``, where one 1-D index picks whole slices."""
    if not calls(node, (aten.index_select.default, aten.index.Tensor, aten.gather.default)):
        return None
    source, named = operand(node), arguments(node)
    if node.target is aten.index.Tensor:
        given = [(dim, index) for dim, index in enumerate(named["indices"]) if index is not None]
    else:
        given = [(named["dim"], named["index"])]
    (dim, index), *others = given
    if (
        others
        or fake_value(index).dtype not in (torch.int64, torch.int32)
        or named.get("sparse_grad")
    ):
        return None
    if not 0 < rank(source) == rank(node) or fake_value(index).device != fake_value(source).device:
        return None
    dim %= rank(source)
    entries = View(index)
    if node.target is aten.gather.default:
        repeated = match_repeat(index)
        sizes = [*shape(source)[:dim], shape(node)[dim], *shape(source)[dim + 1 :]]
        entries = repeated.spread(dim).stored
        if not same_sizes(sizes, shape(node)) or not provably(
            math.prod(entries.shape) == sizes[dim]
        ):
            return None
    if is_empty(node) or is_empty(source):
        return None
    return Gather(
        source, dim, entries.reshape([shape(node)[dim]]), node.target is aten.index.Tensor
    )


def match_repeat(given: Node | View) -> IndexMap:
    """See through repeats, and through the casts and scalar factors that follow them."""
    view = given if isinstance(given, View) else View(given)
    found: IndexMap | None = _follow(path_to(view.source))
    for step in view.steps:
        assert step.op in (aten.permute.default, aten.reshape.default)
        is_permute = step.op is aten.permute.default
        found = found and (
            found.permute(*step.arguments) if is_permute else found.reshape(step.shape)
        )
    return found or IndexMap.of(view)


def match_gathered(given: Node, allowed: Callable[[Node], bool] = lambda _: True) -> IndexMap:
    """See through repeats, and through the gathers that are allowed."""

    def gathered(node: Node) -> Node | None:
        gather = match_gather(node)
        return gather.source if gather and allowed(node) else None

    return _follow(path_to(given, gathered))


def is_view_of(node: Node, base: Node) -> bool:
    """Whether the node only rearranges, slices or repeats ``base``."""
    return _viewed(node) is base or calls(node, SPLITS) or node.target is operator.getitem


def _viewed(node: Node) -> Node | None:
    if calls(node, _VIEWS | _REPEATS):
        return operand(node)
    if calls(node, _JOINS) and len(parts := set(arguments(node)["tensors"])) == 1:
        return parts.pop()
    if node.target is operator.getitem and calls(operand(node), SPLITS):
        return operand(operand(node))
    return None


def _cast_or_scaled(node: Node) -> Node | None:
    if calls(node, CASTS) and fake_value(node).device == fake_value(operand(node)).device:
        return operand(node)
    scaling = match_scalar_factor(node)
    return scaling[0] if scaling else None


def path_to(node: Node, also: Callable[[Node], Node | None] = _cast_or_scaled) -> list[Node]:
    """A value, and then the views, repeats and ``also`` other steps that make ``node`` of it."""
    path = [node]
    while (earlier := _viewed(path[-1]) or also(path[-1])) is not None and rank(earlier) > 0:
        path.append(earlier)
    return path[::-1]


def _follow(path: Sequence[Node]) -> IndexMap:
    """Any dense value can be the stored one, so this starts afresh wherever nothing is saved."""
    found: IndexMap | None = None
    for node in path:
        found = found and found.through(node)
        if found is None or found.is_plain or is_empty(node):
            found = IndexMap.of(View(node))
    assert found is not None
    return found


def _repeated(found: IndexMap, node: Node) -> IndexMap | None:
    named, dims = arguments(node), list(found.dims)
    if node.target is aten.expand.default:
        return found.expand(shape(node))
    if node.target in _TILES:
        counts = [size_of(count) for count in node.args[1]]  # type: ignore[union-attr]
        counts = [1] * (rank(node) - len(counts)) + counts
        dims = [*[()] * (rank(node) - len(dims)), *dims]
        return found.with_dims([(*copies(count), *dim) for count, dim in zip(counts, dims)])
    if named["dim"] is None:
        return None
    dim = named["dim"] % rank(node)
    if node.target is aten.stack.default:
        return found.with_dims([*dims[:dim], copies(len(named["tensors"])), *dims[dim:]])
    if node.target is aten.cat.default:
        return found.with_dim(dim, (*copies(len(named["tensors"])), *dims[dim]))
    return found.with_dim(dim, (*dims[dim], *copies(size_of(named["repeats"]))))


def _sliced(found: IndexMap, node: Node) -> IndexMap | None:
    call = operand(node) if node.target is operator.getitem else node
    named = arguments(call)
    dim, drops = named["dim"] % len(found.dims), rank(node) < len(found.dims)
    if same_sizes(shape(node), shape(operand(call))):
        return found
    length, step = 1 if drops else shape(node)[dim], size_of(named.get("step", 1))
    if call is node and is_plain(found.dims[dim]) and not found.offsets:
        # With no strides to follow, the call itself is replayed, whatever its bounds are.
        dims = [*found.dims[:dim], *([] if drops else [plain(length)]), *found.dims[dim + 1 :]]
        sizes = list(map(stored_size, dims))
        stored = found.stored.then(node.target, *list(named.values())[1:], sizes=sizes)
        return found.with_dims(dims, stored)

    if call is node:
        start = _start_of_slice(named, found.shape[dim], length)
    else:
        before = fake_value(call)[: node.args[1]]
        start = len(before) if drops else sum(piece.shape[dim] for piece in before)
    piece = None if start is None else found.narrow(dim, start, length, step)
    return piece and piece.reshape(shape(node))


def _start_of_slice(named: dict[str, Any], full: Size, length: Size) -> Size | None:
    """Counted from the front, unless it is unknown from which end the call counts."""
    start = size_of(named.get("start", named.get("index")) or 0)
    if provably(start >= 0):
        return start
    end, step = size_of(named.get("end", 0)), size_of(named.get("step", 1))
    if is_one(step) and (end is None or provably(end >= full)):
        return full - length
    if provably(start < 0):
        return full + start if provably(full + start >= 0) else torch.sym_max(full + start, 0)
    return None
