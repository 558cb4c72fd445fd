"""Casts, moves and copies, and the ops that autograd itself calls on a gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.subclasses import has_data
from ragged_compile.tensors.varlen.handlers.pointwise import implements
from ragged_compile.tensors.varlen.tensor import (
    VarLenTensor,
    along_dim,
    unwrap,
    values_in,
    view_of,
    wrap,
)
from ragged_compile.tensors.wrapper import UnsupportedOp

aten = torch.ops.aten


@implements(
    "to cpu cuda type type_as clone contiguous _to_copy",
    "float double half bfloat16 cfloat cdouble bool byte char short int long",
)
def convert(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    # Another tensor among the arguments only lends its dtype and device.
    rest = [arg._values if isinstance(arg, VarLenTensor) else arg for arg in args]
    if not isinstance(x, VarLenTensor):
        return func(x, *rest, **kwargs)
    values = unwrap(x)
    result = func(values, *rest, **kwargs)
    if result is values:
        return x
    if not isinstance(result, Tensor):
        return result
    return wrap(result, x._layout.to(result.device), x._dims)


@implements("detach data")
def detach(func: Any, x: VarLenTensor) -> VarLenTensor:
    return wrap(x._values, x._layout, x._dims)


@implements("alias")
def alias(func: Any, x: VarLenTensor) -> VarLenTensor:
    return view_of(x, unwrap(x), x._layout, x._dims)


@implements("new_zeros new_ones new_full new_empty new_tensor")
def new_dense(func: Any, x: VarLenTensor, *args: Any, **kwargs: Any) -> Tensor:
    return func(x._values, *args, **kwargs)


# The handlers below run in __torch_dispatch__, where autograd is already past.


@implements(
    aten.detach.default,
    aten.alias.default,
    aten.clone.default,
    aten._to_copy.default,
    aten.empty_like.default,
    aten.zeros_like.default,
    aten.ones_like.default,
)
def _map_values(op: Any, x: VarLenTensor, **options: Any) -> VarLenTensor:
    values = op(x._values, **options)
    return wrap(values, x._layout.to(values.device), x._dims)


@implements(aten.new_empty_strided.default)
def _new_gradient(op: Any, x: VarLenTensor, size: Any, stride: Any, **options: Any) -> VarLenTensor:
    if list(size) != list(x.shape):
        raise UnsupportedOp
    return _map_values(aten.empty_like.default, x, **options)


def _matching_values(x: Tensor, other: Any) -> Tensor:
    if not (isinstance(x, VarLenTensor) and isinstance(other, VarLenTensor)):
        raise UnsupportedOp
    with torch.no_grad():
        return values_in(other, x._layout)


@implements(aten.add.Tensor)
def _add(op: Any, x: VarLenTensor, other: VarLenTensor, **options: Any) -> VarLenTensor:
    addend = _matching_values(x, other)
    return wrap(op(x._values, addend, **options), x._layout, x._dims)


@implements(aten.add_.Tensor)
def _accumulate(op: Any, x: VarLenTensor, other: VarLenTensor, **options: Any) -> VarLenTensor:
    return _write(op, x, _add(aten.add.Tensor, x, other, **options))


@implements(aten.zero_.default)
def _zero(op: Any, x: VarLenTensor) -> VarLenTensor:
    return _write(op, x, _map_values(aten.zeros_like.default, x))


@implements(aten.copy_.default)
def _write(op: Any, x: VarLenTensor, source: VarLenTensor, non_blocking: bool = False) -> Tensor:
    new = _matching_values(x, source)
    if x.has_holes:
        # A hole may be another tensor's sequence.
        real = along_dim(x._layout.is_real(), x.ragged_dim, new.dim())
        new = torch.where(real, new, x._values)
    x._values.copy_(new)
    if has_data(x._values):
        # Versions are not counted down here, and autograd may have saved these values.
        torch.autograd.graph.increment_version(x._values)
    return x
