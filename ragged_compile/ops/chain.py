"""``multi_dot`` and ``matprod``: products of many matrices, in a good order."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ragged_compile.ops.chain_order import Plan, cheapest_plan, follow
from ragged_compile.ops.library import define_opaque_op, define_public_op, needs_gradient

__all__ = ["matprod", "multi_dot"]

# A longer chain stays one call in a compiled graph, because each product takes time to compile.
LONGEST_UNROLLED = 32


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """``tensors[0] @ tensors[1] @ ...``, in the order that takes the fewest multiplications.

    Unlike in ``torch.linalg.multi_dot``, the matrices may have batch dimensions, which broadcast.
    The first tensor may be a vector, which counts as one row throughout, and the last as one
    column. Compiled with dynamic sizes, one graph picks the order anew for each call.
    """
    _check_chain(tensors)
    factors = [_under_autocast(tensor) for tensor in tensors]
    starts_with_vector, ends_with_vector = factors[0].dim() == 1, factors[-1].dim() == 1
    _check_dtypes(factors)
    if starts_with_vector:
        factors[0] = factors[0].unsqueeze(0)
    if ends_with_vector:
        factors[-1] = factors[-1].unsqueeze(1)
    product = torch.ops.ragged.multi_dot.default(factors)
    if starts_with_vector:
        product = product.squeeze(-2)
    return product.squeeze(-1) if ends_with_vector else product


def matprod(x: Tensor, dim: int = 0) -> Tensor:
    """The product ``x[0] @ x[1] @ ...`` of the square matrices along ``dim``.

    ``dim`` is any dimension but the last two. Neighbours are multiplied pairwise, so ``n`` matrices
    take about ``log2(n)`` batched calls. The product of no matrices is the identity.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"matprod needs a tensor, but got {type(x).__name__}.")
    if x.dim() < 3 or x.shape[-1] != x.shape[-2]:
        raise ValueError(
            "matprod needs a stack of square matrices, [..., n, n] with 3 or more dimensions, "
            f"but got shape {list(x.shape)}. For matrices of different shapes, use multi_dot."
        )
    dim = operator.index(dim)
    if not (0 <= dim < x.dim() - 2 or -x.dim() <= dim < -2):
        raise ValueError(
            f"dim must be one of the first {x.dim() - 2} dimensions of x, since the last two hold "
            f"the matrices, but got {dim}."
        )
    return torch.ops.ragged.matprod.default(_under_autocast(x).movedim(dim, 0))


def _under_autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    is_lowered = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_lowered else tensor


def _check_chain(tensors: Sequence[Tensor]) -> None:
    if not isinstance(tensors, list | tuple | torch.nn.ParameterList):
        raise TypeError(f"multi_dot needs a list of tensors, but got {type(tensors).__name__}.")
    if len(tensors) < 2:
        raise ValueError(f"multi_dot needs at least 2 tensors, but got {len(tensors)}.")
    batch: dict[int, Any] = {}
    for place, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tensors[{place}] is a {type(tensor).__name__}, not a tensor.")
        if tensor.dim() < (1 if place in (0, len(tensors) - 1) else 2):
            raise ValueError(
                f"tensors[{place}] has shape {list(tensor.shape)}, but must be a matrix or a batch "
                "of them. Only the first and the last may be vectors."
            )
        if place and tensors[place - 1].shape[-1] != tensor.shape[-min(tensor.dim(), 2)]:
            raise ValueError(
                f"tensors[{place - 1}] and tensors[{place}] cannot be multiplied: their shapes are "
                f"{list(tensors[place - 1].shape)} and {list(tensor.shape)}."
            )
        for dim in range(-tensor.dim(), -2):
            if (
                tensor.shape[dim] != 1
                and batch.setdefault(dim, tensor.shape[dim]) != tensor.shape[dim]
            ):
                raise ValueError(
                    f"The batch of tensors[{place}], {list(tensor.shape[:-2])}, does not broadcast "
                    f"with an earlier one, which has size {batch[dim]} in dimension {dim}."
                )


def _check_dtypes(tensors: Sequence[Tensor]) -> None:
    for place, tensor in enumerate(tensors):
        if tensor.dtype != tensors[0].dtype:
            raise TypeError(
                f"multi_dot needs one dtype, but tensors[0] is {tensors[0].dtype} and "
                f"tensors[{place}] is {tensor.dtype}."
            )


def _plan_for(factors: Sequence[Tensor]) -> Plan:
    return cheapest_plan(tuple(factor.shape for factor in factors))


def _chain(factors: Sequence[Tensor]) -> Tensor:
    return follow(_plan_for(factors), factors, torch.matmul)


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
        return torch.ops.ragged._multi_dot.default(factors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        grads = iter(torch.ops.ragged._multi_dot_backward.default(grad, ctx.saved_tensors, needs))
        return tuple(next(grads) if needed else None for needed in needs)


def _choose_chain(factors: list[Tensor]) -> Tensor:
    is_long = len(factors) > LONGEST_UNROLLED and torch.compiler.is_compiling()
    if not is_long and all(isinstance(size, int) for factor in factors for size in factor.shape):
        return _chain(factors).contiguous()
    if needs_gradient(*factors):
        return _Chain.apply(*factors)
    return torch.ops.ragged._multi_dot.default(factors)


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
        return torch.ops.ragged._matprod.default(stack)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.ragged._matprod_backward.default(grad, *ctx.saved_tensors)


def _choose_reduction(stack: Tensor) -> Tensor:
    # The number of levels depends on the length, so tracing them would fix it.
    return _reduce(stack) if isinstance(stack.shape[0], int) else _Reduce.apply(stack)


define_opaque_op(
    "_multi_dot",
    "(Tensor[] factors) -> Tensor",
    lambda factors: _chain(factors).contiguous(),
    _fake_chain,
)
define_opaque_op(
    "_multi_dot_backward",
    "(Tensor grad, Tensor[] factors, bool[] needs) -> Tensor[]",
    _chain_backward,
    lambda grad, factors, needs: [f.new_empty(f.shape) for f, on in zip(factors, needs) if on],
)
define_opaque_op("_matprod", "(Tensor x) -> Tensor", _reduce, lambda x: x.new_empty(x.shape[1:]))
define_opaque_op(
    "_matprod_backward",
    "(Tensor grad, Tensor x) -> Tensor",
    _reduce_backward,
    lambda grad, x: x.new_empty(x.shape),
)
define_opaque_op(
    "_bmm",
    "(Tensor left, Tensor right) -> Tensor",
    torch.bmm,
    lambda left, right: left.new_empty((*left.shape[:2], right.shape[2])),
)
define_public_op("multi_dot", "(Tensor[] factors) -> Tensor", _choose_chain)
define_public_op("matprod", "(Tensor x) -> Tensor", _choose_reduction)

MULTI_DOT = torch.ops.ragged.multi_dot.default
