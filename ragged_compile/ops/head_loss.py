"""A linear head and its cross-entropy, for which the logits of a whole batch are never held.

Only the rows whose label counts are computed, a chunk at a time. The gradients of the summed loss
are taken while a chunk's logits are at hand, and the backward pass only scales them.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.library import define_opaque_op, define_public_op, needs_gradient
from ragged_compile.ops.linear_op import linear

# Logits in a chunk, and the fewest rows that repay a read of the weight.
CHUNK, FEWEST_ROWS = 1 << 23, 128


def _written_out(x: Tensor, weight: Tensor, labels: Tensor, ignored: int) -> Tensor:
    return F.cross_entropy(
        F.linear(x, weight).float(), labels, ignore_index=ignored, reduction="sum"
    )


def _with_gradients(
    x: Tensor, weight: Tensor, labels: Tensor, ignored: int, of_x: bool, of_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    total, grad_x, grad_weight = _fake(x, weight, labels, ignored, of_x, of_weight)
    counted = (labels != ignored).nonzero().flatten()
    chunks = -(-len(counted) // max(CHUNK // max(len(weight), 1), FEWEST_ROWS))
    with torch.autocast("cpu", enabled=False):
        for rows in counted.chunk(chunks) if chunks else ():
            given, wanted = x[rows], labels[rows]
            logits = linear(given, [weight], [None]).float()
            logs = torch.log_softmax(logits, 1, out=logits)
            total += F.nll_loss(logs, wanted, ignore_index=ignored, reduction="sum")
            if of_x or of_weight:
                slopes = logs.exp_()
                slopes[torch.arange(len(rows)), wanted] -= 1
                slopes = slopes.to(x.dtype)
                if of_x:
                    grad_x[rows] = linear(slopes, [weight.t()], [None])
                if of_weight:
                    grad_weight.addmm_(slopes.t().float(), given.float())
    return total, grad_x, grad_weight


def _fake(
    x: Tensor, weight: Tensor, labels: Tensor, ignored: int, of_x: bool, of_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_zeros((), dtype=torch.float32),
        x.new_zeros(x.shape if of_x else 0),
        x.new_zeros(weight.shape if of_weight else 0, dtype=torch.float32),
    )


_WITH_GRADIENTS = define_opaque_op(
    "_head_loss",
    "(Tensor x, Tensor weight, Tensor labels, int ignored, bool of_x, bool of_weight)"
    " -> (Tensor, Tensor, Tensor)",
    _with_gradients,
    _fake,
    differentiable=lambda *given: (_written_out(*given[:4]), *_fake(*given)[1:]),
)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, ignored: int) -> Tensor:
        total, *gradients = _WITH_GRADIENTS(x, weight, labels, ignored, *ctx.needs_input_grad[:2])
        ctx.save_for_backward(x, weight, labels, *gradients)
        ctx.ignored = ignored
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, labels, *gradients), needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():  # for a second derivative
            loss = _written_out(x, weight, labels, ctx.ignored)
            gradients = [
                need and torch.autograd.grad(loss, given, create_graph=True)[0]
                for need, given in zip(needs, (x, weight))
            ]
        found = [(own * grad).to(x.dtype) if need else None for need, own in zip(needs, gradients)]
        return *found, None, None


def _dispatch_autograd(x: Tensor, weight: Tensor, labels: Tensor, ignored: int) -> Tensor:
    if needs_gradient(x, weight):
        return _HeadLoss.apply(x, weight, labels, ignored)
    return _WITH_GRADIENTS(x, weight, labels, ignored, False, False)[0]


# The sum of the losses in float32, for x of [rows, inputs] and labels of [rows].
HEAD_LOSS = define_public_op(
    "head_loss",
    "(Tensor x, Tensor weight, Tensor labels, int ignored) -> Tensor",
    _dispatch_autograd,
)
