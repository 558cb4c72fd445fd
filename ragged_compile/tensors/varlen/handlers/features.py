"""Ops that work along some dimensions, where those are neither the batch nor the ragged one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.subclasses import schemas
from ragged_compile.aten import rowwise
from ragged_compile.tensors.varlen.handlers.pointwise import (
    holes_matter,
    implements,
    pointwise_family,
    records_gradient,
)
from ragged_compile.tensors.varlen.tensor import Dims, VarLenTensor, fill_holes, values_in, wrap
from ragged_compile.tensors.wrapper import Handler, UnsupportedOp, WrapperTensor, function_name


def canonical(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for a tensor with {rank} dimensions")
    return dim % rank


def after_dropping(dims: Dims, dropped: Any) -> Dims:
    batch, ragged = (dim - sum(gone < dim for gone in dropped) for dim in dims)
    return batch, ragged


def require_features(x: VarLenTensor, dims: Any) -> None:
    if x.ragged_dim in dims:
        raise UnsupportedOp("along the ragged dimension")
    if x.batch_dim in dims:
        raise UnsupportedOp("along the batch dimension")


@functools.cache
def _signature(name: str) -> tuple[Any, dict[str, Any]] | None:
    """Find the overload that the shared table lists, with its arguments' names and defaults."""
    for op, arguments in schemas(name):
        probe = {"normalized_shape": (), "pad": ()} | {a.name: () for a in arguments}
        if rowwise.along(op, probe, lambda _: 1) is not None:
            return op, {argument.name: argument.default_value for argument in arguments}
    return None


def run_on_slots(
    func: Any, x: VarLenTensor, args: Any, kwargs: dict[str, Any], dims: Dims, rows: Any = ()
) -> Any:
    """Call ``func`` with values in place of ``x`` and of the other ``sequences``."""
    layout = x._layout
    training = layout.has_holes and records_gradient([*args, *kwargs.values()])

    def lower(argument: Any) -> Any:
        if not isinstance(argument, VarLenTensor):
            return argument
        if not any(argument is allowed for allowed in (x, *rows)) or argument._dims != x._dims:
            raise UnsupportedOp("with a VarLenTensor for that argument")
        values = values_in(argument, layout)
        if layout.has_holes and holes_matter(values, training):
            return fill_holes(values, layout, x._dims, 0)
        return values

    result = func(*map(lower, args), **{key: lower(value) for key, value in kwargs.items()})
    if isinstance(result, Tensor):
        return wrap(result, layout, dims)
    return type(result)([wrap(part, layout, dims) for part in result])


def along_features(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an op from the shared table of row-wise ops."""
    signature = _signature(function_name(func))
    assert signature is not None
    op, defaults = signature
    arguments = defaults | dict(zip(defaults, args)) | kwargs
    call = rowwise.along(op, arguments, lambda tensor: tensor.dim())
    assert call is not None
    rows = [arguments[name] for name in call.rows]
    if not all(isinstance(tensor, VarLenTensor) for tensor in rows):
        raise UnsupportedOp(f"unless {' and '.join(call.rows)} are var-len")
    x = rows[0]
    require_features(x, call.dims)
    if x.has_holes and arguments.get("scale_grad_by_freq"):
        raise UnsupportedOp("with scale_grad_by_freq on a tensor with holes")
    dims = after_dropping(x._dims, call.dims) if call.dropped else x._dims
    return run_on_slots(func, x, args, kwargs, dims, rows)


@implements(WrapperTensor._handler_for_family)
def family(name: str) -> Handler | None:
    return along_features if _signature(name) is not None else pointwise_family(name)


def _along_argument(position: int, keyword: str, default: int | None) -> Callable[..., Any]:
    """Handle an op that keeps its rank, and takes its dimensions in one argument."""

    def handler(func: Any, x: VarLenTensor, *args: Any, **kwargs: Any) -> Any:
        dims = args[position] if len(args) > position else kwargs.get(keyword, default)
        if dims is None:
            raise UnsupportedOp("over all dimensions")
        dims = [dims] if isinstance(dims, int) else dims
        require_features(x, [canonical(dim, x.dim()) for dim in dims])
        return run_on_slots(func, x, (x, *args), kwargs, x._dims)

    return handler


implements("sort argsort")(_along_argument(0, "dim", -1))
implements("repeat_interleave")(_along_argument(1, "dim", None))
implements("roll")(_along_argument(1, "dims", None))


@implements("flip")
def flip(func: Any, x: VarLenTensor, *listed: Any, dims: Any = None) -> Any:
    if dims is None:
        dims = listed if isinstance(listed[0], int) else listed[0]
    return _along_argument(0, "dims", None)(torch.flip, x, dims)


@implements("pad")
def pad(func: Any, x: VarLenTensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if mode != "constant":
        raise UnsupportedOp(f"with mode={mode!r}")
    return along_features(torch.constant_pad_nd, x, pad, value or 0)


@implements("one_hot")
def one_hot(func: Any, x: VarLenTensor, num_classes: int = -1) -> Any:
    return run_on_slots(func, x, (x, num_classes), {}, x._dims)
