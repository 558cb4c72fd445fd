"""Ops that the passes do not know, written in terms of ops that they do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ragged_compile import ops
from ragged_compile._torch.graphs import arguments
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


def plain_spelling(node: Node) -> Callable[..., Any] | None:
    """A function of the node's own arguments that does what the node does."""
    if node.target is aten.pad.default and arguments(node)["mode"] == "constant":
        return lambda x, pad, mode=None, value=None: aten.constant_pad_nd(x, pad, value or 0)
    if node.target is aten.index_put_.default and _is_masked_fill(arguments(node)):
        return _fill_where
    if node.target is aten._transformer_encoder_layer_fwd.default:
        named = arguments(node)
        known_mask = named["mask"] is None or named["mask_type"] in (_KEY_PADDING_MASK, _FULL_MASK)
        plain = fake_value(node).device.type == "cpu" and not node.meta["autocast"]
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


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: Tensor,
    first_norm_bias: Tensor,
    second_norm_weight: Tensor,
    second_norm_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The one op that ``nn.TransformerEncoderLayer`` runs in inference.

    It hides a key wherever the mask is not 0, even a float mask, and gives NaN if it hides all.
    """
    seen = None if mask is None else mask == 0
    if seen is not None and mask_type == _KEY_PADDING_MASK:
        seen = seen[:, None, None]

    def attend(x: Tensor) -> Tensor:
        parts = F.linear(x, qkv_weight, qkv_bias).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
        mixed = ops.dense_attention(query, key, value, mask=seen, nan_if_empty=True)
        return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        activation = F.gelu if use_gelu else F.relu
        return F.linear(activation(F.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, weight, bias in (
        (attend, first_norm_weight, first_norm_bias),
        (feed_forward, second_norm_weight, second_norm_bias),
    ):
        if norm_first:
            x = block(F.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x
