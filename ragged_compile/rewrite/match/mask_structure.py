"""What the graph proves about a bool mask: which distances from query to key it allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ragged_compile._torch.graphs import arguments
from ragged_compile._torch.shapes import Size, provably
from ragged_compile.aten import COPIES, RESHAPES, overloads

from . import calls, fake_value, fill_value, is_one, is_tensor, operand, rank, same_sizes, shape

aten = torch.ops.aten

NEGATIONS = frozenset(overloads("bitwise_not logical_not"))
_ANDS = frozenset(overloads("__and__.Tensor bitwise_and.Tensor logical_and"))
_ORS = frozenset(overloads("__or__.Tensor bitwise_or.Tensor logical_or"))
_ONES = frozenset(overloads("ones new_ones ones_like"))
_ARANGES = frozenset(overloads("arange arange.start"))
_SIGNS: dict[Any, int] = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
# Each as ``sign * (left - right) <= limit``, which holds for integers.
_COMPARISONS = {
    op: bound
    for name, bound in {"le": (1, 0), "lt": (1, -1), "ge": (-1, 0), "gt": (-1, -1)}.items()
    for op in overloads(f"{name}.Tensor {name}.Scalar")
}


class Term(NamedTuple):
    """A mask, or its negation."""

    mask: Any
    negated: bool


class Structure(NamedTuple):
    """The mask is ``lowest <= key - query <= highest``, and each of ``rest``."""

    lowest: float = -math.inf
    highest: float = math.inf
    rest: tuple[Term, ...] = ()

    def __and__(self, other: Structure) -> Structure:
        lowest, highest = max(self.lowest, other.lowest), min(self.highest, other.highest)
        return Structure(lowest, highest, self.rest + other.rest)


class _Affine(NamedTuple):
    """``query * (the query's index) + key * (the key's index) + constant``"""

    query: int = 0
    key: int = 0
    constant: int = 0

    def plus(self, other: _Affine, sign: int) -> _Affine:
        return _Affine(*(own + sign * given for own, given in zip(self, other)))


class MaskProver(NamedTuple):
    """For masks that broadcast to ``[..., queries, keys]``."""

    writes: Callable[[Node], object]  # those to a value's memory
    queries: Size
    keys: Size
    places: Node | None = None  # of the queries, if distances are between these and not indices

    def structure(self, node: Node, negated: bool = False) -> Structure:
        return self._proven(node, negated) or Structure(rest=(Term(node, negated),))

    def with_places(self, terms: Sequence[Term]) -> MaskProver:
        """One that measures by the positions that these masks compare, if they compare any."""
        for mask, _ in terms:
            if calls(mask, _COMPARISONS) and all(map(is_tensor, mask.args)):
                for query, key in (mask.args, mask.args[::-1]):
                    if fake_value(query).dtype == torch.int64 and self._are_one_row(query, key):
                        return self._replace(places=query)
        return self

    def labels_of(self, term: Term) -> Node | None:
        """Each query's label, if the mask is ``labels[query] == labels[key]`` for every head."""
        mask, sides = term.mask, term.mask.args
        if term.negated or not calls(mask, (aten.eq.Tensor,)) or not all(map(is_tensor, sides)):
            return None
        if any(map(self.writes, (mask, *sides))) or fake_value(sides[0]).dtype != torch.int64:
            return None
        pairs = (sides, sides[::-1])
        return next((query for query, key in pairs if self._are_one_row(query, key)), None)

    def _are_one_row(self, query: Node, key: Node) -> bool:
        """Whether one tensor ``[batch, length]`` lies along the queries and along the keys."""
        sizes = [(1,) * (4 - rank(side)) + tuple(shape(side)) for side in (query, key)]
        wanted = (sizes[0][0], 1, self.queries, 1), (sizes[0][0], 1, 1, self.keys)
        by_index = self._replace(places=None)
        return all(map(same_sizes, sizes, wanted)) and by_index._is_same_in_order(query, key)

    def _is_same_in_order(self, first: Any, second: Any) -> bool:
        """Whether two tensors have the same elements, apart from dimensions of size 1."""
        first, second = _before_unsqueezing(first), _before_unsqueezing(second)
        if self.writes(first) or self.writes(second):
            return False
        if calls(first, (aten.index.Tensor,)) and calls(second, (aten.index.Tensor,)):
            (source, ours), (other, theirs) = first.args, second.args
            is_alike = source is other and not self.writes(source) and len(ours) == len(theirs) == 2
            counts = [self._affine(ours[-1]), self._affine(theirs[-1])]
            is_counted = counts == [_Affine(query=1), _Affine(key=1)]
            by_sequence = ours[0] is not None and all(map(is_one, shape(ours[0])[-2:]))
            return is_alike and is_counted and ours[0] is theirs[0] and by_sequence
        return first is second

    def _proven(self, node: Node, negated: bool) -> Structure | None:
        sources = list(filter(is_tensor, node.all_input_nodes))
        if any(self.writes(given) for given in (node, *sources)):
            return None
        if calls(node, _COMPARISONS):
            return self._comparison(node, negated)
        if _is_all_true(node):
            return None if negated else Structure()
        if any(fake_value(given).dtype != torch.bool for given in sources):
            return None
        if calls(node, NEGATIONS):
            return self.structure(operand(node), not negated)
        if calls(node, _ORS if negated else _ANDS):
            first, second = (self.structure(operand(node, side), negated) for side in (0, 1))
            return first & second
        if _only_broadcasts(node):
            return self.structure(operand(node), negated)
        if calls(node, (aten.tril.default, aten.triu.default)) and self.places is None:
            return self._triangle(node, negated)
        return None

    def _triangle(self, node: Node, negated: bool) -> Structure | None:
        diagonal, whole = arguments(node)["diagonal"], self.structure(operand(node))
        if isinstance(diagonal, Node) or not same_sizes(
            shape(node)[-2:], (self.queries, self.keys)
        ):
            return None
        is_lower = node.target is aten.tril.default
        if not negated:
            return whole & (Structure(highest=diagonal) if is_lower else Structure(lowest=diagonal))
        if whole != Structure():
            return None
        return Structure(lowest=diagonal + 1) if is_lower else Structure(highest=diagonal - 1)

    def _comparison(self, node: Node, negated: bool) -> Structure | None:
        (sign, limit), (left, right) = _COMPARISONS[node.target], node.args
        if negated:
            sign, limit = -sign, -limit - 1
        # |x| <= c is x <= c and -x <= c.
        is_absolute = calls(left, (aten.abs.default,)) and sign == 1
        varying = self._affine(operand(left) if is_absolute else left)  # type: ignore[arg-type]
        bound = self._affine(right)
        if varying is None or bound is None:
            return None
        result = Structure()
        for side in (sign, -sign) if is_absolute else (sign,):
            query, key, constant = _Affine().plus(varying, side).plus(bound, -sign)
            if (query, key) not in ((-1, 1), (1, -1)):
                return None
            most = limit - constant
            result &= Structure(highest=most) if key == 1 else Structure(lowest=-most)
        return result

    def _affine(self, given: Any) -> _Affine | None:
        if not is_tensor(given):
            return _Affine(constant=given) if type(given) is int else None
        if self.places is not None and given is self.places:
            return _Affine(query=1)
        if self.places is not None and self._are_one_row(self.places, given):
            return _Affine(key=1)
        start = self._first_of_range(given) if self.places is None else None
        wide = [dim for dim in range(-rank(given), 0) if not is_one(shape(given)[dim])]
        if start is not None and wide == [-1] and provably(shape(given)[-1] == self.keys):
            return _Affine(key=1, constant=start)
        if start is not None and wide == [-2] and provably(shape(given)[-2] == self.queries):
            return _Affine(query=1, constant=start)
        if fake_value(given).dtype != torch.int64 or self.writes(given):
            return None
        if calls(given, _SIGNS) and arguments(given)["alpha"] == 1:
            first, second = map(self._affine, given.args[:2])
            return first and second and first.plus(second, _SIGNS[given.target])
        return self._affine(operand(given)) if _only_broadcasts(given) else None

    def _first_of_range(self, node: Node) -> int | None:
        """If the elements count up by one, where they start."""
        if fake_value(node).dtype != torch.int64 or self.writes(node):
            return None
        if calls(node, RESHAPES | COPIES):
            return self._first_of_range(operand(node))
        if calls(node, _SIGNS) and type(step := node.args[1]) is int:
            start, alpha = self._first_of_range(operand(node)), arguments(node)["alpha"]
            return None if start is None or alpha != 1 else start + _SIGNS[node.target] * step
        start = arguments(node).get("start", 0) if calls(node, _ARANGES) else None
        return start if type(start) is int else None


def _before_unsqueezing(node: Node) -> Any:
    while calls(node, (aten.unsqueeze.default,)):
        node = operand(node)
    return node


def _is_all_true(node: Node) -> bool:
    return calls(node, _ONES) or bool(fill_value(node))


def _only_broadcasts(node: Node) -> bool:
    """Whether the operand broadcasts to the same values as the node."""
    if not calls(node, RESHAPES):
        return calls(node, COPIES | {aten.expand.default})
    own, given = shape(node), shape(operand(node))
    return same_sizes((1,) * (len(own) - len(given)) + given, own)
