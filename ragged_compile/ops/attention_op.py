"""The one attention contract: sequences of any length, a table of key rows, grouped heads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.shapes import provably
from ragged_compile.ops import attention_reference as reference
from ragged_compile.ops.attention_call import (
    CALL_DEFAULTS,
    CALL_SCHEMA,
    OPERANDS,
    AttentionCall,
    check_shapes,
)
from ragged_compile.ops.dropout import draw_seeds
from ragged_compile.ops.library import define_public_op, define_raw_op, needs_gradient
from ragged_compile.ops.scoring import SCORING_KEYWORDS, SETTINGS, with_defaults, without_none

_BIAS = OPERANDS.index("bias")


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
    seeds: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Attend within each sequence, and return ``[query rows, query heads, value width]``.

    ``query``, ``key`` and ``value`` are ``[rows, heads, width]``, or pools of shape
    ``[pages, page, heads, width]`` whose rows are counted page by page. Each key or value head
    serves a run of adjacent query heads.

    Sequence ``b`` has the query rows ``query_offsets[b]:query_offsets[b + 1]`` and the key entries
    ``key_offsets[b]:key_offsets[b + 1]``. An entry is a row, or an index into ``key_rows``. Values
    are in the same rows as their keys, unless ``value_rows`` says otherwise.

    ``mask`` and ``bias`` broadcast to ``[sequences, heads, queries, keys]`` and are read at the
    positions, which default to the index within the sequence. ``settings`` are the fields of
    `Scoring`. A row outside every sequence gives zeros.

    Dropout hashes the positions with ``seeds`` of shape ``[sequences, heads, 1, 1]``, as
    ops/dropout.py says. They are drawn here if none are given.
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
        seeds=seeds,
        **with_defaults(settings),
    )


def batched_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    *,
    key_count: int | None = None,
    **arguments: Any,
) -> Tensor:
    """`attention` where a side that has no offsets is ``[sequences, length, heads, width]``.

    The result has the form of the query. With ``key_count``, each sequence has that many entries
    in ``key_rows``, and the keys and values are any pools.
    """
    sequences = query.shape[0] if query_offsets is None else query_offsets.shape[0] - 1
    if query_offsets is None or key_offsets is None:
        steps = torch.arange(sequences + 1, device=query.device)
    offsets = steps * query.shape[1] if query_offsets is None else query_offsets
    if key_offsets is None:
        key_offsets = steps * (key.shape[1] if key_count is None else key_count)
    output = attention(query, key, value, offsets, key_offsets, **arguments)
    return output.view(*query.shape[:3], value.shape[-1]) if query_offsets is None else output


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    key_batch: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    seeds: Tensor | None = None,
    **settings: Any,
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
        seeds=seeds,
        **with_defaults(settings),
    )


def _as_sequences(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    key_batch: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    seeds: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    if not query.dim() == key.dim() == value.dim() == 4:
        shapes = [list(tensor.shape) for tensor in (query, key, value)]
        raise ValueError(f"query, key and value must be [batch, heads, length, width]: {shapes}")
    batch, _, queries, _ = query.shape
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

    return batched_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        key_rows=key_rows,
        mask=over_scores(mask),
        bias=over_scores(bias),
        seeds=seeds,
        **without_none(settings),
    ).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        output, stats = torch.ops.ragged._attention_with_stats.default(*call)
        ctx.save_for_backward(output, stats, *call[: len(OPERANDS)])
        ctx.options = call[len(OPERANDS) :]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, stats, *tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad
        found = torch.ops.ragged._attention_backward.default(
            *tensors, *ctx.options, grad, output, stats, needs[_BIAS]
        )
        grads = dict(zip((0, 1, 2, _BIAS), found))
        return tuple(grads[index] if needed else None for index, needed in enumerate(needs))


def _dispatch_autograd(*operands: Tensor, **keywords: Any) -> Tensor:
    if keywords.get("dropout_p", 0.0) > 0 and keywords.get("seeds") is None:
        # Drawing here leaves the raw ops pure, so they may be merged or recomputed.
        query, _, _, offsets, _ = operands
        keywords["seeds"] = draw_seeds((offsets.shape[0] - 1, query.shape[-2]), query.device)
    arguments = (*operands, *(CALL_DEFAULTS | without_none(keywords)).values())
    if needs_gradient(*operands[:3], keywords.get("bias")):
        return _Attention.apply(*arguments)
    return torch.ops.ragged._attention.default(*arguments)


def _fake_forward(call: AttentionCall) -> tuple[Tensor, Tensor]:
    check_shapes(call)
    output = call.query.new_empty(call.output_shape)
    return output, output.new_empty((*output.shape[:2], 2), dtype=call.accumulator)


def _fake_backward(
    call: AttentionCall, grad: Tensor, output: Tensor, stats: Tensor, bias_needs_grad: bool
) -> tuple[Tensor, ...]:
    return tuple(given.new_empty(given.shape) for given in call.inputs(bias_needs_grad))


def _define(
    name: str, signature: str, *forms: Callable[..., Any], result: Any = slice(None)
) -> None:
    """Each form takes the call as a record, and the op returns a part of what it gives."""
    count = len(OPERANDS) + len(SETTINGS)

    def flat(form: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: form(AttentionCall.from_arguments(given[:count]), *given[count:])[
            result
        ]

    define_raw_op(name, signature, *map(flat, forms))


_FORWARD = (reference.forward, _fake_forward, partial(reference.forward, may_fuse=False))
_define("_attention", f"({CALL_SCHEMA}) -> Tensor", *_FORWARD, result=0)
_define("_attention_with_stats", f"({CALL_SCHEMA}) -> (Tensor, Tensor)", *_FORWARD)
_define(
    "_attention_backward",
    f"({CALL_SCHEMA}, Tensor grad, Tensor output, Tensor stats, bool bias_needs_grad)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    reference.backward,
    _fake_backward,
    partial(reference.backward, may_fuse=False),
)
_HEADS = "Tensor query, Tensor key, Tensor value"
_SCORES = f"Tensor? mask=None, Tensor? bias=None, Tensor? seeds=None, {SCORING_KEYWORDS}"
PACKED_ATTENTION = define_public_op(
    "attention",
    f"({_HEADS}, Tensor query_offsets, Tensor key_offsets, *, Tensor? key_rows=None, "
    "Tensor? value_rows=None, Tensor? query_positions=None, Tensor? key_positions=None, "
    f"{_SCORES}) -> Tensor",
    _dispatch_autograd,
)
define_public_op(
    "dense_attention", f"({_HEADS}, *, Tensor? key_batch=None, {_SCORES}) -> Tensor", _as_sequences
)
