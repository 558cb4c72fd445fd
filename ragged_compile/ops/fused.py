"""The ops into which the runner fuses what lies between the products of a layer.

They compute in float32 or wider. Every operand has the width of ``x`` and broadcasts to its rows,
and the results are contiguous.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ragged_compile._torch.shapes import provably
from ragged_compile.ops.library import define_raw_op


def _check(x: Tensor, **operands: Tensor | None) -> None:
    for name, tensor in {"x": x, **operands}.items():
        if tensor is None:
            continue
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must be floating point, but it is {tensor.dtype}")
        rows = zip(reversed(tensor.shape[:-1]), reversed(x.shape[:-1]))
        if (
            not 0 < tensor.dim() <= x.dim()
            or provably(tensor.shape[-1] != x.shape[-1])
            or any(provably(size != 1) and provably(size != full) for size, full in rows)
        ):
            raise ValueError(
                f"{name} of shape {list(tensor.shape)} does not broadcast to the rows of x, which "
                f"has shape {list(x.shape)}"
            )


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    keeps_sum: bool,
) -> tuple[Tensor, Tensor]:
    """The layer norm, or if not ``centered`` the RMS norm, of ``x + residual``, and that sum."""
    _check(x, residual=residual, weight=weight, bias=bias)
    total = (x.clone() if residual is None else x + residual).contiguous()
    result = _widened(total)
    if centered:
        result = torch.layer_norm(result, result.shape[-1:], eps=eps)
    else:
        result = result * torch.rsqrt(result.square().mean(-1, keepdim=True) + eps)
    result = result if weight is None else result * weight
    result = result if bias is None else result + bias
    return result.to(total.dtype).contiguous(), total if keeps_sum else total.new_empty(0)


def _fake_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    keeps_sum: bool,
) -> tuple[Tensor, Tensor]:
    _check(x, residual=residual, weight=weight, bias=bias)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape if keeps_sum else 0, dtype=dtype)


def _fake_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _check(x, cos=cos, sin=sin)
    if provably(x.shape[-1] % 2 == 1):
        raise ValueError(f"x must have an even width, but it has {x.shape[-1]}")
    return x.new_empty(x.shape)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """For ``x = [a, b]``, ``x * cos + [-b, a] * sin``."""
    _fake_rotary(x, cos, sin)
    wide, half = _widened(x), x.shape[-1] // 2
    turned = torch.cat([-wide[..., half:], wide[..., :half]], -1)
    return (wide * cos + turned * sin).to(x.dtype).contiguous()


def _pooled_sum(x: Tensor) -> Tensor:
    """Of ``[batch, length, width]``. Torch's sum takes an order that depends on all three."""
    return x.sum(1, dtype=torch.float64).to(x.dtype).contiguous()


define_raw_op(
    "_norm",
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centered, "
    "bool keeps_sum) -> (Tensor, Tensor)",
    _norm,
    _fake_norm,
    _norm,
)
define_raw_op(
    "_rotary", "(Tensor x, Tensor cos, Tensor sin) -> Tensor", _rotary, _fake_rotary, _rotary
)
define_raw_op(
    "_pooled_sum",
    "(Tensor x) -> Tensor",
    _pooled_sum,
    lambda x: x.new_empty(x.shape[::2]),
    _pooled_sum,
)

POOLED_SUM = torch.ops.ragged._pooled_sum.default
NORM = torch.ops.ragged._norm.default
ROTARY = torch.ops.ragged._rotary.default
