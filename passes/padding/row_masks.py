"""Compute a selector's rows in the graph, as a bool tensor of shape ``[batch, length]``."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ragged_compile.aten.rowwise import is_pointwise
from ragged_compile.rewrite import Editor, provably
from ragged_compile.rewrite.effects import is_random
from ragged_compile.rewrite.match import fake_value, is_tensor, operand, rank, shape

from .layouts import ONE, Grid, sizes
from .pack_ops import reshape, rows_first, spread
from .selectors import IndexedRows, Loop, MaskedRows, VisibleKeys
from .shifts import Sources
from .thresholds import STRONG, thresholds
from .variation import Variation

aten = torch.ops.aten


class KeysInRegion(NamedTuple):
    """What attention calls whose keys are packed have in common."""

    keys: VisibleKeys
    holds_queries: bool  # whether their queries are among the same rows
    queries: sympy.Expr
    causal: bool
    window: int | None


class Masking(NamedTuple):
    """A mask and biases, as nodes or as traced tensors, with a bound on the scores if need be."""

    mask: Any
    biases: list[Any]
    bound: Any


def over_heads(scores: Tensor, attention_rank: int) -> Tensor:
    """A mask or bias as ``[batch, heads, queries, keys]``, any of which may be 1."""
    scores = scores[(None,) * (attention_rank - scores.dim())]
    return scores if attention_rank == 4 else scores[:, None]


def _score_offsets(keys: VisibleKeys, masking: Masking) -> Tensor:
    """What the mask and the biases add to the scores."""
    terms = [over_heads(bias.detach(), keys.rank) for bias in masking.biases]
    if masking.mask is None:
        return functools.reduce(operator.add, terms)
    added = functools.reduce(operator.add, terms).float() if terms else 0.0
    # Any fill this low hides a key, and this one fits float32.
    fill = keys.fill if keys.fill == -math.inf else max(keys.fill, -1e30)
    return torch.where(over_heads(masking.mask, keys.rank), added, fill)


def _may_see(keys: VisibleKeys, masking: Masking) -> Tensor:
    """``[batch, heads, queries, keys]``, any of which may be 1"""
    if not masking.biases and keys.fill <= STRONG.hidden:
        return over_heads(masking.mask, keys.rank)
    return ~(_score_offsets(keys, masking) <= thresholds(masking.bound).hidden)


class RowMasks:
    def __init__(self, editor: Editor, variation: Variation) -> None:
        self.editor, self.variation = editor, variation

    def without_repeats(self, mask: Node) -> Node:
        """Cut a mask or bias to size 1 wherever it does not vary, so that less is computed."""
        varying = self.variation.varying_dims(mask)
        repeats = [
            d for d, size in enumerate(shape(mask)) if d not in varying and provably(size > 1)
        ]
        return self._first_along(mask, [dim - rank(mask) for dim in repeats])

    def _first_along(self, node: Node, dims: list[int]) -> Node:
        """``dims`` count from the right. Operands are cut first, so the whole is never made."""
        editor = self.editor
        dims = [dim for dim in dims if -dim <= rank(node) and provably(shape(node)[dim] > 1)]
        if dims and self._can_be_made_again(node):
            if node.target is aten.expand.default:
                cut = [
                    1 if at - rank(node) in dims else size for at, size in enumerate(shape(node))
                ]
                return editor.emit(node.target, self._first_along(operand(node), dims), cut)
            args, kwargs = map_arg(
                (node.args, node.kwargs),
                lambda given: self._first_along(given, dims) if is_tensor(given) else given,
            )
            return editor.emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
        for dim in dims:
            node = editor.emit(aten.narrow.default, node, dim + rank(node), 0, 1)
        return node

    def _can_be_made_again(self, node: Node) -> bool:
        is_by_element = is_pointwise(node.target) or node.target is aten.expand.default
        is_unwritten = not any(map(self.editor.effects.writes, (node, *node.all_input_nodes)))
        is_in_this_mode = node.meta.get("autocast") == self.editor.autocast
        return is_by_element and is_unwritten and is_in_this_mode and not is_random(node)

    def union(self, masks: list[Node]) -> Node:
        return functools.reduce(functools.partial(self.editor.emit, aten.logical_or.default), masks)

    def at(self, position: Node, grid: Grid) -> Node:
        def mark(position: Tensor, length: int) -> Tensor:
            return position[:, None] == torch.arange(length, device=position.device)

        return self.editor.trace(mark, position, grid.length)

    def masked(self, rows: MaskedRows) -> Node:
        editor, layout = self.editor, rows.layout
        mask = editor.emit(aten.ne.Scalar, self.without_repeats(rows.mask), rows.unread)
        order = rows.order or (*[None] * (len(rows.shape) - rank(mask)), *range(rank(mask)))
        own = [ONE if dim is None else sizes(mask)[dim] for dim in order]
        placed = [dim for dim in order if dim is not None]
        unused = [dim for dim in range(rank(mask)) if dim not in placed]
        if summed := [dim for dim in unused if sizes(mask)[dim] != 1]:
            mask = editor.emit(aten.any.dims, mask, summed, True)
        if placed != sorted(placed):
            mask = editor.emit(aten.permute.default, mask, placed + unused)
        mask = reshape(editor, mask, own)
        whole = tuple(rows.shape[d] if d in layout.dims else size for d, size in enumerate(own))
        if whole != sizes(mask):
            mask = editor.emit(aten.expand.default, mask, list(whole))
        mask = rows_first(editor, mask, layout, whole)
        if within_row := list(range(len(layout.axes), rank(mask))):
            mask = editor.emit(aten.any.dims, mask, within_row)
        return reshape(editor, mask, layout.grid)

    def indexed(self, rows: IndexedRows) -> Node:
        """Run the indexing op on the rows' own numbers, to see which it takes."""
        editor, user, grid = self.editor, rows.user, rows.layout.grid
        op: Any = user.target
        whole, device = sizes(operand(user)), fake_value(user).device
        numbers = editor.emit(aten.arange.default, math.prod(grid), device=device)
        numbers = spread(editor, numbers, rows.layout, whole)
        numbers = editor.emit(aten.expand.default, numbers, list(whole))

        def mark(taken: Tensor, batch: int, length: int) -> Tensor:
            keep = taken.new_zeros(batch * length, dtype=torch.bool)
            return keep.index_put([taken.flatten()], keep.new_ones(())).view(batch, length)

        return editor.trace(mark, editor.emit(op, numbers, *user.args[1:], **user.kwargs), *grid)

    def shifted(self, sources: Sources, later: Node, grid: Grid) -> Node:
        """The rows that an op along the length reads for the rows ``later`` of its result."""

        def mark(later: Tensor, length: int, *inputs: Any) -> Tensor:
            old, new = (torch.arange(n, device=later.device) for n in (length, later.shape[1]))
            read = sources.function(old, new, *inputs)
            wanted = later[:, :, None] & (read >= 0) & (read < length)
            counts = later.new_zeros((later.shape[0], length), dtype=torch.int32)
            return (
                counts.index_add(1, read.clamp(0, length - 1).flatten(), wanted.flatten(1).int())
                > 0
            )

        return self.editor.trace(mark, later, grid.length, *sources.inputs)

    def stepped(self, loop: Loop, grid: Grid) -> Node:
        def mark(columns: list[Tensor], length: int) -> Tensor:
            steps = torch.arange(length, device=columns[0].device)
            hits = [
                column.t() & (steps == step.index % length)
                for column, step in zip(columns, loop.steps)
            ]
            return functools.reduce(operator.or_, hits)

        columns = [self.union([self.masked(rows) for rows in step.masks]) for step in loop.steps]
        return self.editor.trace(mark, columns, grid.length)

    def visible(self, keys: VisibleKeys, bound: Node | float | None, grid: Grid) -> Node:
        def mark(masking: Masking, batch: int, length: int) -> Tensor:
            return _may_see(keys, masking).any((1, 2)).expand(batch, length)

        return self.editor.trace(mark, self._masking(keys, bound), *grid)

    def with_keys_seen(self, keep: Node, keys: VisibleKeys, bound: Node | None) -> Node:
        """Add the keys that these queries see, as under a triangle, whose keys see no others.

        A sequence in which they do, as under a window, is kept whole.
        """

        def extend(keep: Tensor, masking: Masking) -> Tensor:
            sees = _may_see(keys, masking).any(1)
            keep = keep | (sees & keep[:, :, None]).any(1)
            return keep | ((sees & keep[:, :, None]).any(1) & ~keep).any(1, keepdim=True)

        return self.editor.trace(extend, keep, self._masking(keys, bound))

    def with_earlier_rows(self, keep: Node) -> Node:
        """Under a causal mask alone, a row reads every row before it."""

        def extend(keep: Tensor) -> Tensor:
            steps = torch.arange(keep.shape[1], device=keep.device)
            return steps <= torch.where(keep, steps, -1).amax(1, keepdim=True)

        return self.editor.trace(extend, keep)

    def with_fully_masked_sequences(
        self, keep: Node, call: KeysInRegion, bound: Node | None
    ) -> Node:
        """Keep the whole of each sequence in which a query sees no key, yet has finite scores.

        Its softmax spreads over the hidden keys.
        """
        keys, causal, window = call.keys, call.causal, call.window

        def extend(keep: Tensor, masking: Masking, queries: int) -> Tensor:
            offsets = _score_offsets(keys, masking)
            seen, finite = offsets > thresholds(masking.bound).seen, offsets > -math.inf
            if causal or window is not None:
                keys_at = torch.arange(keep.shape[1], device=keep.device)
                gap = torch.arange(queries, device=keep.device)[:, None] - keys_at
                near = gap.abs() <= (math.inf if window is None else window)
                near = near & (gap >= 0) if causal else near
                seen, finite = seen & near, finite & near
            blind = (finite.any(3) & ~seen.any(3)).any(1)
            return keep | (blind & keep if call.holds_queries else blind).any(1, keepdim=True)

        return self.editor.trace(extend, keep, self._masking(keys, bound), call.queries)

    def _masking(self, keys: VisibleKeys, bound: Node | float | None) -> Masking:
        mask = keys.mask and self.without_repeats(keys.mask)
        return Masking(mask, [self.without_repeats(bias) for bias in keys.biases], bound)
