"""A chain of matrix products is multiplied in the order that takes the fewest multiplications.

x @ (a @ b) -> (x @ a) @ b, when that is cheapest at every size that the graph accepts
x @ (a @ b) -> multi_dot([x, a, b]), which picks the order for each call, when it is not
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile.ops.chain import LONGEST_UNROLLED, MULTI_DOT
from ragged_compile.ops.chain_order import (
    Plan,
    as_polynomials,
    cheapest_plan,
    contenders,
    cost_of,
    follow,
    is_never_more,
)
from ragged_compile.rewrite import Editor, Refusal, Replacement, Size, apply, expression, hint
from ragged_compile.rewrite.match import fake_value, same_sizes
from ragged_compile.rewrite.match.lazy_view import View
from ragged_compile.rewrite.match.products import Epilogue, Scale, scaled

from .factors import Chain, Chains, Shape

_LONGEST_SPELLED_OUT = 8


def regroup_chains(editor: Editor) -> None:
    apply(editor, partial(_regroup, editor, Chains(editor), set()), backwards=True)


def _regroup(editor: Editor, chains: Chains, judged: set[Node], node: Node) -> Replacement | None:
    """x @ (a @ b) -> (x @ a) @ b"""
    if node in judged or node not in chains.ending_at:
        return None
    private, epilogue = chains.ending_at[node]
    judged.update(call for call, _ in private.written)
    chain = _with_shared_products(editor, chains, private, node)
    count = len(chain.factors)
    if len(chain.written) == 1 and chain is private:
        return None

    plan = None if count > LONGEST_UNROLLED else _plan_for_every_size(chain)
    if fake_value(node).dtype == torch.float16:
        raise Refusal("in float16 another order can overflow", "Use bfloat16, or call multi_dot.")
    if plan is None:
        order = "the order that is cheapest for each call"
    elif count > _LONGEST_SPELLED_OUT:
        order = "its cheapest order"
    else:
        names = [str(place + 1) for place in range(count)]
        order = f"the order {follow(plan, names, '({} {})'.format)[1:-1]}"
    sizes = list(map(math.prod, _hints([*(f.shape for f in chain.factors), chain.shape])))
    multiply = partial(_multiply, plan=plan, smallest=sizes.index(min(sizes)))
    inputs = (chain.factors, chain.scales, chain.shape, epilogue, fake_value(node).shape)
    return Replacement(multiply, inputs, f"a chain of {count} matrices is multiplied in {order}")


def _multiply(
    views: Sequence[View],
    scales: Sequence[Scale],
    matrices: Shape,
    epilogue: Epilogue,
    sizes: Sequence[Size],
    *,
    plan: Plan | None,
    smallest: int,
) -> Tensor:
    """The scales go on the factor at place ``smallest``, or past the last one, on the result."""

    def with_scales(tensor: Tensor, place: int) -> Tensor:
        return scaled(tensor, scales) if place == smallest else tensor

    factors = [with_scales(view.build(), place) for place, view in enumerate(views)]
    product = MULTI_DOT(factors) if plan is None else follow(plan, factors, torch.matmul)
    product = with_scales(product, len(factors))
    if not same_sizes(product.shape, matrices):
        product = product.expand(*[1] * (product.dim() - len(matrices)), *matrices)
    wanted = matrices if epilogue.order else sizes
    return epilogue.apply(product if same_sizes(product.shape, wanted) else product.reshape(wanted))


def _with_shared_products(editor: Editor, chains: Chains, chain: Chain, node: Node) -> Chain:
    """Take apart each factor that is a product with other users, if that pays even so."""
    for place in reversed(range(len(chain.factors))):
        try:
            inner = chains.behind(chain.factors[place], node)
            if inner is None or len(chain.factors) + len(inner.factors) > LONGEST_UNROLLED:
                continue
            factors = (*chain.factors[:place], *inner.factors, *chain.factors[place + 1 :])
            if _least_cost(factors) >= _least_cost(chain.factors):
                raise Refusal("a product in the chain is read elsewhere, and is cheaper to reuse")
            chain = replace(chain, factors=factors, scales=chain.scales + inner.scales)
        except Refusal as refusal:
            editor.refused(node, refusal)
    return chain


def _hints(shapes: Sequence[Shape]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(hint, sizes)) for sizes in shapes)


def _least_cost(factors: Sequence[View]) -> int:
    shapes = _hints([factor.shape for factor in factors])
    return cost_of(cheapest_plan(shapes), shapes)


def _plan_for_every_size(chain: Chain) -> Plan | None:
    """The order to compile in, or None if the cheapest depends on the sizes."""
    calls = [shapes for _, shapes in chain.written]
    groups: list[Any] = [[factor.shape for factor in chain.factors], *calls]
    groups = [[tuple(map(expression, sizes)) for sizes in shapes] for shapes in groups]
    shapes, *operands = as_polynomials(groups)
    written = sum(
        cost_of(cheapest_plan(_hints(call)), sizes) for call, sizes in zip(calls, operands)
    )
    plans = contenders(shapes)
    if plans and all(is_never_more(written, cost_of(plan, shapes)) for plan in plans):
        raise Refusal(f"a chain of {len(shapes)} matrices is already in its cheapest order")
    return plans[0] if len(plans) == 1 else None
