"""A repeated or gathered value, described by the smaller tensor that it reads and how it reads it.

Each dimension is a list of runs, outermost first. In ``repeat_interleave(k, 4, dim=1)``, the heads
are a plain run and then 4 copies. Views and slices that come later move the runs about, and are
replayed on the stored tensor, which keeps the rank of the value that it stands for.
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
from .products import match_scalar_factor

aten = torch.ops.aten

_TILES = frozenset(overloads("repeat tile"))
_JOINS = frozenset(overloads("cat stack"))
_REPEATS = _TILES | frozenset(overloads("expand repeat_interleave.self_int"))
_VIEWS = RESHAPES | PERMUTES | COPIES | SLICES


class Index(NamedTuple):
    """A 1-D index into a dimension that has these runs."""

    given: View
    wraps: bool  # whether eager lets a negative entry count from the end
    runs: tuple[Run, ...]


class Run(NamedTuple):
    size: Any  # Any, not Size: torch's annotations do not admit a symbolic size
    stored: Any = 1  # how many of its entries the stored tensor has
    is_plain: bool = False
    picks: Index | None = None

    @property
    def is_copies(self) -> bool:
        return not self.is_plain and self.picks is None


Runs = tuple[Run, ...]


def plain(size: Size) -> Runs:
    return () if is_one(size) else (Run(size, size, True),)


def copies(count: Size) -> Runs:
    return () if is_one(count) else (Run(count),)


def is_plain(runs: Runs) -> bool:
    return all(run.is_plain for run in runs)


def is_gathered(runs: Runs) -> bool:
    return any(run.picks is not None for run in runs)


def size_of_runs(runs: Sequence[Run]) -> Any:
    return math.prod(run.size for run in runs)


def stored_size(runs: Sequence[Run]) -> Any:
    return math.prod(run.stored for run in runs)


def table_of(runs: Runs, device: torch.device) -> Tensor:
    """For each entry of a dimension, its place in the stored tensor. Call it while tracing."""
    table = None
    for run in runs or (Run(1),):
        if run.picks is not None:
            given, wraps, earlier = run.picks
            places = checked_index(given.build(), size_of_runs(earlier), wraps)
            if not is_plain(earlier):
                places = table_of(earlier, device).index_select(0, places)
        elif run.is_plain:
            places = torch.arange(run.size, device=device)
        else:
            places = torch.zeros(run.size, dtype=torch.int64, device=device)
        table = places if table is None else (table[:, None] * run.stored + places).flatten()
    assert table is not None
    return table


def _spread(tensor: Tensor, dim: int, runs: Runs) -> Tensor:
    return tensor.index_select(dim, table_of(runs, tensor.device))


def _merged(runs: Sequence[Run]) -> Runs:
    merged: list[Run] = []
    for run in runs:
        if merged and not is_gathered((merged[-1], run)) and merged[-1].is_plain == run.is_plain:
            last = merged.pop()
            run = Run(last.size * run.size, last.stored * run.stored, run.is_plain)
        merged.append(run)
    return tuple(merged)


def _take(queue: list[Run], size: Size) -> Runs | None:
    """Remove the leading runs that make up ``size``, cutting the last one if need be."""
    for count in (*range(1, len(queue) + 1), 0):
        if provably(size_of_runs(queue[:count]) == size):
            return tuple(queue.pop(0) for _ in range(count))
    for count, run in enumerate(queue):
        outer = quotient(size, size_of_runs(queue[:count]))
        inner = None if outer is None or run.picks else quotient(run.size, outer)
        if outer is not None and inner is not None:
            make = plain if run.is_plain else copies
            taken = (*queue[:count], *make(outer))
            queue[: count + 1] = make(inner)
            return taken
    return None


class Indexed(NamedTuple):
    stored: View
    dims: tuple[Runs, ...]
    gathers: tuple[Node, ...] = ()  # those that it reads through

    @staticmethod
    def of(view: View) -> Indexed:
        return Indexed(view, tuple(map(plain, view.shape)))

    @property
    def is_plain(self) -> bool:
        return all(map(is_plain, self.dims))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(size_of_runs, self.dims))

    def with_dims(self, dims: Sequence[Runs], stored: View | None = None) -> Indexed:
        view = (stored or self.stored).reshape([stored_size(runs) for runs in dims])
        return Indexed(view, tuple(map(_merged, dims)), self.gathers)

    def with_dim(self, dim: int, runs: Runs, stored: View | None = None) -> Indexed:
        dim %= len(self.dims)
        return self.with_dims([*self.dims[:dim], runs, *self.dims[dim + 1 :]], stored)

    def permute(self, order: Sequence[int]) -> Indexed:
        return self.with_dims([self.dims[dim] for dim in order], self.stored.permute(order))

    def reshape(self, sizes: Sequence[Size]) -> Indexed | None:
        if same_sizes(self.shape, sizes):
            return self
        queue = list(_merged([run for runs in self.dims for run in runs]))
        dims = []
        for size in sizes:
            if (taken := _take(queue, size)) is None:
                return None
            dims.append(taken)
        return None if queue else self.with_dims(dims)

    def expand(self, sizes: Sequence[Size]) -> Indexed | None:
        dims = [*[()] * (len(sizes) - len(self.dims)), *self.dims]
        for dim, size in enumerate(sizes):
            if is_one(size_of_runs(dims[dim])):
                dims[dim] = (*dims[dim], *copies(size))
            elif not provably(size_of_runs(dims[dim]) == size):
                return None
        return self.with_dims(dims)

    def narrow(self, dim: int, start: Size, length: Size) -> Indexed | None:
        outer, *inner = self.dims[dim] or (Run(1, 1, True),)
        first, count = (quotient(size, size_of_runs(inner)) for size in (start, length))
        if outer.picks or first is None or count is None:
            return None
        if outer.is_copies:
            return self.with_dim(dim, (*copies(count), *inner))
        sizes, step = list(self.stored.shape), stored_size(inner)
        sizes[dim] = count * step
        stored = self.stored.then(aten.narrow.default, dim, first * step, sizes[dim], sizes=sizes)
        return self.with_dim(dim, (*plain(count), *inner), stored)

    def gather(self, dim: int, index: View, wraps: bool) -> Indexed:
        runs = self.dims[dim]
        run = Run(index.shape[0], stored_size(runs), False, Index(index, wraps, runs))
        return self.with_dim(dim, (run,))

    def spread(self, dim: int) -> Indexed:
        """The same value, with this dimension stored in full."""
        runs, sizes = self.dims[dim], list(self.stored.shape)
        if is_plain(runs):
            return self
        sizes[dim] = size_of_runs(runs)
        stored = self.stored.then(_spread, dim, runs, sizes=sizes)
        return self.with_dim(dim, plain(sizes[dim]), stored)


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


def match_repeat(given: Node | View) -> Indexed:
    """See through repeats, and through the casts and scalar factors that follow them."""
    return _follow(given, lambda node: _viewed(node) or _mapped(node))


def match_gathered(given: Node, allowed: Callable[[Node], bool] = lambda _: True) -> Indexed:
    """See through repeats, and through the gathers that are allowed."""

    def behind(node: Node) -> Node | None:
        gather = match_gather(node)
        return gather.source if gather and allowed(node) else _viewed(node)

    return _follow(given, behind)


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


def _mapped(node: Node) -> Node | None:
    if calls(node, CASTS) and fake_value(node).device == fake_value(operand(node)).device:
        return operand(node)
    scaling = match_scalar_factor(node)
    return scaling[0] if scaling else None


def _follow(given: Node | View, behind: Callable[[Node], Node | None]) -> Indexed:
    view = given if isinstance(given, View) else View(given)
    path = [view.source]
    while (earlier := behind(path[-1])) is not None and rank(earlier) > 0:
        path.append(earlier)
    found: Indexed | None = None
    for node in reversed(path):
        found = found and _through(found, node)
        if found is None or found.is_plain or is_empty(node):
            found = Indexed.of(View(node))
    for step in view.steps:
        assert step.op in (aten.permute.default, aten.reshape.default)
        is_permute = step.op is aten.permute.default
        found = found and (
            found.permute(*step.arguments) if is_permute else found.reshape(step.shape)
        )
    return found or Indexed.of(view)


def _through(found: Indexed, node: Node) -> Indexed | None:
    """What ``node`` makes of ``found``, or None if the runs cannot say."""
    if calls(node, COPIES):
        return found
    if calls(node, RESHAPES):
        return found.reshape(shape(node))
    if order := permutation(node):
        return found.permute(order)
    if calls(node, _REPEATS | _JOINS):
        return _repeated(found, node)
    if calls(node, SLICES) or node.target is operator.getitem:
        return _sliced(found, node)
    if calls(node, CASTS):
        return found._replace(stored=found.stored.then(aten.to.dtype, fake_value(node).dtype))
    if scaling := match_scalar_factor(node):
        op = operator.truediv if scaling[1].divides else operator.mul
        return found._replace(stored=found.stored.then(op, scaling[1].factor))

    gather = match_gather(node)
    assert gather is not None
    return found.gather(*gather[1:])._replace(gathers=(*found.gathers, node))


def _repeated(found: Indexed, node: Node) -> Indexed | None:
    named, dims = arguments(node), list(found.dims)
    if node.target is aten.expand.default:
        return found.expand(shape(node))
    if node.target in _TILES:
        counts = [size_of(count) for count in node.args[1]]  # type: ignore[union-attr]
        counts = [1] * (rank(node) - len(counts)) + counts
        dims = [*[()] * (rank(node) - len(dims)), *dims]
        return found.with_dims([(*copies(count), *runs) for count, runs in zip(counts, dims)])
    if named["dim"] is None:
        return None
    dim = named["dim"] % rank(node)
    if node.target is aten.stack.default:
        return found.with_dims([*dims[:dim], copies(len(named["tensors"])), *dims[dim:]])
    if node.target is aten.cat.default:
        return found.with_dim(dim, (*copies(len(named["tensors"])), *dims[dim]))
    return found.with_dim(dim, (*dims[dim], *copies(size_of(named["repeats"]))))


def _sliced(found: Indexed, node: Node) -> Indexed | None:
    call = operand(node) if node.target is operator.getitem else node
    named: dict[str, Any] = arguments(call)
    dim, drops = named["dim"] % len(found.dims), rank(node) < len(found.dims)
    runs = found.dims[dim]
    if same_sizes(shape(node), shape(operand(call))):
        return found
    if call is node and is_plain(runs):
        dims = [*found.dims[:dim], *([] if drops else [plain(shape(node)[dim])])]
        dims += found.dims[dim + 1 :]
        sizes = [stored_size(runs) for runs in dims]
        stored = found.stored.then(node.target, *list(named.values())[1:], sizes=sizes)
        return found.with_dims(dims, stored)

    if call is node:
        start = size_of(named.get("start", named.get("index")) or 0)
    else:
        before = fake_value(call)[: node.args[1]]
        start = len(before) if drops else sum(piece.shape[dim] for piece in before)
    if named.get("step", 1) != 1 or not isinstance(start, Size) or not provably(start >= 0):
        return None
    piece = found.narrow(dim, start, 1 if drops else shape(node)[dim])
    return piece and piece.reshape(shape(node))
