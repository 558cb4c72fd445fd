"""``_transformer_encoder_layer_fwd``, the op that ``nn.TransformerEncoderLayer`` infers with."""

from __future__ import annotations

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor


def encoder_layer(
    attention: Callable[[Tensor, Tensor, Tensor, Tensor | None, int | None], Tensor],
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
    """Decompose the op around ``attention(query, key, value, mask, mask_type)``."""

    def attend(x: Tensor) -> Tensor:
        parts = F.linear(x, qkv_weight, qkv_bias).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
        mixed = attention(query, key, value, mask, mask_type)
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
