"""Scaled dot-product attention on the var-len kernel, and ``nn.MultiheadAttention`` on top."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile import ops
from ragged_compile._torch.subclasses import guard_or_false
from ragged_compile.tensors.handlers.joining import as_var_len
from ragged_compile.tensors.handlers.pointwise import implements
from ragged_compile.tensors.layout import RowLayout
from ragged_compile.tensors.packing import same_size
from ragged_compile.tensors.varlen import VarLenTensor, from_slots, slots_of
from ragged_compile.tensors.wrapper import UnsupportedOp

HEADS_FIRST = (0, 2)  # [rows, heads, length, width]


def _end_to_end(x: VarLenTensor, layout: RowLayout) -> Tensor:
    slots = layout.rearrange(slots_of(x), x._layout)
    device = slots.device.type
    if slots.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return slots.to(torch.get_autocast_dtype(device))
    return slots


@implements("scaled_dot_product_attention")
def attend(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Any of the three may be dense. A dense mask is read at each item's position in its row."""
    if isinstance(attn_mask, VarLenTensor):
        attn_mask = attn_mask.to_padded()
    if query.dim() == key.dim() == value.dim() == 3:
        mask = (
            attn_mask.unsqueeze(1) if attn_mask is not None and attn_mask.dim() == 3 else attn_mask
        )
        heads = (tensor.unsqueeze(1) for tensor in (query, key, value))
        return attend(func, *heads, mask, dropout_p, is_causal, scale).squeeze(1)  # type: ignore[call-arg]
    tensors = (query, key, value)
    if any(t.dim() != 4 or getattr(t, "_dims", HEADS_FIRST) != HEADS_FIRST for t in tensors):
        raise UnsupportedOp("except on [rows, heads, length, width] or [rows, length, width]")

    rows = next((t.shape[0] for t in tensors if isinstance(t, VarLenTensor)), query.shape[0])
    q, k, v = (
        t if isinstance(t, VarLenTensor) else as_var_len(t.expand(rows, -1, -1, -1), HEADS_FIRST)
        for t in tensors
    )
    if not same_size(q.shape[0], k.shape[0]):
        raise ValueError(f"query has {q.shape[0]} rows, but key has {k.shape[0]}")
    for name, tensor in (("key", k), ("value", v)):
        if not enable_gqa and tensor.shape[1] != q.shape[1] and tensor.shape[1] != 1:
            raise ValueError(
                f"query has {q.shape[1]} heads, but {name} has {tensor.shape[1]}. "
                "For grouped heads, pass enable_gqa=True."
            )

    queries = q._layout.compacted()
    keys = queries if k._layout is q._layout else k._layout.compacted()
    scores: dict[str, Any] = {}
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())]
        for size, bound in zip(attn_mask.shape[2:], (queries.max_length, keys.max_length)):
            if not guard_or_false(size == 1) and not same_size(size, bound):
                raise ValueError(
                    f"attn_mask of shape {list(attn_mask.shape)} does not broadcast to "
                    f"{queries.max_length} queries and {keys.max_length} keys"
                )
        scores["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    output = ops.attention(
        _end_to_end(q, queries),
        _end_to_end(k, keys),
        _end_to_end(v, keys),
        queries.offsets,
        keys.offsets,
        scale=scale,
        causal=is_causal,
        dropout_p=dropout_p,
        **scores,
    )
    if not isinstance(query, VarLenTensor):
        return output.view(rows, query.shape[2], *output.shape[1:]).transpose(1, 2)
    return from_slots(q._layout.rearrange(output, queries), q._layout, HEADS_FIRST)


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


_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)


@implements(F.multi_head_attention_forward)
def multi_head(func: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Torch's own version merges the batch with the heads. Inputs are ``[length, rows, width]``."""
    bound = _MULTI_HEAD.bind(*args, **kwargs)
    bound.apply_defaults()
    call = bound.arguments
    extras = [name for name in ("bias_k", "static_k", "static_v") if call[name] is not None]
    if extras or call["add_zero_attn"]:
        raise UnsupportedOp(f"with {extras[0] if extras else 'add_zero_attn'}")
    inputs = [call[name] for name in ("query", "key", "value")]
    if any(getattr(x, "_dims", (1, 0)) != (1, 0) or x.dim() != 3 for x in inputs):
        raise UnsupportedOp("on [rows, length, width] unless the module has batch_first=True")

    heads, dtype = call["num_heads"], inputs[0].dtype
    if call["use_separate_proj_weight"]:
        weights = [call[f"{name}_proj_weight"] for name in "qkv"]
    else:
        weights = call["in_proj_weight"].chunk(3)
    biases = [None] * 3 if call["in_proj_bias"] is None else call["in_proj_bias"].chunk(3)
    q, k, v = (
        F.linear(x.transpose(0, 1), weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip(inputs, weights, biases)
    )

    bias, causal = None, bool(call["is_causal"])
    if call["attn_mask"] is not None and not causal:
        bias = _as_bias(call["attn_mask"], dtype)
        bias = bias.unflatten(0, (-1, heads)) if bias.dim() == 3 else bias
    if call["key_padding_mask"] is not None:
        hidden = _as_bias(call["key_padding_mask"], dtype)[:, None, None]
        bias = hidden if bias is None else bias + hidden
    dropout_p = call["dropout_p"] if call["training"] else 0.0
    mixed = attend(func, q, k, v, bias, dropout_p, causal).transpose(1, 2).flatten(2)
    output = F.linear(mixed, call["out_proj_weight"], call["out_proj_bias"]).transpose(0, 1)
    if not call["need_weights"]:
        return output, None
    padded = _padded_weights(q, k, bias, causal)
    return output, padded.mean(1) if call["average_attn_weights"] else padded
