"""The order of a chain of matrix products that takes the fewest multiplications."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sympy
import torch

from ragged_compile._torch.graphs import real_tensors

T = TypeVar("T")

# Step (first, split, last) multiplies the product of factors first..split by that of split+1..last.
# Each step comes after those that it needs.
Plan = tuple[tuple[int, int, int], ...]
Shapes = Sequence[Sequence[Any]]

# From this many factors on, the search is quicker in tensors than in Python.
_VECTORIZED_FROM = 40
# The symbolic search gives up on a part of a chain with more orders than this in contention.
_MOST_CONTENDERS = 8


def follow(plan: Plan, factors: Sequence[T], multiply: Callable[[T, T], T]) -> T:
    products = dict(enumerate(factors))  # by their first factor
    for first, split, _ in plan:
        products[first] = multiply(products[first], products.pop(split + 1))
    return products[0]


def span_weights(shapes: Shapes) -> list[list[Any]]:
    """``[first][last]`` is that product's size, and its last step's cost per inner entry."""
    weights = []
    for first, (*batch, rows, _) in enumerate(shapes):
        weights.append([0] * first)
        count = math.prod(batch)
        for *more, _, columns in shapes[first:]:
            if more:
                pairs = zip(_padded(batch, len(more)), _padded(more, len(batch)))
                batch = [new if old == 1 else old for old, new in pairs]
                count = math.prod(batch)
            weights[first].append(count * rows * columns)
    return weights


def _padded(batch: list[Any], rank: int) -> list[Any]:
    return [1] * (rank - len(batch)) + batch


def cost_of(plan: Plan, shapes: Shapes) -> Any:
    weights = span_weights(shapes)
    return sum(weights[first][last] * shapes[split][-1] for first, split, last in plan)


def as_polynomials(groups: Sequence[Shapes]) -> list[Shapes]:
    """Sympy sizes as polynomials in how far each symbol is above 2, its least value in a graph."""
    sizes = list({size: None for shapes in groups for shape in shapes for size in shape})
    if all(size.is_Integer for size in sizes):
        found = [int(size) for size in sizes]
    else:
        ring, found = sympy.sring(sizes)
        shifts = [(symbol, symbol + 2) for symbol in ring.gens]
        found = [size.compose(shifts) for size in found]
    converted = dict(zip(sizes, found))
    return [[tuple(map(converted.get, shape)) for shape in shapes] for shapes in groups]


def is_never_more(cost: Any, other: Any) -> bool:
    """Whether the coefficients show that one polynomial cost never exceeds another."""
    excess = other - cost
    return excess >= 0 if isinstance(excess, int) else all(c >= 0 for c in excess.coeffs())


def contenders(shapes: Shapes) -> list[Plan]:
    """The orders that may be cheapest for some sizes, or none if there are too many of them."""
    weights, count = span_weights(shapes), len(shapes)
    best: dict[tuple[int, int], list[tuple[Any, Plan]]] = {(n, n): [(0, ())] for n in range(count)}
    for first in reversed(range(count)):
        for last in range(first + 1, count):
            kept: list[tuple[Any, Plan]] = []
            for split in reversed(range(first, last)):
                join = weights[first][last] * shapes[split][-1]
                for left, right in itertools.product(best[first, split], best[split + 1, last]):
                    cost = left[0] + right[0] + join
                    if not any(is_never_more(other, cost) for other, _ in kept):
                        kept = [other for other in kept if not is_never_more(cost, other[0])]
                        kept.append((cost, (*left[1], *right[1], (first, split, last))))
            if len(kept) > _MOST_CONTENDERS:
                return []
            best[first, last] = kept
    return [plan for _, plan in best[0, count - 1]]


@functools.lru_cache(maxsize=1024)
def cheapest_plan(shapes: tuple[tuple[int, ...], ...]) -> Plan:
    """Among orders that cost the same, the one that goes most from left to right."""
    search = _search if len(shapes) < _VECTORIZED_FROM else _search_in_tensors
    splits = search(span_weights(shapes), [shape[-1] for shape in shapes])
    steps, pending = [], [(0, len(shapes) - 1)]
    while pending:
        first, last = pending.pop()
        if first < last:
            split = splits[first][last]
            steps.append((first, split, last))
            pending += [(first, split), (split + 1, last)]
    return tuple(reversed(steps))


def _search(weights: list[list[int]], inner: list[int]) -> list[list[int]]:
    count = len(inner)
    costs = [[0] * count for _ in inner]
    splits = [[0] * count for _ in inner]
    for first in reversed(range(count)):
        for last in range(first + 1, count):
            costs[first][last], back = min(
                (costs[first][k] + costs[k + 1][last] + weights[first][last] * inner[k], -k)
                for k in range(first, last)
            )
            splits[first][last] = -back
    return splits


def _search_in_tensors(weights: list[list[int]], inner: list[int]) -> list[list[int]]:
    """`_search`, for all the spans of one length at a time."""
    count = len(inner)
    with real_tensors():
        sizes = torch.tensor(weights, dtype=torch.float64, device="cpu")
        widths = sizes.new_tensor(inner)
        costs, splits = torch.zeros_like(sizes), torch.zeros_like(sizes, dtype=torch.int64)
        for length in range(1, count):
            # Row `first` and column `split - first` of each of these.
            spans = (count - length, length)
            left = costs.as_strided(spans, (count + 1, 1))
            right = costs.as_strided(spans, (count + 1, count), count + length)
            joins = sizes.diagonal(length)[:, None] * widths.as_strided(spans, (1, 1))
            cheapest, back = (left + right + joins).flip(1).min(1)
            costs.diagonal(length).copy_(cheapest)
            splits.diagonal(length).copy_(torch.arange(length - 1, count - 1, device="cpu") - back)
        return splits.tolist()
