"""Reductions, softmax and norms that work across the ragged dimension.

Four folds do the work, and the rest are formulas on them. Along the features alone, each op is
torch's own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragged_compile.tensors.varlen.group_sum import Groups, spread_groups, sum_groups
from ragged_compile.tensors.varlen.handlers.features import (
    after_dropping,
    along_features,
    canonical,
    run_on_slots,
)
from ragged_compile.tensors.varlen.handlers.pointwise import implements, pointwise
from ragged_compile.tensors.varlen.segment_reduce import count, fold, fold_slots, widened
from ragged_compile.tensors.varlen.tensor import VarLenTensor, along_dim, fill_holes, unwrap, wrap
from ragged_compile.tensors.wrapper import Handler, UnsupportedOp, function_name

Formula = Callable[..., Any]


def _require_inexact(x: Tensor) -> None:
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"expected a floating-point tensor, but the dtype is {x.dtype}")


def _cast(x: Any, dtype: torch.dtype | None) -> Any:
    return x if dtype in (None, x._values.dtype) else x.to(dtype)


def _dims_of(x: VarLenTensor, dim: Any) -> list[int]:
    """List the dimensions to work across; no batch without the ragged dimension."""
    rank = x._values.dim()
    named = [dim] if isinstance(dim, int) else dim or range(rank)
    dims = sorted(canonical(each, rank) for each in named)
    if len(set(dims)) != len(dims):
        raise ValueError(f"a dimension appears twice in {dim}")
    if x.batch_dim in dims and x.ragged_dim not in dims:
        raise UnsupportedOp("along the batch dimension without the ragged one")
    return dims


def _reduce(
    formula: Formula, func: Any, x: VarLenTensor, dim: Any, keepdim: bool, **options: Any
) -> Any:
    """Apply ``formula(x, dims, **options)`` across the ragged dimension, and else ``func``."""
    dims = _dims_of(x, dim)
    if x.ragged_dim not in dims:
        kept = x._dims if keepdim else after_dropping(x._dims, dims)
        return run_on_slots(func, x, (x,), {"dim": dim, "keepdim": keepdim, **options}, kept)
    result = formula(x, dims, **options)
    if isinstance(result, Tensor):
        return (result if keepdim else result.squeeze(dims)).contiguous()
    return type(result)([(part if keepdim else part.squeeze(dims)).contiguous() for part in result])


def reduction(names: str) -> Callable[[Formula], Formula]:
    """Register a formula for ops called as ``op(x, dim, keepdim, **options)``."""

    def register(formula: Formula) -> Formula:
        @implements(names)
        def handler(
            func: Any, x: VarLenTensor, dim: Any = None, keepdim: bool = False, **options: Any
        ) -> Any:
            return _reduce(formula, func, x, dim, keepdim, **options)

        return formula

    return register


def _total(kind: str, x: Any, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    given = x._values.dtype
    dtype = dtype or (given if given.is_floating_point or given.is_complex else torch.int64)
    exact = _cast(x, dtype).long() if dtype == torch.bool else widened(_cast(x, dtype))
    return fold(exact, dims, kind).to(dtype)


total = reduction("sum")(functools.partial(_total, "sum"))
reduction("prod")(functools.partial(_total, "prod"))
reduction("amax")(functools.partial(fold, kind="amax"))
reduction("amin")(functools.partial(fold, kind="amin"))
reduction("any")(lambda x, dims: fold(x != 0, dims, "amax").to(_truth_dtype(x)))
reduction("all")(lambda x, dims: fold(x != 0, dims, "amin").to(_truth_dtype(x)))
reduction("nansum")(lambda x, dims, dtype=None: total(x.masked_fill(x.isnan(), 0), dims, dtype))


def _truth_dtype(x: Tensor) -> torch.dtype:
    return torch.uint8 if x.dtype == torch.uint8 else torch.bool


@implements("count_nonzero")
def count_nonzero(func: Any, x: VarLenTensor, dim: Any = None) -> Tensor:
    return (x != 0).sum(dim)


@reduction("mean")
def mean(x: Any, dims: list[int], dtype: torch.dtype | None = None) -> Tensor:
    x = _cast(x, dtype)
    _require_inexact(x._values)
    return (fold(widened(x), dims, "sum") / count(x, dims)).to(x._values.dtype)


@reduction("logsumexp")
def logsumexp(x: Any, dims: list[int]) -> Tensor:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    wide = widened(x)
    # No exponential overflows once this is subtracted.
    shift = fold(wide.detach(), dims, "amax").nan_to_num(0.0, 0.0, 0.0)
    return (fold((wide - shift).exp(), dims, "sum").log() + shift).to(x.dtype)


def _root(power_sum: Tensor, degree: float) -> Tensor:
    """Take a root whose gradient at zero is zero, as for torch's norms."""
    is_zero = power_sum == 0
    root = power_sum.masked_fill(is_zero, 1) ** (1 / degree)
    return root.masked_fill(is_zero, 0 if degree > 0 else math.inf)


@implements("var std var_mean std_mean")
def spread_about_mean(
    func: Any,
    x: VarLenTensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    name = function_name(func)

    def formula(x: Any, dims: list[int], correction: float) -> Any:
        _require_inexact(x)
        wide = widened(x)
        center = mean(wide, dims)
        deviations, n = wide - center.detach(), count(x, dims)
        squares = (deviations.abs() if x.is_complex() else deviations).square()
        # The mean's rounding error adds drift^2 / n, which would swamp a small spread.
        drift = fold(deviations, dims, "sum")
        excess = (drift * drift.conj()).real / n.clamp(min=1)
        spread = fold(squares, dims, "sum") - excess.nan_to_num(posinf=0.0)
        variance = spread.clamp(min=0) / (n.to(spread.dtype) - correction).clamp(min=0)
        result = _root(variance, 2) if name.startswith("std") else variance
        result = result.to(x.dtype.to_real())
        return (result, center.to(x.dtype)) if name.endswith("mean") else result

    correction = int(unbiased) if correction is None else correction
    return _reduce(formula, func, x, dim, keepdim, correction=correction)


def _vector_norm(x: Any, dims: list[int], ord: float, dtype: torch.dtype | None) -> Tensor:
    _require_inexact(x)
    size = _cast(x, dtype).abs()
    if ord == math.inf:
        return fold(size, dims, "amax").clamp(min=0)
    if ord == -math.inf:
        return fold(size, dims, "amin")
    if ord == 0:
        return fold(widened(size).sign(), dims, "sum").to(size.dtype)
    powers = _root(widened(size), 1 / ord)
    return _root(fold(powers, dims, "sum"), ord).to(size.dtype)


@implements("linalg_vector_norm")
def vector_norm(
    func: Any,
    x: VarLenTensor,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return _reduce(_vector_norm, torch.linalg.vector_norm, x, dim, keepdim, ord=ord, dtype=dtype)


@implements("cosine_similarity")
def cosine_similarity(func: Any, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (
        x / torch.linalg.vector_norm(x, dim=dim, keepdim=True).clamp(min=eps)
        for x in torch.broadcast_tensors(x1, x2)
    )
    return (first * second).sum(dim)


@implements("linalg_norm")
def linalg_norm(
    func: Any, x: VarLenTensor, ord: Any = None, dim: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    if ord not in (None, "fro") and len(_dims_of(x, dim)) != 1:
        raise UnsupportedOp("as a matrix norm")
    return vector_norm(func, x, 2 if ord in (None, "fro") else ord, dim, *args, **kwargs)


def _extreme(kind: str, x: Any, dims: list[int]) -> tuple[Tensor, Tensor]:
    """Find each sequence's first extreme value and its position, which is -1 in an empty one."""
    if dims != [x.ragged_dim]:
        raise UnsupportedOp("over all dimensions")
    best = fold(x.detach(), dims, kind)
    position = wrap(along_dim(x._layout.positions(), x.ragged_dim, x.dim()), x._layout, x._dims)
    nowhere = torch.iinfo(torch.int64).max
    first = fold(torch.where((x == best) | (x != x), position, nowhere), dims, "amin")
    value = total(torch.where(position == first, x, torch.zeros_like(x)), dims, x.dtype)
    is_empty = first == nowhere
    return torch.where(is_empty, best, value), first.masked_fill(is_empty, -1)


reduction("argmax")(lambda x, dims: _extreme("amax", x, dims)[1])
reduction("argmin")(lambda x, dims: _extreme("amin", x, dims)[1])


@implements("max min")
def max_or_min(
    func: Any, x: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    if isinstance(dim, Tensor) or other is not None:
        return pointwise(func, x, dim if other is None else other)
    name = function_name(func)
    if dim is None:
        return getattr(x, f"a{name}")()
    record = getattr(torch.return_types, name)
    return _reduce(lambda x, dims: record(_extreme(f"a{name}", x, dims)), func, x, dim, keepdim)


def along_one_dim(names: str) -> Callable[[Formula], Handler]:
    """Register a formula for ops called as ``op(x, dim, dtype)``, which keep the shape."""

    def register(formula: Formula) -> Handler:
        @implements(names)
        def handler(func: Any, x: Any, dim: int, dtype: torch.dtype | None = None) -> Tensor:
            x = _cast(x, dtype)
            options = {} if dtype is None else {"dtype": dtype}
            if _dims_of(x, dim) != [x.ragged_dim]:
                return run_on_slots(func, x, (x, dim), options, x._dims)
            return formula(lambda dense: func(dense, dim, **options), x)

        return handler

    return register


def _softmax(apply: Formula, x: VarLenTensor, *, log: bool) -> Tensor:
    """Work on the slots themselves: in eager, each op on a wrapper costs more than its sums."""
    layout, values = x._layout, unwrap(x)
    _require_inexact(values)
    groups = Groups.by_sequence(layout)
    slots = widened(fill_holes(values, layout, x._dims, 0)).movedim(x.ragged_dim, 0)
    top = fold_slots(slots.detach(), groups.owners, layout.batch, "amax")
    shifted = slots - spread_groups(top, groups)
    weights = shifted.exp()
    totals = spread_groups(sum_groups(weights, groups), groups)
    result = shifted - totals.log() if log else weights / totals
    return wrap(result.movedim(0, x.ragged_dim).to(values.dtype), layout, x._dims)


along_one_dim("softmax special_softmax")(functools.partial(_softmax, log=False))
along_one_dim("log_softmax special_log_softmax")(functools.partial(_softmax, log=True))


@along_one_dim("cumsum cumprod logcumsumexp")
def scan(apply: Formula, x: VarLenTensor) -> Tensor:
    """Padding follows every real item, so a scan never reads it."""
    return VarLenTensor.from_padded(apply(x.to_padded(1)), like=x)


def _normalize(
    x: Any, shape: Any, weight: Any, bias: Any, eps: float, *, centered: bool
) -> VarLenTensor:
    dims = _dims_of(x, range(-len(shape), 0))
    if list(shape) != list(x.shape[-len(shape) :]):
        raise ValueError(f"normalized_shape {list(shape)} does not end the shape {list(x.shape)}")
    wide = widened(x)
    if centered:
        wide = wide - mean(wide, dims)
    result = wide * (mean(wide.square(), dims) + eps).rsqrt()
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(x.dtype)


def _only_features(x: Tensor, normalized_shape: Any) -> bool:
    return not isinstance(x, VarLenTensor) or max(x._dims) < x._values.dim() - len(normalized_shape)


@implements("layer_norm")
def layer_norm(
    func: Any,
    x: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    if _only_features(x, normalized_shape):
        return along_features(func, x, normalized_shape, weight, bias, eps)
    return _normalize(x, normalized_shape, weight, bias, eps, centered=True)


@implements("rms_norm")
def rms_norm(
    func: Any, x: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Tensor:
    if _only_features(x, normalized_shape):
        return along_features(func, x, normalized_shape, weight, eps)
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return _normalize(x, normalized_shape, weight, None, eps, centered=False)
