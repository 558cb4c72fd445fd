"""Matrix products and scalar factors, whatever their spelling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.aten import MATMULS, overloads
from ragged_compile.aten.einsum import parse_einsum
from ragged_compile.rewrite import Size, arguments, provably
from ragged_compile.rewrite.match import (
    calls,
    constant_scalar,
    fake_value,
    is_one,
    is_tensor,
    operand,
    rank,
    same_sizes,
    shape,
)

from .lazy_view import View

aten = torch.ops.aten

MULTIPLICATIONS = frozenset(overloads("mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar"))
DIVISIONS = frozenset(
    overloads("div.Tensor div.Scalar divide.Tensor divide.Scalar true_divide.Tensor")
)
_WITH_VECTORS = frozenset(overloads("mv dot"))
_WITH_ADDEND = frozenset(overloads("addmm baddbmm addmv"))


class Epilogue(NamedTuple):
    """What a call does to its product. As an input of a replacement, it can be applied."""

    addend: Any = None
    alpha: Any = 1
    beta: Any = 1
    order: tuple[int, ...] = ()

    def apply(self, product: Tensor) -> Tensor:
        product = weighted(product, self.alpha)
        if self.addend is not None:
            product = product + weighted(self.addend, self.beta)
        return product.permute(self.order) if self.order else product


def weighted(tensor: Tensor, weight: Any) -> Tensor:
    if isinstance(weight, int | float) and weight == 1:
        return tensor
    # A product of integers truncates its weights.
    is_whole = isinstance(weight, float) and not (tensor.is_floating_point() or tensor.is_complex())
    return tensor * (int(weight) if is_whole else weight)


def broadcast(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    """The shape that these broadcast to, given that they do."""
    result: list[Size] = [1] * max(map(len, shapes))
    for sizes in shapes:
        for dim in range(-len(sizes), 0):
            result[dim] = result[dim] if is_one(sizes[dim]) else sizes[dim]
    return tuple(result)


@dataclass(frozen=True)
class Product:
    """``(alpha * left @ right + beta * addend).permute(order)``"""

    left: View
    right: View
    addend: Node | None = None
    alpha: Any = 1
    beta: Any = 1
    order: tuple[int, ...] = ()  # empty when nothing is permuted

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.addend, self.alpha, self.beta, self.order)

    def matrices(self, node: Node) -> list[Size]:
        """The shape of ``left @ right`` in the call ``node``, when neither is a vector."""
        sizes = dict(zip(self.order or range(rank(node)), shape(node)))
        return [sizes[dim] for dim in sorted(sizes)]

    @property
    def has_vector(self) -> bool:
        return min(len(self.left.shape), len(self.right.shape)) < 2


def match_product(node: Node, *, in_order_of_left: bool = False) -> Product | None:
    """An einsum's dimensions go in the order of its result if they can be, or of its left."""
    if calls(node, MATMULS | _WITH_VECTORS):
        return Product(View(operand(node)), View(operand(node, 1)))
    if calls(node, _WITH_ADDEND):
        named = arguments(node)
        # With beta=0 the addend is not read, so a NaN in it goes nowhere.
        addend = None if named["beta"] == 0 else operand(node)
        left, right = View(operand(node, 1)), View(operand(node, 2))
        return Product(left, right, addend, named["alpha"], named["beta"])
    if calls(node, (aten.linear.default,)):
        data, weight, bias = arguments(node).values()
        return Product(View(data), View(weight).permute(range(rank(weight))[::-1]), bias)
    if calls(node, (aten.einsum.default,)):
        return _match_einsum(node, in_order_of_left)
    return None


def _match_einsum(node: Node, in_order_of_left: bool) -> Product | None:
    named = arguments(node)
    tensors = named["tensors"]
    # Under autocast the operands are rounded inside the call.
    if [fake_value(tensor).dtype for tensor in tensors] != [fake_value(node).dtype] * 2:
        return None
    einsum = parse_einsum(named["equation"], [rank(tensor) for tensor in tensors])
    if einsum.has_diagonal:
        return None
    result = list(einsum.result)
    sides = list(zip(einsum.operands, tensors))
    first, second = (set(labels) for labels, _ in sides)
    summed = (first | second) - set(result)
    unshared = [label for label in result if label in first ^ second]
    if len(summed) != 1 or not summed <= first & second or not unshared:
        return None

    (inner,), column = summed, unshared[-1]
    (left_labels, left), (right_labels, right) = sides if column in second else sides[::-1]
    outer = [label for label in result if label != column]
    if in_order_of_left or (outer and outer[-1] in right_labels):
        outer.sort(key=lambda label: left_labels.index(label) if label in left_labels else -1)
    if not outer or outer[-1] in right_labels:
        return None
    product = Product(
        _arranged(left, left_labels, [*outer, inner]),
        _arranged(right, right_labels, [*outer[:-1], inner, column]),
        order=() if result == [*outer, column] else tuple(map([*outer, column].index, result)),
    )
    # Unlike matmul, einsum also broadcasts the dimension that it sums.
    return product if provably(product.left.shape[-1] == product.right.shape[-2]) else None


def _arranged(node: Node, labels: Sequence[str], wanted: list[str]) -> View:
    sizes = dict(zip(labels, shape(node)))
    view = View(node).permute([labels.index(label) for label in wanted if label in sizes])
    return view.reshape([sizes.get(label, 1) for label in wanted])


class Scale(NamedTuple):
    """A multiplication or division by a number, a symbolic number or a tensor."""

    factor: Any
    divides: bool = False

    def apply(self, target: Any) -> Any:
        return target / self.factor if self.divides else target * self.factor


def scaled(tensor: Tensor, scales: Sequence[Scale]) -> Tensor:
    for scale in scales:
        tensor = scale.apply(tensor)
    return tensor


def match_scalings(node: Node) -> list[tuple[Node, Scale]]:
    """Each way of reading the node as a tensor and what scales it."""
    if calls(node, (aten.neg.default,)):
        return [(operand(node), Scale(-1))]
    if not calls(node, MULTIPLICATIONS | DIVISIONS) or not fake_value(node).is_floating_point():
        return []
    divides = node.target in DIVISIONS
    found = []
    for source, factor in [node.args] if divides else [node.args, node.args[::-1]]:
        known = constant_scalar(factor)
        if is_tensor(source) and not (divides and known == 0):
            found.append((source, Scale(factor if known is None else known, divides)))
    return found  # type: ignore[return-value]


def match_scalar_factor(node: Node) -> tuple[Node, Scale] | None:
    """A scaling by one number, which keeps the shape and dtype, and so commutes with views."""
    for source, scale in match_scalings(node):
        is_scalar = not is_tensor(scale.factor) or rank(scale.factor) == 0
        is_alike = fake_value(source).dtype == fake_value(node).dtype and rank(source) > 0
        if is_scalar and is_alike and same_sizes(shape(source), shape(node)):
            return source, scale
    return None
