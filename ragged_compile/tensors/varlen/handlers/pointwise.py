"""Element-by-element ops, which broadcast by logical shape, and their in-place forms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.subclasses import guard_or_false, schemas, without_torch_function
from ragged_compile.aten import rowwise
from ragged_compile.tensors.varlen.convert import same_size
from ragged_compile.tensors.varlen.group_sum import Groups, spread_groups
from ragged_compile.tensors.varlen.layout import Layout, take
from ragged_compile.tensors.varlen.tensor import (
    BATCH_FIRST,
    Dims,
    VarLenTensor,
    fill_holes,
    require_backward_mode,
    unwrap,
    values_in,
    wrap,
)
from ragged_compile.tensors.wrapper import Handler, UnsupportedOp, function_name

implements = VarLenTensor._implements

# Safe as a divisor, a base and a logarithm's argument.
HOLE_FILL = 1

# These raise for a number outside [0, 1], even one in a hole.
TAKES_PROBABILITIES = ("bernoulli", "bernoulli_", "binary_cross_entropy")


def records_gradient(arguments: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)


def holes_matter(values: Tensor, training: bool) -> bool:
    """Whether an op that treats slots apart could still be reached by what lies in a hole.

    A parameter's gradient sums over all slots, and a bad integer raises as an index or a divisor.
    """
    return training or not (values.is_floating_point() or values.dtype == torch.bool)


def spread(dense: Tensor, layout: Layout, dims: Dims, rank: int) -> Tensor:
    """Give each slot its element of a dense operand, which may vary by sequence and by position."""
    if dense.dim() < rank - max(dims):
        return dense
    dense = dense[(None,) * (rank - dense.dim())]
    batch, width = (dense.shape[dim] for dim in dims)
    by_sequence, by_position = not guard_or_false(batch == 1), not guard_or_false(width == 1)
    if not by_sequence and not by_position:
        return dense
    if (by_sequence and not same_size(batch, layout.batch)) or (
        by_position and not same_size(width, layout.max_length)
    ):
        raise ValueError(
            f"a dense operand of shape {list(dense.shape)} does not broadcast against "
            f"{layout.batch} rows in dimension {dims[0]} and a ragged size of {layout.max_length} "
            f"in dimension {dims[1]}"
        )
    source = dense.movedim(dims, BATCH_FIRST).flatten(0, 1)
    if by_sequence and by_position:
        index = layout.owners() * width + layout.positions()
        slots = take(source, index, layout.is_real() if layout.has_holes else None, HOLE_FILL)
    else:
        if layout.has_holes:
            source = torch.cat([source, source.new_full((1, *source.shape[1:]), HOLE_FILL)])
        groups = Groups.by_sequence(layout) if by_sequence else Groups.by_position(layout)
        slots = spread_groups(source, groups)
    return slots.unsqueeze(0).movedim(BATCH_FIRST, dims)


def lower(
    operands: list[Any], *, expands: bool = True, fills: bool = False
) -> tuple[list[Any], Layout, Dims]:
    """Turn operands into dense tensors that broadcast slot by slot, in the first one's layout."""
    ragged = [operand for operand in operands if isinstance(operand, VarLenTensor)]
    dense = [o for o in operands if isinstance(o, Tensor) and not isinstance(o, VarLenTensor)]
    rank = max([x._values.dim() for x in ragged] + [tensor.dim() for tensor in dense])
    placed = {
        (x._dims[0] + rank - x._values.dim(), x._dims[1] + rank - x._values.dim()) for x in ragged
    }
    if len(placed) > 1:
        raise UnsupportedOp("on operands whose batch or ragged dimensions do not line up")
    first, dims = ragged[0], placed.pop()
    layout = first._layout
    training = layout.has_holes and records_gradient(operands)

    def lower_one(operand: Any) -> Any:
        if isinstance(operand, VarLenTensor):
            values = values_in(operand, layout)
            if layout.has_holes and (fills or holes_matter(values, training)):
                return fill_holes(values, layout, operand._dims, HOLE_FILL)
            return values
        if not isinstance(operand, Tensor):
            return operand
        values = spread(operand, layout, dims, rank)
        if not (training and expands and operand.requires_grad):
            return values
        # A hole's share of the gradient may be 0 * inf, so it is dropped before the sum.
        if values.dim() == 0:
            values = values.to(first.device, torch.result_type(first._values, values))
        return fill_holes(values[(None,) * (rank - values.dim())], layout, dims, HOLE_FILL)

    return [lower_one(operand) for operand in operands], layout, dims


def _lower_call(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any], Layout, Dims]:
    name = function_name(func)
    # masked_fill's value has to stay a scalar.
    expands = not name.startswith(("masked_fill", "fill"))
    operands = [*args, *kwargs.values()]
    lowered, layout, dims = lower(operands, expands=expands, fills=name in TAKES_PROBABILITIES)
    return lowered[: len(args)], dict(zip(kwargs, lowered[len(args) :])), layout, dims


@implements(
    "__invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __rand__ __ror__ __rxor__",
    "bernoulli alpha_dropout isclose isreal fill",
    "absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh fix greater greater_equal",
    "less less_equal not_equal hardshrink softshrink heaviside",
)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else None
    if len(args) == 1 and not kwargs and x._lengths is None:  # type: ignore[union-attr]
        result, layout, dims = func(unwrap(x)), x._layout, x._dims  # type: ignore[union-attr,arg-type]
    else:
        lowered, keywords, layout, dims = _lower_call(func, args, kwargs)
        result = func(*lowered, **keywords)
    if isinstance(result, tuple):
        return type(result)([wrap(part, layout, dims) for part in result])
    return result if result is NotImplemented else wrap(result, layout, dims)


@implements("zeros_like ones_like full_like empty_like rand_like randn_like randint_like")
def make_like(func: Any, x: VarLenTensor, *args: Any, **kwargs: Any) -> Tensor:
    requires_grad = kwargs.pop("requires_grad", False)
    values = func(x._values, *args, **kwargs)
    made = wrap(values, x._layout.to(values.device), x._dims)
    return made.requires_grad_() if requires_grad else made


@implements("where")
def where(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        raise UnsupportedOp("with only a condition")
    return pointwise(func, *args, **kwargs)


@implements("copy_ fill_ zero_ normal_ uniform_ bernoulli_ __iand__ __ior__ __ixor__ __ifloordiv__")
def in_place(func: Any, x: Any, *args: Any, **kwargs: Any) -> VarLenTensor:
    if not isinstance(x, VarLenTensor):
        raise UnsupportedOp("into a dense tensor")
    training = records_gradient([x, *args, *kwargs.values()])
    if training and x._shares_values and not (x.is_leaf and x.requires_grad):
        raise RuntimeError(
            f"{function_name(func)} would write to values that another tensor shares, which "
            "autograd cannot follow for a VarLenTensor. Use the out-of-place op, or clone() first."
        )
    source = args[0] if function_name(func) == "copy_" and args else None
    if not training and isinstance(source, VarLenTensor) and _same_form(source, x):
        # AOTAutograd writes inputs back this way, and allows no other write in that code.
        return _overwrite(x, source)
    (values, *lowered), keywords, layout, dims = _lower_call(func, (x, *args), kwargs)
    for operand in (*lowered, *keywords.values()):
        if isinstance(operand, Tensor):
            require_backward_mode(operand)
    if not training and not layout.has_holes:
        func(values, *lowered, **keywords)
        return x
    # Autograd keeps the operands, so none of them may be the memory that is about to be written.
    copies = [a.clone() if isinstance(a, Tensor) else a for a in (values, *lowered)]
    return _overwrite(x, wrap(func(*copies, **keywords), layout, dims))


def _same_form(x: VarLenTensor, other: VarLenTensor) -> bool:
    return x._dims == other._dims and x.dim() == other.dim() and x.device == other.device


def _overwrite(x: VarLenTensor, source: VarLenTensor) -> VarLenTensor:
    """Copy through the dispatcher, so that autograd gives ``x`` the history of ``source``."""
    with without_torch_function():
        x.copy_(source)
    return x


@implements("broadcast_tensors")
def broadcast_tensors(func: Any, tensors: Any) -> tuple[VarLenTensor, ...]:
    lowered, layout, dims = lower(list(tensors))
    return tuple(wrap(values, layout, dims) for values in torch.broadcast_tensors(*lowered))


@implements("equal allclose")
def compare_whole(func: Any, x: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
    """Tensors whose sequences differ in length are unequal, whatever their ragged sizes."""
    if not (isinstance(x, VarLenTensor) and isinstance(other, VarLenTensor)):
        raise UnsupportedOp("against a dense tensor")
    if x._dims != other._dims or not torch.equal(x.lengths(), other.lengths()):
        return False
    return func(x.compact().values(), other.compact().values(), *args, **kwargs)


def pointwise_family(name: str) -> Handler | None:
    """Find the handler for an op that the shared table calls pointwise."""
    writes = name.endswith("_") and not name.endswith("__")
    base = name[:-1] if writes else name
    for spelling in (base, base.removeprefix("special_")):
        if any(rowwise.is_pointwise(op) for op, _ in schemas(spelling)):
            return in_place if writes else pointwise
    return None
