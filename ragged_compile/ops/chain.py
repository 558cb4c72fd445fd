"""The ops behind `linalg`, which choose their products from the sizes of each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.shapes import hint
from ragged_compile.ops.chain_order import Plan, cheapest_plan, follow
from ragged_compile.ops.library import define_opaque_op, define_public_op, needs_gradient

# A longer chain stays one call in a compiled graph, because each product takes time to compile.
LONGEST_UNROLLED = 32


def _plan_for(factors: Sequence[Tensor]) -> Plan:
    return cheapest_plan(tuple(tuple(map(hint, factor.shape)) for factor in factors))


def _chain(factors: Sequence[Tensor]) -> Tensor:
    return follow(_plan_for(factors), factors, torch.matmul).contiguous()


def _chain_backward(grad: Tensor, factors: list[Tensor], needs: list[bool]) -> list[Tensor]:
    """The gradients that are needed, through the forward's order, whose products are made again."""
    plan = _plan_for(factors)
    products = {(place, place): factor for place, factor in enumerate(factors)}
    for first, split, last in plan[:-1]:
        products[first, last] = products[first, split] @ products[split + 1, last]
    grads = {(0, len(factors) - 1): grad}
    for first, split, last in reversed(plan):
        left, right = products.pop((first, split)), products.pop((split + 1, last))
        above = grads.pop((first, last), grad)
        if any(needs[first : split + 1]):
            grads[first, split] = _summed_product(above, right.mH, left.shape)
        if any(needs[split + 1 : last + 1]):
            grads[split + 1, last] = _summed_product(left.mH, above, right.shape)
    return [grads[place, place].contiguous() for place, needed in enumerate(needs) if needed]


def _summed_product(left: Tensor, right: Tensor, shape: torch.Size) -> Tensor:
    """``(left @ right).sum_to_size(shape)``"""
    if len(shape) == 2 and left.shape[:-2] == right.shape[:-2]:
        # The sum over the batch is part of one longer inner product.
        return left.mT.flatten(0, -2).mT @ right.flatten(0, -2)
    return (left @ right).sum_to_size(shape)


def _fake_chain(factors: Sequence[Tensor]) -> Tensor:
    batch = torch.broadcast_shapes(*(factor.shape[:-2] for factor in factors))
    return factors[0].new_empty((*batch, factors[0].shape[-2], factors[-1].shape[-1]))


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *factors: Tensor) -> Tensor:
        ctx.save_for_backward(*factors)
        return _MULTI_DOT(factors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        grads = iter(_MULTI_DOT_BACKWARD(grad, ctx.saved_tensors, needs))
        return tuple(next(grads) if needed else None for needed in needs)


def _dispatch_chain(factors: list[Tensor]) -> Tensor:
    is_long = len(factors) > LONGEST_UNROLLED and torch.compiler.is_compiling()
    if not is_long and all(isinstance(size, int) for factor in factors for size in factor.shape):
        return _chain(factors)
    if needs_gradient(*factors):
        return _Chain.apply(*factors)
    return _MULTI_DOT(factors)


def _halved(stack: Tensor) -> Tensor:
    """Multiply neighbours. An odd one out stays at the end."""
    paired = len(stack) // 2 * 2
    products = stack[0:paired:2] @ stack[1:paired:2]
    return products if paired == len(stack) else torch.cat([products, stack[paired:]])


def _reduce(stack: Tensor) -> Tensor:
    if len(stack) == 0:
        # The sum of nothing keeps the result in the autograd graph.
        identity = torch.eye(stack.shape[-1], dtype=stack.dtype, device=stack.device)
        return (stack.sum(0, dtype=stack.dtype) + identity).contiguous()
    while len(stack) > 2:
        stack = _halved(stack)
    product = stack[0] @ stack[1] if len(stack) == 2 else stack[0].clone()
    return product.contiguous()


def _reduce_backward(grad: Tensor, stack: Tensor) -> Tensor:
    levels = [stack]
    while len(levels[-1]) > 2:
        levels.append(_halved(levels[-1]))
    above = grad.unsqueeze(0)
    for level in reversed(levels):
        pairs = len(level) // 2
        below = level.new_empty(level.shape)
        below[0 : 2 * pairs : 2] = above[:pairs] @ level[1 : 2 * pairs : 2].mH
        below[1 : 2 * pairs : 2] = level[0 : 2 * pairs : 2].mH @ above[:pairs]
        below[2 * pairs :] = above[pairs:]
        above = below
    return above


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Tensor) -> Tensor:
        ctx.save_for_backward(stack)
        return _MATPROD(stack)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _MATPROD_BACKWARD(grad, *ctx.saved_tensors)


def _dispatch_reduction(stack: Tensor) -> Tensor:
    if isinstance(stack.shape[0], int):
        return _reduce(stack)
    # The number of levels depends on the length, so tracing them would fix it.
    return _Reduce.apply(stack) if needs_gradient(stack) else _MATPROD(stack)


def _define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """These ops run plain PyTorch, which also gives their tangents and higher derivatives."""
    return define_opaque_op(name, signature, run, fake, differentiable=run)


_MULTI_DOT = _define("_multi_dot", "(Tensor[] factors) -> Tensor", _chain, _fake_chain)
_MULTI_DOT_BACKWARD = _define(
    "_multi_dot_backward",
    "(Tensor grad, Tensor[] factors, bool[] needs) -> Tensor[]",
    _chain_backward,
    lambda grad, factors, needs: [f.new_empty(f.shape) for f, on in zip(factors, needs) if on],
)
_MATPROD = _define("_matprod", "(Tensor x) -> Tensor", _reduce, lambda x: x.new_empty(x.shape[1:]))
_MATPROD_BACKWARD = _define(
    "_matprod_backward",
    "(Tensor grad, Tensor x) -> Tensor",
    _reduce_backward,
    lambda grad, x: x.new_empty(x.shape),
)
define_public_op("multi_dot", "(Tensor[] factors) -> Tensor", _dispatch_chain)
define_public_op("matprod", "(Tensor x) -> Tensor", _dispatch_reduction)

MULTI_DOT = torch.ops.ragged.multi_dot.default
MATPROD = torch.ops.ragged.matprod.default
