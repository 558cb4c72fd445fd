"""The ATen ops that treat rows alike and apart, for padding removal and for ``VarLenTensor``.

Such an op gives the same rows whether it is run on a padded batch or on the packed rows, provided
that the rows lie along none of the dimensions that it works across.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from . import overloads

Arguments = Mapping[str, Any]


# Element by element, although torch does not tag them so.
_UNTAGGED_POINTWISE = frozenset(
    overloads("""
        __and__.Tensor __and__.Scalar __or__.Tensor __or__.Scalar __xor__.Tensor __xor__.Scalar
        _to_copy to.dtype to.dtype_layout to.device contiguous clone detach alias
        dropout native_dropout gelu silu mish elu selu celu relu6 leaky_relu hardswish hardsigmoid
        hardtanh softplus log_sigmoid threshold floor_divide floor_divide.Scalar rsub.Tensor
        rsub.Scalar masked_fill.Scalar masked_fill.Tensor where.self where.Scalar where.ScalarSelf
        where.ScalarOther zeros_like ones_like full_like max.other min.other
        multiply.Tensor divide.Tensor true_divide.Tensor subtract.Tensor negative
    """)
)


def is_pointwise(op: Any) -> bool:
    """Whether each element of the result depends only on the operands' elements at its place."""
    return op in _UNTAGGED_POINTWISE or torch.Tag.pointwise in getattr(op, "tags", ())


@dataclass(frozen=True)
class Along:
    """How one call works across some dimensions, and leaves the others apart.

    The other dimensions keep their order, and lead the result's.
    """

    rows: tuple[str, ...]  # the arguments that hold rows, all of one rank
    dims: frozenset[int]  # the dimensions worked across, counted from 0
    dropped: bool  # whether the result lacks them


_Dims = Callable[[Arguments, int], Iterable[int]]


def _dim_argument(arguments: Arguments, rank: int) -> Iterable[int]:
    dim = arguments["dim"]
    return [dim] if isinstance(dim, int) else dim or range(rank)


def _normalized(arguments: Arguments, rank: int) -> Iterable[int]:
    return range(rank - len(arguments["normalized_shape"]), rank)


def _padded(arguments: Arguments, rank: int) -> Iterable[int]:
    return range(rank - len(arguments["pad"]) // 2, rank)


_FAMILIES: tuple[tuple[str, tuple[str, ...], _Dims], ...] = (
    ("linear", ("input",), lambda arguments, rank: [-1]),
    ("embedding", ("indices",), lambda arguments, rank: []),
    ("layer_norm native_layer_norm rms_norm", ("input",), _normalized),
    ("constant_pad_nd", ("self",), _padded),
    ("gather", ("self", "index"), _dim_argument),
    (
        """
        softmax.int log_softmax.int _softmax _log_softmax _safe_softmax cumsum cumprod glu
        slice.Tensor narrow index_select split.Tensor split_with_sizes chunk topk
        sum.dim_IntList mean.dim prod.dim_int amax amin max.dim min.dim argmax argmin any.dim
        all.dim logsumexp var.correction var.dim std.correction std.dim var_mean.correction
        linalg_vector_norm norm.ScalarOpt_dim select.int unbind.int
        """,
        ("self",),
        _dim_argument,
    ),
)
_ALONG = {op: (rows, dims) for names, rows, dims in _FAMILIES for op in overloads(names)}
ALONG_DIMS = frozenset(_ALONG)
_ALWAYS_DROP = frozenset(overloads("select.int unbind.int"))


def along(op: Any, arguments: Arguments, rank_of: Callable[[Any], int]) -> Along | None:
    """Describe a call, given all its arguments by schema name, or return None for another op."""
    if op not in _ALONG:
        return None
    rows, dims = _ALONG[op]
    rank = rank_of(arguments[rows[0]])
    dropped = op in _ALWAYS_DROP or not arguments.get("keepdim", True)
    return Along(rows, frozenset(dim % max(rank, 1) for dim in dims(arguments, rank)), dropped)
