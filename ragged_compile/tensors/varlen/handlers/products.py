"""Linear layers and matrix products."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import ops
from ragged_compile._torch.subclasses import guard_or_false, has_data
from ragged_compile.ops import support
from ragged_compile.tensors.varlen.handlers.features import require_features, run_on_slots
from ragged_compile.tensors.varlen.handlers.pointwise import implements, lower
from ragged_compile.tensors.varlen.tensor import VarLenTensor, values_in, wrap
from ragged_compile.tensors.wrapper import UnsupportedOp

# Below this many multiplications, the kernel's dispatch costs more than its speed saves.
SMALL_PRODUCT = 1 << 21


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_usual = (
        support.LINEAR.is_tuned_for(values)
        and values.dtype == weight.dtype
        and not torch.is_autocast_enabled(values.device.type)
        and weight.dim() == 2
        and (bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype))
        and type(weight) in (type(values), torch.nn.Parameter)
    )
    if not is_usual or (has_data(values) and values.numel() * len(weight) < SMALL_PRODUCT):
        return F.linear(values, weight, bias)
    return ops.linear(values, [weight], [bias])


@implements("linear")
def linear(func: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(x, VarLenTensor):
        raise UnsupportedOp("with a var-len weight or bias")
    require_features(x, [x._values.dim() - 1])
    return run_on_slots(_linear, x, (x, weight, bias), {}, x._dims)


def _place(x: Tensor) -> tuple[int, int] | None:
    """Count the batch and ragged dimensions from the end."""
    return (x.batch_dim - x.dim(), x.ragged_dim - x.dim()) if isinstance(x, VarLenTensor) else None


@implements("matmul __matmul__ bmm linalg_matmul")
def matmul(func: Any, left: Any, other: Any) -> Tensor:
    right = other
    if right.dim() == 1:
        return matmul(func, left, right[:, None]).squeeze(-1)
    if left.dim() == 1:
        return matmul(func, left[None], right).squeeze(-2)

    left_place, right_place = _place(left), _place(right)
    places = [place for place in (left_place, right_place) if place is not None]
    if any(batch >= -2 for batch, _ in places):
        raise UnsupportedOp("with the batch dimension among the last two")
    if all(ragged < -2 for _, ragged in places):
        # Every slot holds its own matrices.
        (left, right), layout, dims = lower([left, right])
        return wrap(left @ right, layout, dims)
    left_ragged, right_ragged = (place and place[1] for place in (left_place, right_place))
    if left_ragged in (-1, None) and right_ragged in (-2, None):
        return _contract_ragged(left, right)
    if (left_ragged, right_ragged) == (-2, None):
        return _times_dense(left, right)
    if (left_ragged, right_ragged) == (None, -1):
        return _times_dense(right.mT, left.mT).mT
    raise UnsupportedOp(
        "where the result has two ragged dimensions (for attention, call "
        "scaled_dot_product_attention)"
    )


def _times_dense(x: VarLenTensor, dense: Tensor) -> Tensor:
    if dense.dim() == 2:
        return linear(None, x, dense.t())
    x = x[(None,) * max(dense.dim() - x.dim(), 0)]  # type: ignore[assignment]
    batch = x.batch_dim - x.dim()
    if dense.dim() < -batch or guard_or_false(dense.shape[batch] == 1):
        return run_on_slots(torch.matmul, x, (x, dense), {}, x._dims)
    # A matrix for each sequence: padding costs less than a copy of the matrix for each slot.
    return VarLenTensor.from_padded(x.to_padded() @ dense, like=x)


def _contract_ragged(left: Tensor, right: Tensor) -> Tensor:
    """Sum over each sequence's items, by padding both sides with zeros."""
    if isinstance(left, VarLenTensor) and isinstance(right, VarLenTensor):
        if left.batch_dim - left.dim() != right.batch_dim - right.dim():
            raise UnsupportedOp("on operands whose batch dimensions do not line up")
        right = wrap(values_in(right, left._layout), left._layout, right._dims)
        return left.to_padded() @ right.to_padded()
    if isinstance(right, VarLenTensor):
        return _contract_ragged(right.mT, left.mT).mT.contiguous()
    assert isinstance(left, VarLenTensor)
    # The dense side may hold anything beyond a sequence's end, and 0 * NaN is NaN.
    steps = torch.arange(left.shape[-1], device=left.device)
    lengths = left.lengths()[(..., *[None] * (left.dim() - left.batch_dim - 1))]
    return left.to_padded() @ torch.where(steps[:, None] < lengths, right, 0)
