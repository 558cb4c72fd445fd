"""Dropout whose mask is a hash of each element's place in the padded tensor.

One seed is drawn for each matrix, which is the last two dimensions. The mask then depends on
nothing that a pass or a code generator chooses, so a forward pass that is replayed under the same
RNG state drops the same elements. The attention kernel computes the same hash.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ragged_compile.ops.library import define_public_op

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
    is_kept = _mix(_mix(seeds ^ _mix(rows)) ^ _mix(columns)) >> 8 >= int(dropout_p * 2**24)
    return x * is_kept * (1 / (1 - dropout_p) if dropout_p < 1 else 0)


def _mix(word: Tensor) -> Tensor:
    """Scramble the low 32 bits, as ``mix`` in the kernels does."""
    word = word & _LOW_32_BITS
    word = (word ^ word >> 16) * 0x21F0AAAD & _LOW_32_BITS
    word = (word ^ word >> 15) * 0x735A2D97 & _LOW_32_BITS
    return word ^ word >> 15


DROPOUT = define_public_op(
    "dropout",
    "(Tensor x, Tensor seeds, Tensor rows, Tensor columns, float dropout_p) -> Tensor",
    drop_at,
    torch.Tag.pointwise,
)
