"""Scaled dot-product attention on the var-len kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ragged_compile import ops
from ragged_compile._torch.subclasses import guard_or_false
from ragged_compile.tensors.varlen.convert import same_size
from ragged_compile.tensors.varlen.handlers.joining import as_var_len
from ragged_compile.tensors.varlen.handlers.pointwise import implements
from ragged_compile.tensors.varlen.layout import Layout
from ragged_compile.tensors.varlen.tensor import VarLenTensor, from_slots, slots_of
from ragged_compile.tensors.wrapper import UnsupportedOp

HEADS_FIRST = (0, 2)  # [batch, heads, length, width]


def _end_to_end(x: VarLenTensor, layout: Layout) -> Tensor:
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
    """Any of the three may be dense. A dense mask is read at each row's place in its sequence."""
    if isinstance(attn_mask, VarLenTensor):
        attn_mask = attn_mask.to_padded()
    if query.dim() == key.dim() == value.dim() == 3:
        mask = (
            attn_mask.unsqueeze(1) if attn_mask is not None and attn_mask.dim() == 3 else attn_mask
        )
        heads = (tensor.unsqueeze(1) for tensor in (query, key, value))
        return attend(func, *heads, mask, dropout_p, is_causal, scale).squeeze(1)
    tensors = (query, key, value)
    if any(t.dim() != 4 or getattr(t, "_dims", HEADS_FIRST) != HEADS_FIRST for t in tensors):
        raise UnsupportedOp("except on [rows, heads, length, width] or [rows, length, width]")

    batch = next((t.shape[0] for t in tensors if isinstance(t, VarLenTensor)), query.shape[0])
    q, k, v = (
        t if isinstance(t, VarLenTensor) else as_var_len(t.expand(batch, -1, -1, -1), HEADS_FIRST)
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
        return output.view(batch, query.shape[2], *output.shape[1:]).transpose(1, 2)
    return from_slots(q._layout.rearrange(output, queries), q._layout, HEADS_FIRST)
