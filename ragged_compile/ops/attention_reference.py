"""Attention and its backward in plain PyTorch, for any device and dtype.

Sequences of similar length are padded and run together, a bounded number of scores at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ragged_compile.ops.attention_call import AttentionCall, check_shapes, check_tables

ELEMENTS_PER_BATCH = 1 << 23
_LOW_32_BITS = 0xFFFFFFFF


def forward(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Return the output, and each row's largest score and reciprocal softmax sum.

    The two are kept apart because their log-sum-exp would round to the score under a fill such as
    ``finfo.min``. A row that sees nothing has zero for both.
    """
    batches = _batches(call)
    output = call.query.new_zeros(call.output_shape)
    stats = output.new_zeros((*output.shape[:2], 2), dtype=call.accumulator)
    for batch in batches:
        scores = batch.scores()
        peak = scores.amax(-1, keepdim=True)
        empty = peak == -math.inf
        peak = peak.masked_fill(empty, 0)
        weights = (scores - peak).exp()
        inverse = weights.sum(-1, keepdim=True).reciprocal().masked_fill(empty, 0)
        result = (weights * inverse * batch.dropout()) @ batch.value
        result = result.masked_fill(empty, math.nan if call.nan_if_empty else 0)
        batch.store(output, result)
        batch.store(stats, torch.cat([peak, inverse], -1))
    if call.nan_if_empty:
        keyless = (call.key_offsets.diff() == 0).repeat_interleave(call.query_offsets.diff())
        output[int(call.query_offsets[0]) : int(call.query_offsets[-1])][keyless] = math.nan
    return output, stats


def backward(
    call: AttentionCall, grad: Tensor, output: Tensor, stats: Tensor, bias_needs_grad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of query, key, value and bias; the last is empty unless asked for."""
    batches = _batches(call)
    if not grad.shape == output.shape == call.output_shape or stats.shape != (*grad.shape[:2], 2):
        raise ValueError("grad, output and stats must have the shapes that the forward returned")
    bias = call.bias if bias_needs_grad and call.bias is not None else call.query.new_empty(0)
    inputs = (call.query, call.key, call.value, bias)
    totals = [tensor.new_zeros(tensor.shape, dtype=call.accumulator) for tensor in inputs]
    grad_query, grad_key, grad_value = (total.flatten(0, -3) for total in totals[:3])
    for batch in batches:
        peak, inverse = batch.load(stats, batch.query_rows).split(1, -1)
        live = (inverse != 0) & batch.is_query[:, None, :, None]
        weights = torch.where(live, (batch.scores() - peak).exp() * inverse, 0)
        upstream = torch.where(live, batch.load(grad, batch.query_rows), 0)
        dropout = batch.dropout()

        # dS = P * (dP - rowsum(dO * O))
        along = (upstream * batch.load(output, batch.query_rows)).sum(-1, keepdim=True)
        grad_scores = weights * (upstream @ batch.value.mT * dropout - along)
        visible = live if call.mask is None else live & call.mask[batch.index_of(call.mask)]
        grad_scores = torch.where(visible, grad_scores, 0)

        batch.store(grad_query, grad_scores @ batch.key * batch.scale)
        batch.add_to_rows(grad_key, batch.key_rows, grad_scores.mT @ batch.query * batch.scale)
        batch.add_to_rows(grad_value, batch.value_rows, (weights * dropout).mT @ upstream)
        if bias is call.bias:
            index = [part.expand(grad_scores.shape) for part in batch.index_of(bias)]
            totals[3].index_put_(tuple(index), grad_scores, accumulate=True)
    query, key, value, bias = (total.to(tensor.dtype) for total, tensor in zip(totals, inputs))
    return query, key, value, bias


def _batches(call: AttentionCall) -> Iterator[_Batch]:
    check_shapes(call)
    check_tables(call)
    lengths = zip(call.query_offsets.diff().tolist(), call.key_offsets.diff().tolist())
    # Lengths in one bucket are within a factor of two, which bounds the padding.
    buckets: dict[tuple[int, int], list[int]] = {}
    for sequence, (queries, keys) in enumerate(lengths):
        if queries and keys:
            buckets.setdefault((queries.bit_length(), keys.bit_length()), []).append(sequence)

    def split() -> Iterator[_Batch]:
        heads, width = call.query.shape[-2:]
        for (query_bits, key_bits), sequences in buckets.items():
            elements = heads * (2**query_bits + width) * 2**key_bits
            step = max(1, ELEMENTS_PER_BATCH // elements)
            for start in range(0, len(sequences), step):
                yield _Batch(call, call.query_offsets.new_tensor(sequences[start : start + step]))

    return split()


class _Batch:
    """Some non-empty sequences as ``[batch, heads, length, width]``, padded with their last row."""

    def __init__(self, call: AttentionCall, sequences: Tensor) -> None:
        self.call, self.sequences = call, sequences
        self.heads = torch.arange(call.query.shape[-2], device=sequences.device)
        self.scale = max(call.query.shape[-1], 1) ** -0.5 if call.scale is None else call.scale
        self.query_rows, self.is_query, self.query_positions = self._pad(
            call.query_offsets, call.query_positions
        )
        entries, self.is_key, self.key_positions = self._pad(call.key_offsets, call.key_positions)
        self.key_rows = entries if call.key_rows is None else call.key_rows[entries]
        self.value_rows = self.key_rows if call.value_rows is None else call.value_rows[entries]
        self.query = self.load(call.query, self.query_rows)
        self.key = self.load(call.key, self.key_rows)
        self.value = self.load(call.value, self.value_rows)

    def _pad(self, offsets: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        starts = offsets[self.sequences, None]
        lengths = offsets[self.sequences + 1, None] - starts
        steps = torch.arange(int(lengths.max()), device=offsets.device)
        within = steps.minimum(lengths - 1)
        rows = starts + within
        return rows, steps < lengths, within if positions is None else positions[rows]

    def load(self, tensor: Tensor, rows: Tensor) -> Tensor:
        page = tensor.shape[1]
        picked = tensor[rows] if tensor.dim() == 3 else tensor[rows // page, rows % page]
        picked = picked.to(self.call.accumulator).transpose(1, 2)
        return picked.repeat_interleave(len(self.heads) // tensor.shape[-2], dim=1)

    def store(self, target: Tensor, padded: Tensor) -> None:
        rows = padded.transpose(1, 2)[self.is_query]
        target[self.query_rows[self.is_query]] = rows.to(target.dtype)

    def add_to_rows(self, target: Tensor, rows: Tensor, padded: Tensor) -> None:
        heads = target.shape[1]
        grouped = padded.transpose(1, 2)[self.is_key].unflatten(
            1, (heads, len(self.heads) // heads)
        )
        target.index_add_(0, rows[self.is_key], grouped.sum(2))

    def index_of(self, operand: Tensor) -> tuple[Tensor, ...]:
        """Where each score's element of a mask or bias is."""
        index = (
            self.sequences[:, None, None, None],
            self.heads[None, :, None, None],
            self.query_positions[:, None, :, None],
            self.key_positions[:, None, None, :],
        )
        origin = self.heads.new_zeros(1, 1, 1, 1)
        return tuple(origin if size == 1 else part for size, part in zip(operand.shape, index))

    def scores(self) -> Tensor:
        call = self.call
        scores = self.query @ self.key.mT * self.scale
        if call.bias is not None:
            scores = scores + call.bias[self.index_of(call.bias)].to(scores.dtype)
        if call.mask is not None:
            fill = torch.tensor(call.fill, dtype=torch.float64).to(scores.dtype)
            scores = torch.where(call.mask[self.index_of(call.mask)], scores, fill)
        exists = self.is_key[:, None, :]
        if call.causal:
            exists = exists & (self.key_positions[:, None, :] <= self.query_positions[:, :, None])
        return scores.masked_fill(~exists[:, None], -math.inf)

    def dropout(self) -> Tensor | float:
        """Each weight's factor, from a hash of the seed, the query row and head, and the key."""
        seed, rate = self.call.seed, self.call.dropout_p
        if seed is None:
            return 1.0
        row = self.query_rows[:, None, :, None] * len(self.heads) + self.heads[:, None, None]
        stream = _mix(_mix(row ^ seed) + (seed >> 32))
        keys = torch.arange(self.is_key.shape[1], device=row.device)
        kept = _mix(stream ^ _mix(keys)) >> 8 >= int(rate * 2**24)
        return kept.to(self.call.accumulator) * (1 / (1 - rate) if rate < 1 else 0)


def _mix(word: Tensor) -> Tensor:
    """Scramble the low 32 bits, as ``mix`` in the kernels does."""
    word = word & _LOW_32_BITS
    word = (word ^ word >> 16) * 0x21F0AAAD & _LOW_32_BITS
    word = (word ^ word >> 15) * 0x735A2D97 & _LOW_32_BITS
    return word ^ word >> 15
