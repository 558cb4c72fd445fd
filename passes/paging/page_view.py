"""The views between a read of pages and attention, as strides into the table and into a page."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from ragged_compile.ops.paged import KEEP, READ, PagedOperand, PageView
from ragged_compile.rewrite import Refusal, provably
from ragged_compile.rewrite.match import fake_value, is_empty, op_name, operand, rank, shape
from ragged_compile.rewrite.match.grouped_attention import (
    TILED_HEADS,
    Groups,
    in_four_dims,
    is_grouped,
)
from ragged_compile.rewrite.match.index_map import (
    Factors,
    IndexMap,
    copies,
    full_size,
    is_copies,
    match_repeat,
    merged,
    path_to,
    plain,
)
from ragged_compile.rewrite.match.lazy_view import View
from ragged_compile.rewrite.match.products import Scale, match_scalar_factor
from ragged_compile.rewrite.replace import is_lossless

# The two bases of the index map, by their place in its strides and offsets.
_TABLE, _PAGE = 0, 1


def is_from_pages(node: Node) -> bool:
    """Whether the node is a read of pages, or a view, repeat, cast or multiple of one."""
    return path_to(node)[0].target is READ


def match_pages(given: Node, node: Node) -> tuple[PagedOperand, list[Scale]]:
    """The keys or values of the call ``node`` as it finds them in pages, and their scales."""
    read, *steps = path_to(given)
    stored = fake_value(read).dtype
    for step in steps:
        dtype = fake_value(step).dtype
        # A cast to a wider dtype changes nothing, if it is undone before attention.
        if dtype != stored and (step is given or not is_lossless(stored, dtype)):
            raise Refusal(
                f"the cache is copied to a dense tensor to be cast from {stored} to {dtype}",
                "Store it in the dtype that attention uses.",
            )
    scales = [scaling[1] for scaling in map(match_scalar_factor, steps) if scaling]
    if scales and stored == torch.float16:
        raise Refusal("in float16 a scale can overflow when it is moved off the cache")

    found = _map_of_read(read)
    for step in steps:
        if is_empty(step) or (following := found.through(step)) is None:
            raise Refusal(f"cannot follow this {op_name(step)} of the cache into its pages")
        found = following
    if len(found.dims) == rank(node) == 4:
        # The kernel checks that these heads divide the query's, which torch may not have recorded.
        found = found.with_dim(0, found.dims[0] or copies(shape(node)[0]))
    else:
        found = in_four_dims(found, node, Groups.of(node))
    return PagedOperand._make([*read.args, _as_page_view(found)]), scales


def _map_of_read(read: Node) -> IndexMap:
    *sizes, heads, width = shape(read)
    dims = [plain(size, (math.prod(sizes[dim + 1 :]), 0)) for dim, size in enumerate(sizes)]
    if (table := operand(read, 2)).target is KEEP:
        # A PagedCache that is stacked with itself repeats its table, before anything is read.
        repeats = match_repeat(operand(table, 1)).dims
        dims = [repeat if is_copies(repeat) else dim for repeat, dim in zip(repeats, dims)]
    page = (plain(heads, (0, width)), plain(width, (0, 1)))
    return IndexMap(View(read), (*dims, *page), offsets=(0, 0))


def _as_page_view(found: IndexMap) -> PageView:
    sequences, heads, keys, width = found.dims
    entries = merged((*sequences, *keys))
    if not is_grouped(heads):
        raise Refusal(*TILED_HEADS)
    if _moves_in(_PAGE, entries) or _moves_in(_TABLE, (*heads, *width)):
        raise Refusal(
            "attention takes its heads, length or width from other dimensions than the cache has",
            "Give from_dense the length_dim and heads_dim of this past.",
        )
    # The kernel makes the copies of the heads itself.
    stored_heads = [factor for factor in heads if factor.is_plain]
    if len(stored_heads) > 1 or not all(provably(step == 1) for step in _strides(_PAGE, width)):
        raise Refusal("the heads are not evenly spaced runs of a page")
    return PageView(
        page_offset=found.offsets[_PAGE],
        heads=full_size(stored_heads),
        head_stride=stored_heads[0].strides[_PAGE] if stored_heads else full_size(width),
        width=full_size(width),
        key_count=full_size(keys),
        table_offset=found.offsets[_TABLE],
        sizes=[factor.size for factor in entries],
        strides=_strides(_TABLE, entries),
    )


def _strides(base: int, factors: Factors) -> list[int]:
    return [factor.strides[base] if factor.is_plain else 0 for factor in factors]


def _moves_in(base: int, factors: Factors) -> bool:
    return not all(provably(stride == 0) for stride in _strides(base, factors))
