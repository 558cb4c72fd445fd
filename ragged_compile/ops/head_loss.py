"""A linear head and its cross-entropy, for which the logits of a whole batch are never held.

Only the rows whose label counts are computed, a chunk at a time. If the weight needs no gradient,
that of the input is taken while a chunk's logits are at hand. Otherwise they are computed again.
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
    logits = F.linear(x, weight).float()
    return F.cross_entropy(logits, labels, ignore_index=ignored, reduction="none")


def _in_chunks(
    x: Tensor, weight: Tensor, labels: Tensor, ignored: int, of_x: bool, grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, its gradient for that row of ``x``, and given ``grad``, the weight's."""
    losses, grad_x, grad_weight = _fake(x, weight, labels, ignored, of_x, grad)
    counted = (labels != ignored).nonzero().flatten()
    chunks = -(-len(counted) // max(CHUNK // max(len(weight), 1), FEWEST_ROWS))
    with torch.autocast("cpu", enabled=False):
        for rows in counted.chunk(chunks) if chunks else ():
            given, wanted = x[rows], labels[rows]
            logits = linear(given, [weight], [None]).float()
            logs = torch.log_softmax(logits, 1, out=logits)
            losses[rows] = F.nll_loss(logs, wanted, ignore_index=ignored, reduction="none")
            if of_x or grad is not None:
                slopes = logs.exp_()
                slopes[torch.arange(len(rows)), wanted] -= 1
                if of_x:
                    grad_x[rows] = linear(slopes.to(x.dtype), [weight.t()], [None])
                if grad is not None:
                    grad_weight.addmm_(slopes.t(), given * grad[rows, None])
    return losses, grad_x, grad_weight


def _fake(
    x: Tensor, weight: Tensor, labels: Tensor, ignored: int, of_x: bool, grad: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_zeros(x.shape[0], dtype=torch.float32),
        x.new_zeros(x.shape if of_x else 0),
        x.new_zeros(0 if grad is None else weight.shape, dtype=torch.float32),
    )


_IN_CHUNKS = define_opaque_op(
    "_head_loss",
    "(Tensor x, Tensor weight, Tensor labels, int ignored, bool of_x, Tensor? grad)"
    " -> (Tensor, Tensor, Tensor)",
    _in_chunks,
    _fake,
    differentiable=lambda *given: (_written_out(*given[:4]), *_fake(*given)[1:]),
)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, ignored: int) -> Tensor:
        losses, grad_x, _ = _IN_CHUNKS(
            x, weight, labels, ignored, not ctx.needs_input_grad[1], None
        )
        ctx.save_for_backward(x, weight, labels, grad_x)
        ctx.ignored = ignored
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, labels, grad_x), needs = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():  # for a second derivative
            losses = _written_out(x, weight, labels, ctx.ignored)
            wanted = [given for need, given in zip(needs, (x, weight)) if need]
            found = iter(torch.autograd.grad(losses, wanted, grad, create_graph=True))
            return tuple(next(found) if need else None for need in needs)
        grad_weight = None
        if needs[1]:
            _, grad_x, grad_weight = _IN_CHUNKS(x, weight, labels, ctx.ignored, needs[0], grad)
            grad_weight = grad_weight.to(weight.dtype)
        # With no label at all, a mean hands back an infinite gradient.
        grad = grad.masked_fill(labels == ctx.ignored, 0)
        return (grad_x * grad[:, None]).to(x.dtype) if needs[0] else None, grad_weight, None, None


def _dispatch_autograd(x: Tensor, weight: Tensor, labels: Tensor, ignored: int) -> Tensor:
    if needs_gradient(x, weight):
        return _HeadLoss.apply(x, weight, labels, ignored)
    return _IN_CHUNKS(x, weight, labels, ignored, False, None)[0]


# Each row's loss in float32, for x of [rows, inputs] and labels of [rows].
HEAD_LOSS = define_public_op(
    "head_loss",
    "(Tensor x, Tensor weight, Tensor labels, int ignored) -> Tensor",
    _dispatch_autograd,
)
