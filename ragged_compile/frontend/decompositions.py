"""Ops that the passes do not know, written in terms of ops that they do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile import ops
from ragged_compile._torch.graphs import arguments
from ragged_compile.aten.encoder_layer import encoder_layer
from ragged_compile.ops import support
from ragged_compile.rewrite.match import fake_value, rank

aten = torch.ops.aten

_KEY_PADDING_MASK, _FULL_MASK = 1, 2

_ALWAYS: dict[Any, Callable[..., Any]] = {
    aten.view_as.default: lambda x, other: x.view(other.shape),
    aten.reshape_as.default: lambda x, other: x.reshape(other.shape),
    aten.expand_as.default: lambda x, other: x.expand(other.shape),
    aten.broadcast_to.default: lambda x, sizes: x.expand(sizes),
    aten.type_as.default: lambda x, other: x.to(other.device, other.dtype),
    aten.swapaxes.default: torch.transpose,
    aten.swapdims.default: torch.transpose,
    aten.linalg_matmul.default: torch.matmul,
    aten.concat.default: torch.cat,
    aten.concatenate.default: torch.cat,
}


def decomposition_of(node: Node) -> Callable[..., Any] | None:
    """A function of the node's own arguments that does what the node does."""
    if node.target is aten.pad.default and arguments(node)["mode"] == "constant":
        return lambda x, pad, mode=None, value=None: aten.constant_pad_nd(x, pad, value or 0)
    if node.target is aten.index_put_.default and _is_masked_fill(arguments(node)):
        return _fill_where
    if node.target is aten._transformer_encoder_layer_fwd.default:
        named = arguments(node)
        known_mask = named["mask"] is None or named["mask_type"] in (_KEY_PADDING_MASK, _FULL_MASK)
        plain = support.ATTENTION.runs_on(fake_value(node).device) and not node.meta["autocast"]
        return _encoder_layer if known_mask and plain else None
    return _ALWAYS.get(node.target)


def _is_masked_fill(named: dict[str, Any]) -> bool:
    (index, *others), target, fill = named["indices"], named["self"], named["values"]
    if others or index is None or named["accumulate"] or rank(fill) > 0:
        return False
    same_place = fake_value(index).device == fake_value(target).device
    return same_place and (fake_value(index).dtype, fake_value(fill).dtype) == (
        torch.bool,
        fake_value(target).dtype,
    )


def _fill_where(x: Tensor, indices: list[Tensor], fill: Tensor, accumulate: bool = False) -> Tensor:
    """``x[mask] = number``"""
    (mask,) = indices
    return x.masked_fill_(mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim())), fill)


def _attend_as_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, mask_type: int | None
) -> Tensor:
    """The fused op hides a key wherever the mask, even of floats, is not 0; all hidden is NaN."""
    seen = None if mask is None else mask == 0
    if seen is not None and mask_type == _KEY_PADDING_MASK:
        seen = seen[:, None, None]
    return ops.dense_attention(query, key, value, mask=seen, nan_if_empty=True)


def _encoder_layer(*args: Any, **kwargs: Any) -> Tensor:
    return encoder_layer(_attend_as_fused, *args, **kwargs)
