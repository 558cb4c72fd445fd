"""Products of products, as one list of factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from ragged_compile.aten import CASTS, COPIES, RESHAPES
from ragged_compile.ops.chain import MULTI_DOT
from ragged_compile.rewrite import Editor, Refusal, Size, arguments, provably
from ragged_compile.rewrite.effects import written_by
from ragged_compile.rewrite.match import (
    calls,
    data_users,
    fake_value,
    is_one,
    name_of,
    nodes_in,
    operand,
    permutation,
    same_sizes,
    shape,
)
from ragged_compile.rewrite.match.lazy_view import View
from ragged_compile.rewrite.match.products import (
    Epilogue,
    Scale,
    broadcast,
    match_product,
    match_scalar_factor,
)
from ragged_compile.rewrite.replace import is_lossless

aten = torch.ops.aten

Shape = tuple[Size, ...]

_MULTI_DOTS = (aten.linalg_multi_dot.default, MULTI_DOT)


@dataclass(frozen=True)
class Chain:
    """A value that is a reshape of ``scales * (factors[0] @ factors[1] @ ...).expand(shape)``.

    A vector is a matrix of one row or one column here, so each factor has two dimensions or more.
    """

    factors: tuple[View, ...]
    shape: Shape
    scales: tuple[Scale, ...] = ()
    # The calls that it stands for, each with the shapes that it multiplies. The outermost is last.
    written: tuple[tuple[Node, tuple[Shape, ...]], ...] = ()
    is_shared: bool = False  # whether something else reads a value on the way from that call
    barrier: str = ""  # why no later product may take it apart

    def reshape(self, sizes: Sequence[Size]) -> Chain | None:
        sizes, old = tuple(sizes), self.shape
        if len(sizes) < 2 or not provably(sizes[-1] == old[-1]):
            return None
        if same_sizes(_padded(sizes, len(old)), _padded(old, len(sizes))):
            return replace(self, shape=sizes)
        first, *rest = self.factors
        if self._has_rows_of_first():
            first = first.reshape([*sizes[:-1], first.shape[-1]])
            return replace(self, factors=(first, *rest), shape=sizes)
        batched = [factor for factor in self.factors if _is_batched(factor)]
        if not provably(sizes[-2] == old[-2]) or not all(
            provably(math.prod(factor.shape[:-2]) == math.prod(old[:-2])) for factor in batched
        ):
            return None
        factors = (
            f.reshape([*sizes[:-2], *f.shape[-2:]]) if _is_batched(f) else f for f in self.factors
        )
        return replace(self, factors=tuple(factors), shape=sizes)

    def permute(self, order: Sequence[int]) -> Chain | None:
        *batch, rows, columns = order
        last, sizes = len(order) - 1, tuple(self.shape[dim] for dim in order)

        def permuted(factor: View, order: Sequence[int]) -> View:
            return factor.reshape(_padded(factor.shape, len(order))[-len(order) :]).permute(order)

        if {rows, columns} == {last - 1, last}:
            factors = self.factors
            if batch != sorted(batch):
                within = [*batch, last - 1, last]
                factors = tuple(permuted(f, within) if _is_batched(f) else f for f in factors)
            if rows == last:
                factors = tuple(factor.transpose() for factor in reversed(factors))
            return replace(self, factors=factors, shape=sizes)
        if columns != last or not self._has_rows_of_first():
            return None
        first, *rest = self.factors
        return replace(self, factors=(permuted(first, order), *rest), shape=sizes)

    def _has_rows_of_first(self) -> bool:
        """Whether each row is one row of the first factor, times the same matrices."""
        first, *rest = self.factors
        rows = provably(math.prod(first.shape[:-1]) == math.prod(self.shape[:-1]))
        return rows and not any(map(_is_batched, rest))


def _padded(sizes: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(sizes)) + sizes


def _is_batched(factor: View) -> bool:
    return not all(map(is_one, factor.shape[:-2]))


def _match_operands(node: Node) -> tuple[list[View], Epilogue] | None:
    """What a call multiplies, as matrices."""
    if calls(node, _MULTI_DOTS):
        (tensors,) = arguments(node).values()
        views, epilogue = [View(tensor) for tensor in tensors], Epilogue()
    elif product := match_product(node):
        views, epilogue = [product.left, product.right], product.epilogue
    else:
        return None
    if any(fake_value(view.source).dtype != fake_value(node).dtype for view in views):
        return None
    if len(views[0].shape) == 1:
        views[0] = views[0].reshape([1, *views[0].shape])
    if len(views[-1].shape) == 1:
        views[-1] = views[-1].reshape([*views[-1].shape, 1])
    return views, epilogue


def _is_read_twice(node: Node) -> bool:
    return nodes_in([(user.args, user.kwargs) for user in data_users(node)]).count(node) > 1


class Chains:
    """The longest chain that ends at each product of a graph, short of products that are shared."""

    def __init__(self, editor: Editor) -> None:
        self.ending_at: dict[Node, tuple[Chain, Epilogue]] = {}
        self._effects = editor.effects
        self._values: dict[Node, Chain] = {}
        for node in editor.graph.nodes:
            chain = self._of_product(node) or self._of_view(node)
            if chain is None:
                continue
            if not self._effects.is_stable(node):
                chain = replace(chain, barrier="a product in the chain is edited in place")
            self._values[node] = replace(chain, is_shared=chain.is_shared or _is_read_twice(node))

    def behind(self, factor: View, user: Node) -> Chain | None:
        """The chain that gives a factor of ``user``. Refuses if the two must stay apart."""
        chain = self._values.get(factor.source)
        if chain is None:
            return None
        inner = chain.written[-1][0]
        if chain.barrier:
            raise Refusal(chain.barrier)
        if inner.meta["autocast"] != user.meta["autocast"]:
            raise Refusal("the chain crosses an autocast boundary")
        if fake_value(inner).dtype != fake_value(user).dtype:
            raise Refusal(f"a product in the chain is cast to {fake_value(user).dtype}")
        for read in (earlier.source for earlier in chain.factors):
            if write := self._effects.write_between(read, inner, user):
                raise Refusal(f"{write.name} edits {name_of(read)} in place on the way")

        found: Chain | None = chain
        sizes = shape(factor.source)
        for step in factor.steps:
            if step.op is aten.permute.default:
                found = found and found.reshape(sizes)
                found = found and found.permute(*step.arguments)
            sizes = step.shape
        found = found and found.reshape(sizes)
        if found is None and any(map(is_one, chain.shape[-2:])):
            raise Refusal("a vector in the middle of the chain changes from column to row, or back")
        return found

    def _of_product(self, node: Node) -> Chain | None:
        if (operands := _match_operands(node)) is None:
            return None
        views, epilogue = operands
        parts = [self._private_chain(view, node) or Chain((view,), view.shape) for view in views]
        shapes = tuple(view.shape for view in views)
        chain = Chain(
            tuple(factor for part in parts for factor in part.factors),
            (*broadcast(*(sizes[:-2] for sizes in shapes)), shapes[0][-2], shapes[-1][-1]),
            tuple(scale for part in parts for scale in part.scales),
            (*(call for part in parts for call in part.written), (node, shapes)),
        )
        self.ending_at[node] = (chain, epilogue)
        if epilogue.addend is not None:
            return None
        if epilogue.alpha != 1:
            chain = replace(chain, scales=(*chain.scales, Scale(epilogue.alpha)))
        return chain.permute(epilogue.order) if epilogue.order else chain

    def _private_chain(self, factor: View, user: Node) -> Chain | None:
        try:
            chain = self.behind(factor, user)
        except Refusal:
            return None
        return None if chain is None or chain.is_shared else chain

    def _of_view(self, node: Node) -> Chain | None:
        if not any(read in self._values for read in node.all_input_nodes):
            return None
        scaling = match_scalar_factor(node)
        source = scaling[0] if scaling else next(iter(node.args), None)
        chain = self._values.get(source) if isinstance(source, Node) else None
        if chain is None or calls(node, COPIES | RESHAPES) or source in written_by(node):
            return chain
        if scaling or calls(node, CASTS):
            made, now = fake_value(chain.written[-1][0]), fake_value(node)
            is_kept = is_lossless(made.dtype, now.dtype) and made.device == now.device
            if not is_kept or made.is_floating_point() != now.is_floating_point():
                return replace(chain, barrier=f"a product in the chain is cast to {now.dtype}")
            return replace(chain, scales=(*chain.scales, scaling[1])) if scaling else chain
        order = permutation(node)
        if not (order or calls(node, (aten.expand.default,))):
            return None
        if (chain := chain.reshape(shape(operand(node)))) is None:
            return None
        if order:
            return chain.permute(order)
        keeps_matrices = same_sizes(shape(node)[-2:], chain.shape[-2:])
        return replace(chain, shape=shape(node)) if keeps_matrices else None
