"""Losses, whose sums and means count only the real items."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ragged_compile.tensors.varlen.handlers.pointwise import implements, pointwise
from ragged_compile.tensors.varlen.tensor import (
    BATCH_FIRST,
    VarLenTensor,
    fill_holes,
    values_in,
    wrap,
)
from ragged_compile.tensors.wrapper import UnsupportedOp

REDUCTIONS = ("none", "mean", "sum")
NO_REDUCTION = REDUCTIONS.index("none")


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NO_REDUCTION else getattr(losses, REDUCTIONS[reduction])()


@implements("mse_loss l1_loss smooth_l1_loss huber_loss")
def distance(func: Any, x: Tensor, target: Tensor, reduction: int = 1, *rest: Any) -> Tensor:
    return _reduced(pointwise(func, x, target, NO_REDUCTION, *rest), reduction)


@implements("binary_cross_entropy binary_cross_entropy_with_logits")
def binary_cross_entropy(func: Any, *args: Any) -> Tensor:
    *operands, reduction = args
    return _reduced(pointwise(func, *operands, NO_REDUCTION), reduction)


@implements("cross_entropy_loss nll_loss_nd")
def classify(
    func: Any, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int, *rest: Any
) -> Tensor:
    """Score ``[batch, classes, length]`` against class indices ``[batch, length]``."""
    is_usual = isinstance(x, VarLenTensor) and x._dims == (0, 2) and x.dim() == 3
    if not is_usual or getattr(target, "_dims", BATCH_FIRST) != BATCH_FIRST or target.dim() != 2:
        raise UnsupportedOp("except for scores [rows, classes, length] and targets [rows, length]")
    assert isinstance(x, VarLenTensor)
    layout = x._layout
    if not isinstance(target, VarLenTensor):
        target = VarLenTensor.from_padded(target, like=x.transpose(1, 2))  # type: ignore[arg-type]
    scores = fill_holes(values_in(x, layout), layout, x._dims, 0).squeeze(0).t()
    classes = fill_holes(values_in(target, layout), layout, BATCH_FIRST, ignore_index).squeeze(0)
    losses = func(scores, classes, weight, reduction, ignore_index, *rest)
    return wrap(losses.unsqueeze(0), layout, BATCH_FIRST) if reduction == NO_REDUCTION else losses
