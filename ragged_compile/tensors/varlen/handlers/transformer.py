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

from ragged_compile.aten.encoder_layer import encoder_layer
from ragged_compile.tensors.varlen.handlers.attention import HEADS_FIRST, attend
from ragged_compile.tensors.varlen.handlers.joining import as_var_len
from ragged_compile.tensors.varlen.handlers.pointwise import implements
from ragged_compile.tensors.varlen.tensor import BATCH_FIRST, VarLenTensor
from ragged_compile.tensors.wrapper import UnsupportedOp

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


def _padded_weights(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool) -> Tensor:
    """Return ``[batch, heads, queries, keys]``, with zeros beyond the ends of each sequence."""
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


def _fused_bias(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """The fused ops get a mask of the keys, ``[batch, keys]``, or one with all four dimensions."""
    bias = None if mask is None else _as_bias(mask, query.dtype)
    return bias[:, None, None] if bias is not None and bias.dim() == 2 else bias


def _project_heads(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], bias: Tensor | None, heads: int
) -> list[Tensor]:
    """Turn three ``[batch, length, width]`` inputs into queries, keys and values."""
    if any(getattr(x, "_dims", BATCH_FIRST) != BATCH_FIRST or x.dim() != 3 for x in inputs):
        raise UnsupportedOp("on [rows, length, width] unless the module has batch_first=True")
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip(inputs, weights, biases)
    ]


@implements(F.multi_head_attention_forward)
def multi_head(func: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Inputs are ``[length, batch, width]``."""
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
    q, k, v = _project_heads((query, key, value), in_weight.chunk(3), in_bias, heads)
    bias = _fused_bias(mask, q)
    mixed = attend(func, q, k, v, bias).transpose(1, 2).flatten(2)
    output = F.linear(mixed, out_weight, out_bias)
    if not need_weights:
        return output, None
    padded = _padded_weights(q, k, bias, causal=False)
    return output, padded.mean(1) if average_attn_weights else padded


@implements("_transformer_encoder_layer_fwd")
def fused_encoder_layer(func: Any, *args: Any) -> Tensor:
    return encoder_layer(
        lambda q, k, v, mask, _: attend(func, q, k, v, _fused_bias(mask, q)), *args
    )
