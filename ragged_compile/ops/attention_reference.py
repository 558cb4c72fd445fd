"""Attention and its derivatives in plain PyTorch, for any device and dtype.

Sequences of similar length are padded into a batch, and a batch is cut into tiles: some of its
queries, with the keys in their reach. A tile goes to torch's fused attention where that can express
the call, and otherwise through the formula, so that only one tile's scores are ever stored.
The formula can be differentiated to any order and in forward mode, which the fused op cannot.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ragged_compile._torch.kernels import FUSED_ATTENTION, FUSED_ATTENTION_BACKWARD
from ragged_compile.ops.attention_call import AttentionCall, check_shapes, check_tables
from ragged_compile.ops.dropout import drop_at
from ragged_compile.ops.scoring import Scoring

ELEMENTS_PER_TILE = 1 << 20
# With fewer queries to share them, a tile would spend its time on reading the keys.
FEWEST_QUERIES = 192
# A log-sum-exp beyond this has lost too much of the sum to rounding, as under ``finfo.min``.
_LARGEST_LOG_SUM = 1e3
_INT64 = torch.iinfo(torch.int64)


def forward(call: AttentionCall, *, may_fuse: bool = True) -> tuple[Tensor, Tensor]:
    """Return the output, and each row's ``peak`` and ``inverse``.

    A weight is ``exp(score - peak) * inverse``. A row that sees nothing may have zero for both.
    """
    output = call.query.new_zeros(call.output_shape)
    stats = output.new_zeros((*output.shape[:2], 2), dtype=call.accumulator)
    for tile in _tiles(call, may_fuse and _can_fuse(call)):
        if tile.fused:
            result, peak = FUSED_ATTENTION(*tile.heads, attn_mask=tile.addend(), scale=tile.scale)
            peak, inverse = peak[..., None], torch.ones_like(peak[..., None])
        else:
            weights, peak, inverse = _softmax_terms(tile.scores(tile.products()), call.sink)
            result = _grouped_product(tile.drop(weights), tile.heads.value) * inverse
            result = result.masked_fill(inverse == 0, 0)
        tile.queries.add_to(output, result)
        tile.queries.add_to(stats, torch.cat([peak, inverse], -1))
    if call.nan_if_empty and not call.sink:
        inside = slice(int(call.query_offsets[0]), int(call.query_offsets[-1]))
        output[inside].masked_fill_(stats[inside, :, 1:] == 0, math.nan)
    return output, stats


def backward(
    call: AttentionCall,
    grad: Tensor,
    output: Tensor,
    stats: Tensor,
    bias_needs_grad: bool,
    *,
    may_fuse: bool = True,
) -> tuple[Tensor, ...]:
    """Return the gradients of `AttentionCall.inputs`."""
    if not grad.shape == output.shape == call.output_shape or stats.shape != (*grad.shape[:2], 2):
        raise ValueError("grad, output and stats must have the shapes that the forward returned")
    inputs = call.inputs(bias_needs_grad)
    totals = [tensor.new_zeros(tensor.shape, dtype=call.accumulator) for tensor in inputs]
    grad_bias = totals[3] if inputs[3] is call.bias else None
    log_sums = stats[..., :1] - stats[..., 1:].log()
    fused = may_fuse and _can_fuse(call) and grad_bias is None
    fused = fused and bool((log_sums.abs() < _LARGEST_LOG_SUM).all())
    for tile in _tiles(call, fused):
        queries = tile.queries
        upstream = queries.load(grad).masked_fill(~queries.is_real[:, None, :, None], 0)
        if fused:
            saved = queries.load(output), queries.load(log_sums)[..., 0]
            grads = FUSED_ATTENTION_BACKWARD(
                upstream, *tile.heads, *saved, 0.0, False, attn_mask=tile.addend(), scale=tile.scale
            )
        else:
            grads = tile.gradients(upstream.to(call.accumulator), grad_bias)
        for rows, total, part in zip((queries, tile.keys, tile.values), totals, grads):
            rows.add_to(total.flatten(0, -3), part)
    return tuple(total.to(tensor.dtype) for total, tensor in zip(totals, inputs))


def _can_fuse(call: AttentionCall) -> bool:
    """Whether the call says no more than `scaled_dot_product_attention` can, on a CPU."""
    plain = Scoring(scale=call.scale, causal=call.causal, window=call.window)
    return (
        call.settings == plain.settings
        and call.query.is_cpu
        and call.key.shape[-2:] == call.value.shape[-2:]
        and call.key.shape[-1] > 0
        and (call.bias is None or call.bias.itemsize <= call.accumulator.itemsize)
    )


class _Rows(NamedTuple):
    """The queries, keys or values of some sequences, each padded with its last one."""

    rows: Tensor  # [batch, length], as are the next two
    is_real: Tensor
    positions: Tensor

    @classmethod
    def of(cls, sequences: Tensor, offsets: Tensor, positions: Tensor | None) -> _Rows:
        starts = offsets[sequences, None]
        lengths = offsets[sequences + 1, None] - starts
        steps = torch.arange(int(lengths.max()), device=offsets.device)
        within = steps.minimum(lengths - 1)
        index = starts + within
        return cls(index, steps < lengths, within if positions is None else positions[index])

    def through(self, table: Tensor | None) -> _Rows:
        return self if table is None else self._replace(rows=table[self.rows])

    def part(self, span: slice) -> _Rows:
        return _Rows(*(field[:, span] for field in self))

    def load(self, tensor: Tensor) -> Tensor:
        """As ``[batch, heads, length, width]``. Rows that follow one another are not copied."""
        (batch, length), index = self.rows.shape, self.rows.flatten()
        first, page = int(index[0]), tensor.shape[1]
        in_order = bool((index.diff() == 1).all())
        if tensor.dim() == 3:
            rows = tensor[first : first + len(index)] if in_order else tensor.index_select(0, index)
            rows = rows.unflatten(0, (batch, length))
        elif in_order and length == page and first % page == 0:
            rows = tensor[first // page : first // page + batch]
        else:
            rows = tensor[self.rows // page, self.rows % page]
        return (rows if rows.stride(-1) == 1 else rows.contiguous()).transpose(1, 2)

    def add_to(self, target: Tensor, padded: Tensor) -> None:
        rows, index = padded.transpose(1, 2).flatten(0, 1).to(target.dtype), self.rows.flatten()
        if not self.is_real.all():
            real = self.is_real.flatten().nonzero()[:, 0]
            rows, index = rows.index_select(0, real), index[real]
        target.index_put_((index,), rows, accumulate=True)


class _Heads(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor


def _batches(call: AttentionCall) -> Iterator[Tensor]:
    """The numbers of some sequences that have queries and keys."""
    lengths = zip(call.query_offsets.diff().tolist(), call.key_offsets.diff().tolist())
    # Lengths in one bucket are within a factor of two, which bounds the padding.
    buckets: dict[tuple[int, int], list[int]] = {}
    for sequence, (queries, keys) in enumerate(lengths):
        if queries and keys:
            buckets.setdefault((queries.bit_length(), keys.bit_length()), []).append(sequence)
    heads, width = call.query.shape[-2:]
    for (query_bits, key_bits), sequences in buckets.items():
        step = max(
            1, 4 * ELEMENTS_PER_TILE // max(heads * (2**query_bits + width) * 2**key_bits, 1)
        )
        yield from call.query_offsets.new_tensor(sequences).split(step)


def _tiles(call: AttentionCall, fused: bool) -> Iterator[_Tile]:
    check_shapes(call)
    check_tables(call)
    operands = call.score_operands.values()
    keys_only = not call.causal and call.window is None and all(x.shape[2] == 1 for x in operands)
    stored_heads = max([1, *(x.shape[1] for x in operands)]) if fused else call.query.shape[-2]
    dtype = call.query.dtype if fused else call.accumulator
    for sequences in _batches(call):
        queries = _Rows.of(sequences, call.query_offsets, call.query_positions)
        entries = _Rows.of(sequences, call.key_offsets, call.key_positions)
        keys = entries.through(call.key_rows)
        values = keys if call.value_rows is None else entries.through(call.value_rows)
        query, key, value = (
            rows.load(tensor).to(dtype)
            for rows, tensor in ((queries, call.query), (keys, call.key), (values, call.value))
        )
        step = max(FEWEST_QUERIES, ELEMENTS_PER_TILE // max(stored_heads * keys.rows.numel(), 1))
        step = query.shape[2] if fused and keys_only else step
        for start in range(0, query.shape[2], step):
            some = slice(start, start + step)
            low, high = _reach(call, queries.positions[:, some])
            near = (keys.positions >= low.amin(1, True)) & (keys.positions <= high.amax(1, True))
            if len(places := near.any(0).nonzero()):
                span = slice(int(places[0]), int(places[-1]) + 1)
                heads = _Heads(query[:, :, some], key[:, :, span], value[:, :, span])
                rows = queries.part(some), keys.part(span), values.part(span)
                yield _Tile(call, sequences, *rows, heads, fused=fused)


def _reach(call: AttentionCall, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last position that `causal` and `window` leave to each query."""
    if (window := call.window) is None:
        low, high = (torch.full_like(positions, limit) for limit in (_INT64.min, _INT64.max))
    else:
        low = positions.clamp(min=_INT64.min + window) - window
        high = positions.clamp(max=_INT64.max - window) + window
    return low, positions if call.causal else high


@dataclass
class _Tile:
    """Its scores are ``[batch, heads, queries, keys]``."""

    call: AttentionCall
    sequences: Tensor
    queries: _Rows
    keys: _Rows
    values: _Rows
    heads: _Heads
    fused: bool

    @property
    def scale(self) -> float:
        given = self.call.scale
        return max(self.call.query.shape[-1], 1) ** -0.5 if given is None else given

    def _index_of(self, operand: Tensor) -> list[Tensor]:
        """Where each score's element of a mask or bias is."""
        index = (
            self.sequences[:, None, None, None],
            torch.arange(operand.shape[1], device=operand.device)[None, :, None, None],
            self.queries.positions[:, None, :, None],
            self.keys.positions[:, None, None, :],
        )
        origin = self.sequences.new_zeros(1, 1, 1, 1)
        return [origin if size == 1 else part for size, part in zip(operand.shape, index)]

    def _read(self, operand: Tensor) -> Tensor:
        # Whole lines and then a gather take a fraction of the time of one index for each score.
        *outer, keys = self._index_of(operand)
        lines = operand[tuple(part[..., 0] for part in outer)]
        shape = (max(len(lines), len(keys)), *lines.shape[1:3], -1)
        return lines.expand(shape).gather(3, keys.expand(shape))

    def _exists(self) -> Tensor:
        exists, positions = self.keys.is_real[:, None], self.keys.positions[:, None]
        low, high = _reach(self.call, self.queries.positions[:, :, None])
        if self.call.window is not None:
            exists = exists & (positions >= low)
        if self.call.window is not None or self.call.causal:
            exists = exists & (positions <= high)
        return exists[:, None]

    def addend(self) -> Tensor:
        """The mask, the bias and the reach, as torch's fused attention takes them."""
        call = self.call
        visible = self._exists() if call.mask is None else self._exists() & self._read(call.mask)
        bias = call.query.new_zeros(()) if call.bias is None else self._read(call.bias)
        return torch.where(visible, bias.to(call.accumulator), -math.inf)

    def products(self) -> Tensor:
        """``cap(scale * query @ key.mT)``"""
        products = _grouped_product(self.heads.query * self.scale, self.heads.key.mT)
        cap = self.call.softcap
        return products if cap is None else (products / cap).tanh() * cap

    def scores(self, scores: Tensor) -> Tensor:
        call = self.call
        if call.bias is not None:
            scores = scores + self._read(call.bias).to(scores.dtype)
        if call.mask is not None:
            fill = torch.tensor(call.fill, dtype=torch.float64).to(scores.dtype)
            scores = torch.where(self._read(call.mask), scores, fill)
        exists = self._exists()
        return scores if exists.all() else torch.where(exists, scores, -math.inf)

    def gradients(self, upstream: Tensor, grad_bias: Tensor | None) -> _Heads:
        call, (query, key, value), products = self.call, self.heads, self.products()
        weights, _, inverse = _softmax_terms(self.scores(products), call.sink)
        weights, upstream = weights * inverse, upstream.masked_fill(inverse == 0, 0)
        dropped = self.drop(weights)
        # dS = P * (dP - rowsum(P * dP))
        slopes = dropped * _grouped_product(upstream, value.mT)
        slopes = slopes - weights * slopes.sum(-1, keepdim=True)
        if call.mask is not None:
            slopes = torch.where(self._read(call.mask), slopes, 0)
        if grad_bias is not None:
            index = torch.broadcast_tensors(*self._index_of(grad_bias))
            grad_bias.index_put_(index, slopes.sum_to_size(index[0].shape), accumulate=True)
        if call.softcap is not None:
            slopes = slopes * (1 - (products / call.softcap).square())
        # dQ = dS K, dK = dS^T Q, dV = P^T dO
        return _Heads(
            _grouped_product(slopes, key) * self.scale,
            _by_group(slopes, key).mT @ _by_group(query * self.scale, key),
            _by_group(dropped, value).mT @ _by_group(upstream, value),
        )

    def drop(self, weights: Tensor) -> Tensor:
        call = self.call
        if not call.dropout_p or call.seeds is None:
            return weights
        seeds = call.seeds.reshape(-1, weights.shape[1], 1, 1)[self.sequences]
        places = self.queries.positions[:, None, :, None], self.keys.positions[:, None, None]
        return drop_at(weights, seeds, *places, call.dropout_p)


def _softmax_terms(scores: Tensor, has_sink: bool) -> tuple[Tensor, Tensor, Tensor]:
    """``exp(scores - peak)``, the peak, and the inverse of their sum, or 0 for an empty row."""
    if has_sink:
        weights, *rest = _softmax_terms(torch.nn.functional.pad(scores, (0, 1)), False)
        return weights[..., :-1], rest[0], rest[1]
    peak = scores.detach().amax(-1, keepdim=True)
    empty = peak == -math.inf
    peak = peak.masked_fill(empty, 0)
    weights = (scores - peak).exp_()
    total = weights.sum(-1, keepdim=True).masked_fill(empty, math.inf)
    return weights, peak, total.reciprocal()


def _by_group(per_query_head: Tensor, shared: Tensor) -> Tensor:
    """Stack the rows of the query heads that share a head of ``shared``."""
    return per_query_head.unflatten(1, (shared.shape[1], -1)).flatten(2, 3)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    return (_by_group(left, right) @ right).reshape(*left.shape[:3], right.shape[3])
