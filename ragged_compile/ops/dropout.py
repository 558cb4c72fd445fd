"""Dropout whose mask is a hash of each element's place in the padded tensor.

One seed is drawn for each matrix, which is the last two dimensions. The mask then depends on
nothing that a pass or a code generator chooses, so a forward pass that is replayed under the same
RNG state drops the same elements. The attention kernel computes the same hash.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.shapes import provably
from ragged_compile.ops.library import define_public_op, define_raw_op, needs_gradient

_LOW_32_BITS = 0xFFFFFFFF


def draw_seeds(matrices: Sequence[int], device: torch.device) -> Tensor:
    """``[*matrices, 1, 1]``"""
    return torch.randint(_LOW_32_BITS + 1, (*matrices, 1, 1), device=device)


def dropout(x: Tensor, seeds: Tensor, dropout_p: float) -> Tensor:
    """For ``x`` of rank 2 or more."""
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return DROPOUT(x, seeds, rows[:, None], columns, dropout_p)


def drop_at(x: Tensor, seeds: Tensor, rows: Tensor, columns: Tensor, dropout_p: float) -> Tensor:
    """Element by element: the seeds, rows and columns broadcast to ``x``."""
    return _drop(x, _mix(seeds ^ _mix(rows)), columns, dropout_p)


def _drop(x: Tensor, streams: Tensor, columns: Tensor, dropout_p: float) -> Tensor:
    is_kept = _mix(streams ^ _mix(columns)) >> 8 >= int(dropout_p * 2**24)
    return x * is_kept * (1 / (1 - dropout_p) if dropout_p < 1 else 0)


def _mix(word: Tensor) -> Tensor:
    """Scramble the low 32 bits, as ``mix`` in the kernels does."""
    word = word & _LOW_32_BITS
    word = (word ^ word >> 16) * 0x21F0AAAD & _LOW_32_BITS
    word = (word ^ word >> 15) * 0x735A2D97 & _LOW_32_BITS
    return word ^ word >> 15


define_raw_op(
    "_dropout",
    "(Tensor x, Tensor streams, Tensor columns, float dropout_p) -> Tensor",
    lambda *given: _drop(*given).contiguous(),
    lambda x, *_: x.new_empty(x.shape),
    _drop,
)


class _Dropout(torch.autograd.Function):
    """The backward pass hashes again, so that no mask is stored."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, streams: Tensor, columns: Tensor, dropout_p: float) -> Tensor:
        ctx.save_for_backward(streams, columns)
        ctx.dropout_p = dropout_p
        return torch.ops.ragged._dropout.default(x, streams, columns, dropout_p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dropped = torch.ops.ragged._dropout.default(grad, *ctx.saved_tensors, ctx.dropout_p)
        return dropped, None, None, None


def _dispatch(x: Tensor, seeds: Tensor, rows: Tensor, columns: Tensor, dropout_p: float) -> Tensor:
    is_by_rows = all(given.dim() and provably(given.shape[-1] == 1) for given in (seeds, rows))
    is_by_rows = is_by_rows and columns.dim() == 1 and provably(x.stride(-1) == 1)
    is_dense = all(provably(a >= b) for a, b in itertools.pairwise(x.stride()))
    if not (is_by_rows and is_dense and x.is_cpu and x.dtype == torch.float32):
        return drop_at(x, seeds, rows, columns, dropout_p)
    streams = _mix(seeds ^ _mix(rows)).expand(*x.shape[:-1], 1)
    run = _Dropout.apply if needs_gradient(x) else torch.ops.ragged._dropout.default
    return run(x, streams, columns, dropout_p)


DROPOUT = define_public_op(
    "dropout",
    "(Tensor x, Tensor seeds, Tensor rows, Tensor columns, float dropout_p) -> Tensor",
    _dispatch,
    torch.Tag.pointwise,
)
