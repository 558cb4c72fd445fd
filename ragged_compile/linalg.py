"""``multi_dot`` and ``matprod``: products of many matrices, in a good order."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ragged_compile.ops.chain import MATPROD, MULTI_DOT

__all__ = ["matprod", "multi_dot"]


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """``tensors[0] @ tensors[1] @ ...``, in the order that takes the fewest multiplications.

    Unlike in ``torch.linalg.multi_dot``, the matrices may have batch dimensions, which broadcast.
    The first tensor may be a vector, which counts as one row throughout, and the last as one
    column. Compiled with dynamic sizes, one graph picks the order anew for each call.
    """
    _check_chain(tensors)
    factors = [_under_autocast(tensor) for tensor in tensors]
    starts_with_vector, ends_with_vector = factors[0].dim() == 1, factors[-1].dim() == 1
    _check_dtypes(factors)
    if starts_with_vector:
        factors[0] = factors[0].unsqueeze(0)
    if ends_with_vector:
        factors[-1] = factors[-1].unsqueeze(1)
    product = MULTI_DOT(factors)
    if starts_with_vector:
        product = product.squeeze(-2)
    return product.squeeze(-1) if ends_with_vector else product


def matprod(x: Tensor, dim: int = 0) -> Tensor:
    """The product ``x[0] @ x[1] @ ...`` of the square matrices along ``dim``.

    ``dim`` is any dimension but the last two. Neighbours are multiplied pairwise, so ``n`` matrices
    take about ``log2(n)`` batched calls. The product of no matrices is the identity.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"matprod needs a tensor, but got {type(x).__name__}.")
    if x.dim() < 3 or x.shape[-1] != x.shape[-2]:
        raise ValueError(
            "matprod needs a stack of square matrices, [..., n, n] with 3 or more dimensions, "
            f"but got shape {list(x.shape)}. For matrices of different shapes, use multi_dot."
        )
    dim = operator.index(dim)
    if not (0 <= dim < x.dim() - 2 or -x.dim() <= dim < -2):
        raise ValueError(
            f"dim must be one of the first {x.dim() - 2} dimensions of x, since the last two hold "
            f"the matrices, but got {dim}."
        )
    return MATPROD(_under_autocast(x).movedim(dim, 0))


def _under_autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    is_lowered = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_lowered else tensor


def _check_chain(tensors: Sequence[Tensor]) -> None:
    if not isinstance(tensors, list | tuple | torch.nn.ParameterList):
        raise TypeError(f"multi_dot needs a list of tensors, but got {type(tensors).__name__}.")
    if len(tensors) < 2:
        raise ValueError(f"multi_dot needs at least 2 tensors, but got {len(tensors)}.")
    batch: dict[int, int] = {}
    for place, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"tensors[{place}] is a {type(tensor).__name__}, not a tensor.")
        if tensor.dim() < (1 if place in (0, len(tensors) - 1) else 2):
            raise ValueError(
                f"tensors[{place}] has shape {list(tensor.shape)}, but must be a matrix or a batch "
                "of them. Only the first and the last may be vectors."
            )
        if place and tensors[place - 1].shape[-1] != tensor.shape[-min(tensor.dim(), 2)]:
            raise ValueError(
                f"tensors[{place - 1}] and tensors[{place}] cannot be multiplied: their shapes are "
                f"{list(tensors[place - 1].shape)} and {list(tensor.shape)}."
            )
        for dim in range(-tensor.dim(), -2):
            if (
                tensor.shape[dim] != 1
                and batch.setdefault(dim, tensor.shape[dim]) != tensor.shape[dim]
            ):
                raise ValueError(
                    f"The batch of tensors[{place}], {list(tensor.shape[:-2])}, does not broadcast "
                    f"with an earlier one, which has size {batch[dim]} in dimension {dim}."
                )


def _check_dtypes(tensors: Sequence[Tensor]) -> None:
    for place, tensor in enumerate(tensors):
        if tensor.dtype != tensors[0].dtype:
            raise TypeError(
                f"multi_dot needs one dtype, but tensors[0] is {tensors[0].dtype} and "
                f"tensors[{place}] is {tensor.dtype}."
            )
