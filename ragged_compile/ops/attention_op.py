"""The one attention contract: sequences of any length, a table of key rows, grouped heads."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ragged_compile._torch.shapes import provably
from ragged_compile.ops import attention_reference
from ragged_compile.ops.attention_call import AttentionCall, check_shapes
from ragged_compile.ops.library import (
    define_public_op,
    define_raw_op,
    needs_gradient,
)

_TENSOR_COUNT = AttentionCall._fields.index("fill")
_BIAS = AttentionCall._fields.index("bias")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    *,
    key_rows: Tensor | None = None,
    value_rows: Tensor | None = None,
    query_positions: Tensor | None = None,
    key_positions: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    fill: float = -math.inf,
    scale: float | None = None,
    causal: bool = False,
    dropout_p: float = 0.0,
    nan_if_empty: bool = False,
) -> Tensor:
    """Attend within each sequence, and return ``[query rows, query heads, value width]``.

    ``query``, ``key`` and ``value`` are ``[rows, heads, width]``, or pools of shape
    ``[pages, page, heads, width]`` whose rows are counted page by page. Each key or value head
    serves a run of adjacent query heads.

    Sequence ``b`` has the query rows ``query_offsets[b]:query_offsets[b + 1]`` and the key entries
    ``key_offsets[b]:key_offsets[b + 1]``. An entry is a row, or an index into ``key_rows``. Values
    are in the same rows as their keys, unless ``value_rows`` says otherwise.

    A score is ``where(mask, scale * q @ k + bias, fill)``. ``mask`` and ``bias`` broadcast to
    ``[sequences, heads, queries, keys]`` and are read at the positions, which default to the index
    within the sequence. ``causal`` removes the keys at later positions than the query.

    A query with no score above ``-inf`` gives zeros, or NaN under ``nan_if_empty``. A row outside
    every sequence gives zeros.
    """
    return torch.ops.ragged.attention.default(
        query,
        key,
        value,
        query_offsets,
        key_offsets,
        key_rows=key_rows,
        value_rows=value_rows,
        query_positions=query_positions,
        key_positions=key_positions,
        mask=mask,
        bias=bias,
        fill=fill,
        scale=scale,
        causal=causal,
        dropout_p=dropout_p,
        nan_if_empty=nan_if_empty,
    )


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    key_batch: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    fill: float = -math.inf,
    scale: float | None = None,
    causal: bool = False,
    dropout_p: float = 0.0,
    nan_if_empty: bool = False,
) -> Tensor:
    """`attention` on ``[batch, heads, length, width]`` tensors, none of which is copied.

    Batch ``b`` reads the keys and values of batch ``key_batch[b]``. The result is the transpose of
    a contiguous ``[batch, length, heads, width]`` tensor.
    """
    return torch.ops.ragged.dense_attention.default(
        query,
        key,
        value,
        key_batch=key_batch,
        mask=mask,
        bias=bias,
        fill=fill,
        scale=scale,
        causal=causal,
        dropout_p=dropout_p,
        nan_if_empty=nan_if_empty,
    )


def _as_sequences(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    key_batch: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if not query.dim() == key.dim() == value.dim() == 4:
        shapes = [list(tensor.shape) for tensor in (query, key, value)]
        raise ValueError(f"query, key and value must be [batch, heads, length, width]: {shapes}")
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    key_rows = None
    if key_batch is None:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    else:
        starts = key_batch.expand(batch).to(torch.int64)[:, None] * keys
        key_rows = (starts + torch.arange(keys, device=key.device)).view(batch * keys)

    def over_scores(operand: Tensor | None) -> Tensor | None:
        if operand is None:
            return None
        operand = operand[(None,) * (4 - operand.dim())]
        for size, full in zip(operand.shape[2:], (queries, keys)):
            if provably(size != 1) and provably(size != full):
                raise ValueError(
                    f"a mask or bias of shape {list(operand.shape)} does not broadcast to "
                    f"{queries} queries and {keys} keys"
                )
        return operand

    steps = torch.arange(batch + 1, device=query.device)
    output = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        steps * queries,
        steps * keys,
        key_rows=key_rows,
        mask=over_scores(mask),
        bias=over_scores(bias),
        **options,
    )
    return output.view(batch, queries, heads, value.shape[3]).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        output, stats = torch.ops.ragged._attention_with_stats.default(*call)
        ctx.save_for_backward(output, stats, *call[:_TENSOR_COUNT])
        ctx.options = call[_TENSOR_COUNT:]
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, stats, *tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad
        found = torch.ops.ragged._attention_backward.default(
            *tensors, *ctx.options, grad, output, stats, needs[_BIAS]
        )
        grads = dict(zip((0, 1, 2, _BIAS), found))
        return tuple(grads[index] if needed else None for index, needed in enumerate(needs))


def _choose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    *,
    fill: float | None = None,
    **options: Any,
) -> Tensor:
    # A schema cannot spell a default of -inf.
    options["fill"] = -math.inf if fill is None else fill
    # Drawing the seed here leaves the raw ops pure, so they may be merged or recomputed.
    dropout_p = options.get("dropout_p", 0.0)
    seed = torch.randint(2**62, (), device=query.device) if dropout_p > 0 else None
    call = AttentionCall(
        query, key, value, query_offsets, key_offsets, seed=seed, **(_DEFAULTS | options)
    )
    if needs_gradient(query, key, value, call.bias):
        return _Attention.apply(*call)
    return torch.ops.ragged._attention.default(*call)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*arguments)
    check_shapes(call)
    output = call.query.new_empty(call.output_shape)
    return output, output.new_empty((*output.shape[:2], 2), dtype=call.accumulator)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = AttentionCall(*arguments[:-4])
    bias = call.bias if arguments[-1] and call.bias is not None else call.query.new_empty(0)
    return tuple(tensor.new_empty(tensor.shape) for tensor in (*call[:3], bias))


_DEFAULTS: dict[str, Any] = attention.__kwdefaults__ or {}
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets"
_RAW = (
    f"{_OPERANDS}, Tensor? key_rows, Tensor? value_rows, Tensor? query_positions, "
    "Tensor? key_positions, Tensor? mask, Tensor? bias, Tensor? seed, float fill, float? scale, "
    "bool causal, float dropout_p, bool nan_if_empty"
)
define_raw_op(
    "_attention",
    f"({_RAW}) -> Tensor",
    lambda *call: attention_reference.forward(AttentionCall(*call))[0],
    lambda *call: _fake_forward(*call)[0],
)
define_raw_op(
    "_attention_with_stats",
    f"({_RAW}) -> (Tensor, Tensor)",
    lambda *call: attention_reference.forward(AttentionCall(*call)),
    _fake_forward,
)
define_raw_op(
    "_attention_backward",
    f"({_RAW}, Tensor grad, Tensor output, Tensor stats, bool bias_needs_grad)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *call: attention_reference.backward(AttentionCall(*call[:-4]), *call[-4:]),
    _fake_backward,
)
_SCORING = (
    "Tensor? mask=None, Tensor? bias=None, float? fill=None, float? scale=None, bool causal=False, "
    "float dropout_p=0.0, bool nan_if_empty=False"
)
define_public_op(
    "attention",
    f"({_OPERANDS}, *, Tensor? key_rows=None, Tensor? value_rows=None, "
    f"Tensor? query_positions=None, Tensor? key_positions=None, {_SCORING}) -> Tensor",
    _choose,
)
define_public_op(
    "dense_attention",
    f"(Tensor query, Tensor key, Tensor value, *, Tensor? key_batch=None, {_SCORING}) -> Tensor",
    _as_sequences,
)
