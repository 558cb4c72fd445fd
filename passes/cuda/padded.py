"""The attention contract on the padded shape: by SDPA where that says the same, or written out."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ragged_compile.ops.dropout import drop_at
from ragged_compile.ops.scoring import Scoring
from ragged_compile.rewrite import provably
from ragged_compile.rewrite.match import is_one
from ragged_compile.rewrite.match.fills import HIDING_FILL

from .sides import Side


def hides_for_certain(scoring: Scoring, mask: Any) -> bool:
    return mask is None or scoring.fill <= HIDING_FILL


def suits_sdpa(scoring: Scoring, dtype: torch.dtype, mask: Any, bias: Tensor | None) -> bool:
    """A softmax and SDPA differ for a query whose keys are all under a bias such as -1e30."""
    as_in_sdpa = not scoring.nan_if_empty and scoring.fill == -math.inf
    takes_bias = bias is None or (as_in_sdpa and bias.dtype == dtype)
    is_plain = scoring.softcap is None and not scoring.sink
    return is_plain and hides_for_certain(scoring, mask) and takes_bias


def attend_on_slots(
    heads: list[Tensor],
    queries: Side,
    keys: Side,
    mask: Tensor | None,
    bias: Tensor | None,
    seeds: Tensor | None,
    *,
    scoring: Scoring,
) -> Tensor:
    """Scatter packed rows to the padded shape, attend there, and gather the result."""
    sides, device = (queries, keys, keys), heads[0].device
    padded = [side.to_slots(rows).transpose(1, 2) for side, rows in zip(sides, heads)]
    mask, bias = (x if x is None else keys.read(queries.read(x, 2), 3) for x in (mask, bias))
    exists = None if keys.flags is None else keys.exists(device)[:, None, None]
    places = queries.places(device), keys.places(device)
    output = _attend_at(places, padded, mask, bias, exists, seeds, scoring)
    return queries.at_rows(output.transpose(1, 2))


def attend_dense(
    heads: list[Tensor], mask: Any, bias: Any, seeds: Tensor | None, *, scoring: Scoring
) -> Tensor:
    """`ops.dense_attention`"""
    heads = [given.expand(heads[0].shape[0], -1, -1, -1) for given in heads]
    mask, bias = (x if x is None else x[(None,) * (4 - x.dim())] for x in (mask, bias))
    is_plain = mask is None and bias is None and seeds is None and scoring.window is None
    if is_plain and suits_sdpa(scoring, heads[0].dtype, mask, bias):
        return _attend(heads, None, None, None, scoring)
    queries, keys = (torch.arange(given.shape[2], device=given.device)[None] for given in heads[:2])
    return _attend_at((queries, keys), heads, mask, bias, None, seeds, scoring)


def _attend_at(
    places: tuple[Tensor, Tensor],
    heads: list[Tensor],
    mask: Any,
    bias: Any,
    exists: Any,
    seeds: Tensor | None,
    scoring: Scoring,
) -> Tensor:
    """``places`` are the positions of the queries and of the keys, as ``[batch or 1, length]``."""
    exists = _all_of(exists, _reach(*places, scoring))
    scoring = replace(scoring, causal=False, window=None)
    if seeds is None:
        return _attend(heads, mask, bias, exists, scoring)
    query, key, value = (_repeated(given, heads[0].shape[1]) for given in heads)
    where = seeds, places[0][:, None, :, None], places[1][:, None, None]
    return _written_out(query, key, value, mask, bias, exists, scoring, where)


def _reach(queries: Tensor, keys: Tensor, scoring: Scoring) -> Tensor | None:
    if not scoring.causal and scoring.window is None:
        return None
    gap = queries[:, None, :, None] - keys[:, None, None]
    within = None if scoring.window is None else gap.abs() <= scoring.window
    return _all_of(within, gap >= 0 if scoring.causal else None)


def _all_of(*masks: Tensor | None) -> Tensor | None:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, given) if given else None


def _attend(heads: list[Tensor], mask: Any, bias: Any, exists: Any, scoring: Scoring) -> Tensor:
    query, key, value = heads
    route = _by_sdpa if suits_sdpa(scoring, query.dtype, mask, bias) else _written_out
    sizes = [x.shape[dim] for x in (mask, bias, exists) if x is not None for dim in (1, 2)]
    is_alike = all(map(is_one, sizes)) and not scoring.causal
    stored, (_, count, length, _) = key.shape[1], query.shape
    if is_alike and provably(stored == value.shape[1]) and not provably(stored == count):
        # The heads that share keys are more queries, so no key is copied.
        folded = query.unflatten(1, (stored, -1)).flatten(2, 3)
        output = route(folded, key, value, mask, bias, exists, scoring)
        return output.unflatten(2, (count // stored, length)).flatten(1, 2)
    return route(query, _repeated(key, count), _repeated(value, count), mask, bias, exists, scoring)


def _repeated(shared: Tensor, heads: int) -> Tensor:
    if provably(shared.shape[1] == heads):
        return shared
    return shared[:, :, None].expand(-1, -1, heads // shared.shape[1], -1, -1).flatten(1, 2)


def _by_sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, bias: Any, exists: Any, scoring: Scoring
) -> Tensor:
    attend = functools.partial(
        F.scaled_dot_product_attention, dropout_p=scoring.dropout_p, scale=scoring.scale
    )
    visible = _all_of(mask, exists)
    if visible is None:
        return attend(query, key, value, bias, is_causal=scoring.causal)
    if mask is not None and scoring.fill > -math.inf:
        # Where every score is the fill, all keys weigh the same, as they do for a query of 0.
        is_blind = ~visible.any(3, keepdim=True)
        visible = visible | (is_blind if exists is None else is_blind & exists)
        query = torch.where(is_blind, 0, query)
    # What a query with no key gets differs between SDPA's kernels, so none is given one.
    if bias is None:
        is_empty = ~visible.any(3, keepdim=True)
        addend = visible | is_empty
    else:
        addend, is_empty = _without_empty_rows(torch.where(visible, bias, -math.inf))
    return _fill_empty(attend(query, key, value, addend), is_empty, scoring)


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    bias: Any,
    exists: Any,
    scoring: Scoring,
    seeds_and_places: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    scale = query.shape[3] ** -0.5 if scoring.scale is None else scoring.scale
    scores = ((query * scale) @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    if mask is not None:
        scores = torch.where(mask, scores, scoring.fill)
    if exists is not None:
        scores = torch.where(exists, scores, -math.inf)
    scores, is_empty = _without_empty_rows(F.pad(scores, (0, 1)) if scoring.sink else scores)
    weights = scores.softmax(3)[..., :-1] if scoring.sink else scores.softmax(3)
    if seeds_and_places is not None:
        weights = drop_at(weights, *seeds_and_places, scoring.dropout_p)
    elif scoring.dropout_p:
        weights = F.dropout(weights, scoring.dropout_p)
    return _fill_empty(weights.to(value.dtype) @ value, is_empty, scoring)


def _without_empty_rows(scores: Tensor) -> tuple[Tensor, Tensor]:
    is_empty = (scores == -math.inf).all(3, keepdim=True)
    return torch.where(is_empty, 0, scores), is_empty


def _fill_empty(output: Tensor, is_empty: Tensor, scoring: Scoring) -> Tensor:
    return torch.where(is_empty, math.nan if scoring.nan_if_empty else 0, output)
