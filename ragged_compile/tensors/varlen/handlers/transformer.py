"""What ``nn.MultiheadAttention`` and ``nn.TransformerEncoderLayer`` call.

Torch's own versions merge the batch with the heads. In eager the modules avoid their fused ops for
a subclass, but Dynamo does not tell them that they have one.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.tensors.varlen.handlers.attention import HEADS_FIRST, attend
from ragged_compile.tensors.varlen.handlers.joining import as_var_len
from ragged_compile.tensors.varlen.handlers.pointwise import implements
from ragged_compile.tensors.varlen.tensor import ROWS_FIRST, VarLenTensor
from ragged_compile.tensors.wrapper import UnsupportedOp

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def _padded_weights(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool) -> Tensor:
    """Return ``[rows, heads, queries, keys]``, with zeros beyond the ends of each row."""
    q, k = as_var_len(query, HEADS_FIRST), as_var_len(key, HEADS_FIRST)
    real_queries, real_keys = (torch.ones_like(t[:, :1, :, :1], dtype=torch.bool) for t in (q, k))
    visible = real_queries.to_padded() & real_keys.to_padded().mT  # type: ignore[attr-defined]
    visible = visible.tril() if causal else visible
    scores = q.to_padded() @ k.to_padded().mT / math.sqrt(q.shape[-1])
    scores = scores if bias is None else scores + bias
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In ``nn.MultiheadAttention``, true hides a key."""
    mask = mask.to_padded() if isinstance(mask, VarLenTensor) else mask
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)


def _project_heads(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None, heads: int
) -> list[Tensor]:
    """Turn three ``[rows, length, width]`` inputs into queries, keys and values."""
    if any(getattr(x, "_dims", ROWS_FIRST) != ROWS_FIRST or x.dim() != 3 for x in inputs):
        raise UnsupportedOp("on [rows, length, width] unless the module has batch_first=True")
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip(inputs, weights, biases)
    ]


@implements(F.multi_head_attention_forward)
def multi_head(func: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Inputs are ``[length, rows, width]``."""
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    call = bound.arguments
    extras = [name for name in ("bias_k", "static_k", "static_v") if call[name] is not None]
    if extras or call["add_zero_attn"]:
        raise UnsupportedOp(f"with {extras[0] if extras else 'add_zero_attn'}")
    causal = bool(call["is_causal"])
    if causal and call["attn_mask"] is None:
        # The fused ops are given only the mask, so a compiled call could not honour the hint.
        raise ValueError("is_causal is only a hint to this module: pass the causal mask as well")

    heads = call["num_heads"]
    if call["use_separate_proj_weight"]:
        weights = [call[f"{name}_proj_weight"] for name in "qkv"]
    else:
        weights = call["in_proj_weight"].chunk(3)
    inputs = [call[name].transpose(0, 1) for name in ("query", "key", "value")]
    q, k, v = _project_heads(inputs, weights, call["in_proj_bias"], heads)

    bias = None
    if call["attn_mask"] is not None and not causal:
        bias = _as_bias(call["attn_mask"], q.dtype)
        bias = bias.unflatten(0, (-1, heads)) if bias.dim() == 3 else bias
    if call["key_padding_mask"] is not None:
        hidden = _as_bias(call["key_padding_mask"], q.dtype)[:, None, None]
        bias = hidden if bias is None else bias + hidden
    dropout_p = call["dropout_p"] if call["training"] else 0.0
    mixed = attend(func, q, k, v, bias, dropout_p, causal).transpose(1, 2).flatten(2)
    output = F.linear(mixed, call["out_proj_weight"], call["out_proj_bias"]).transpose(0, 1)
    if not call["need_weights"]:
        return output, None
    padded = _padded_weights(q, k, bias, causal)
    return output, padded.mean(1) if call["average_attn_weights"] else padded


@implements("_native_multi_head_attention")
def fused_attention(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The modules pass a mask of the keys, ``[rows, keys]``, or one with all four dimensions."""
    q, k, v = _project_heads((query, key, value), in_weight.chunk(3), in_bias, heads)
    bias = None if mask is None else _as_bias(mask, q.dtype)
    if bias is not None and bias.dim() == 2:
        bias = bias[:, None, None]
    mixed = attend(func, q, k, v, bias).transpose(1, 2).flatten(2)
    output = F.linear(mixed, out_weight, out_bias)
    if not need_weights:
        return output, None
    padded = _padded_weights(q, k, bias, causal=False)
    return output, padded.mean(1) if average_attn_weights else padded


@implements("_transformer_encoder_layer_fwd")
def fused_encoder_layer(func: Any, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norm1, norm2, up, down = (rest[start : start + 2] for start in range(7, 15, 2))
    mask = rest[15] if len(rest) > 15 else None

    def attention(x: Tensor) -> Tensor:
        operands = (x, x, x, width, heads, *projections, mask)
        return fused_attention(func, *operands, need_weights=False)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), *down)

    for layer, (weight, bias) in ((attention, norm1), (feed_forward, norm2)):
        if norm_first:
            x = x + layer(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + layer(x), (width,), weight, bias, eps)
    return x
