"""Hand an attention call its mask in the smallest form, so that no whole one is built."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ragged_compile import ops
from ragged_compile.aten import WHERES
from ragged_compile.ops.support import ATTENTION, ATTENTION_KERNEL
from ragged_compile.rewrite import Editor, Replacement, arguments, provably
from ragged_compile.rewrite.match import (
    calls,
    constant_scalar,
    fake_value,
    is_one,
    is_tensor,
    needs_grad,
    rank,
    same_sizes,
    shape,
    without_copies,
)
from ragged_compile.rewrite.match.attention import SDPA, Attention, match_attention
from ragged_compile.rewrite.match.fills import may_hold_a_fill
from ragged_compile.rewrite.match.mask_structure import MaskProver, Term

aten = torch.ops.aten

# A key with this score has no weight beside any ordinary one, as in the kernel.
_FAINT = -1e30
_WHERES = WHERES | {aten.where.Scalar}


def split_mask_from_bias(node: Node) -> Replacement | None:
    """attention(bias=where(mask, shared, fill)) -> dense_attention(mask=mask, bias=shared)

    A position bias that all sequences share is otherwise copied for each of them.
    """
    call = match_attention(node)
    if (
        call is None
        or call.bias is None
        or call.mask is not None
        or not _takes_settings(call, node)
    ):
        return None
    found = _match_masked_bias(without_copies(call.bias))
    if found is None or not ATTENTION_KERNEL.runs_on(fake_value(node).device):
        return None
    mask, shared, fill = found
    is_shared = rank(shared) == rank(mask) == 4 and is_one(shape(shared)[0])
    # A score plus such a fill is the fill, but a query that sees no key still gives it a gradient.
    is_same = fill <= _FAINT and (fill == -math.inf or not needs_grad(node))
    if not (is_shared and is_same) or is_one(shape(mask)[0]):
        return None

    def attend(operands: list[Tensor], mask: Tensor, bias: Tensor, seeds: Any) -> Tensor:
        settings = replace(call, fill=fill).settings
        return ops.dense_attention(*operands, mask=mask, bias=bias, seeds=seeds, **settings)

    inputs = [call.query, call.key, call.value], mask, shared, call.seeds
    return Replacement(attend, inputs, "took the mask out of a bias that all sequences share")


def _match_masked_bias(bias: Node) -> tuple[Node, Node, float] | None:
    """``where(mask, shared, fill)`` or ``shared + where(mask, 0, fill)``"""
    is_sum = calls(bias, (aten.add.Tensor,)) and arguments(bias)["alpha"] == 1
    pairs: Any = (bias.args, bias.args[::-1]) if is_sum else [(bias, None)]
    for masked, addend in pairs:
        if not calls(masked, _WHERES) or (fill := constant_scalar(masked.args[2])) is None:
            continue
        mask, shared, _ = masked.args
        if is_sum:
            is_plain = is_tensor(addend) and not may_hold_a_fill(addend)
            shared = addend if is_plain and constant_scalar(shared) == 0 else None
        dtype = fake_value(bias).dtype
        if is_tensor(shared) and fake_value(shared).dtype == fake_value(masked).dtype == dtype:
            return mask, shared, -math.inf if fill < torch.finfo(dtype).min else float(fill)
    return None


def state_structure(editor: Editor, node: Node) -> Replacement | None:
    """attention(mask=band & rest) -> dense_attention(mask=rest, causal=..., window=...)"""
    call = match_attention(node)
    if call is None or call.mask is None or call.bias or not _takes_settings(call, node):
        return None
    queries, keys = shape(call.query)[-2], shape(call.key)[-2]
    lowest, highest, rest = MaskProver(editor.effects.writes, queries, keys).structure(call.mask)
    if (band := _band(lowest, highest)) is None or band == (False, None):
        return None
    causal, window = band
    # Torch's kernels skip keys only under a plain triangle.
    if not ATTENTION_KERNEL.runs_on(fake_value(node).device) and (rest or window is not None):
        return None
    # Torch's kernel is left alone unless there are keys before a window to skip, or a padding mask
    # that then needs no entry for each query.
    is_padded = bool(rest) and all(rank(m) == 4 and is_one(shape(m)[2]) for m, _ in rest)
    if node.target is SDPA and not is_padded and (window is None or provably(window >= keys)):
        return None
    # A finite fill gives weight to the masked keys of a query that sees no other.
    if call.fill > -math.inf and (call.fill > _FAINT or rest or not provably(queries <= keys)):
        return None

    def attend(operands: list[Tensor], seeds: Tensor | None, rest: Sequence[Term]) -> Tensor:
        terms = [~mask if negated else mask for mask, negated in rest]
        mask = reduce(torch.logical_and, terms) if terms else None
        settings = replace(call, causal=causal, window=window).settings
        return ops.dense_attention(*operands, mask=mask, seeds=seeds, **settings)

    found = ["causal"] * causal + [f"a window of {window}"] * (window is not None)
    message = f"proved the mask to be {' and '.join(found)}, so other keys are skipped"
    return Replacement(attend, ([call.query, call.key, call.value], call.seeds, rest), message)


def skip_other_sequences(editor: Editor, node: Node) -> Replacement | None:
    """attention(mask=labels[query] == labels[key]) -> attention within each label's rows

    Such a mask keeps the sequences of one row apart, as ``position_ids`` can pack them.
    """
    call = match_attention(node)
    if call is None or call.mask is None or call.bias or call.dropout_p or call.fill > -math.inf:
        return None
    length = shape(call.query)[-2]
    if not _takes_settings(call, node) or not provably(length == shape(call.key)[-2]):
        return None
    prover = MaskProver(editor.effects.writes, length, length)
    prover = prover.with_places(prover.structure(call.mask).rest)
    lowest, highest, rest = prover.structure(call.mask)
    if (band := _band(lowest, highest)) is None or len(rest) != 1:
        return None
    (causal, window), labels = band, prover.labels_of(rest[0])
    is_whole = all(same_sizes(shape(x)[:1], shape(node)[:1]) for x in (call.key, call.value))
    if labels is None or not (is_whole and ATTENTION_KERNEL.runs_on(fake_value(node).device)):
        return None

    def attend(operands: list[Tensor], labels: Tensor, given: Tensor | None) -> Tensor:
        batch, _, length, _ = operands[0].shape
        labels, places = labels.reshape(-1, length).expand(batch, length).sort(stable=True)
        starts = torch.arange(batch, device=labels.device)[:, None] * length
        rows, places = (places + starts).flatten(), places.flatten()
        if given is not None:
            places = given.reshape(-1, length).expand(batch, length).flatten()[rows]
        # Each row stands for a sequence, which is empty unless the row is the first of its label.
        ends = (torch.searchsorted(labels, labels, right=True) + starts).flatten()
        offsets = torch.nn.functional.pad(ends, (1, 0))
        query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in operands)
        settings = replace(call, causal=causal, window=window).settings
        settings |= {"key_rows": rows, "query_positions": places, "key_positions": places}
        found = ops.attention(query[rows], key, value, offsets, offsets, **settings)
        return found[rows.argsort()].unflatten(0, (batch, length)).transpose(1, 2)

    inputs = [call.query, call.key, call.value], labels, prover.places
    return Replacement(attend, inputs, "attends within each sequence of a packed row")


def _band(lowest: float, highest: float) -> tuple[bool, int | None] | None:
    """The kernel's ``causal`` and ``window``, if they can state these bounds on key - query."""
    if lowest > 0 or highest not in (0, -lowest):
        return None
    return highest == 0, None if lowest == -math.inf else int(-lowest)


def _takes_settings(call: Attention, node: Node) -> bool:
    result, operands = fake_value(node), (call.query, call.key, call.value)
    return (
        ATTENTION.is_tuned_for(result)
        and not (call.key_batch or call.causal or call.has_symbolic_settings)
        and call.window is None
        and all(rank(x) == 4 and fake_value(x).dtype == result.dtype for x in operands)
        and same_sizes(shape(call.query)[:3], result.shape[:3])
    )
