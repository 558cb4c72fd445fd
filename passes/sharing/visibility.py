"""What the masks of some attention calls let each row see, as flags over the rows."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ragged_compile.ops.equal_rows import EQUAL_ROWS
from ragged_compile.passes.padding.thresholds import STRONG
from ragged_compile.rewrite.match import is_one


class Masking(NamedTuple):
    """The mask and the bias are nodes or traced tensors, over [batch, heads, queries, keys]."""

    mask: Any
    bias: Any
    fill: float
    causal: bool
    window: int | None


def find_owners(
    keep: Tensor, features: Sequence[Tensor], maskings: Sequence[Masking], by_position: bool
) -> Tensor:
    """The result of `EQUAL_ROWS`, for rows that attend to each other under these masks."""
    places = torch.arange(keep.shape[1], device=keep.device)
    columns = [
        given.detach().reshape(*given.shape[:2], math.prod(given.shape[2:])) for given in features
    ]
    columns += [places[None, :, None]] if by_position else []
    pairs = []
    for masking in maskings:
        for given in (masking.mask, masking.bias):
            if given is None:
                continue
            if is_one(given.shape[2]) or is_one(given.shape[3]):
                columns.append(given.detach().flatten(2).mT)
            else:
                pairs.append(given.detach())
    flags = [_flags(masking, places) for masking in maskings]
    visible, sees_later, blind = (functools.reduce(operator.or_, each) for each in zip(*flags))
    if pairs or any(masking.window is not None for masking in maskings):
        # Nothing compares what such a row sees of the later keys.
        blind = blind | (sees_later & ~visible)
    columns = [given.long() if given.dtype == torch.int32 else given for given in columns]
    return EQUAL_ROWS(keep, visible, sees_later, blind, columns, pairs)


def _flags(masking: Masking, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether a row is a key that is seen, sees a later key, or spreads over hidden ones."""
    mask, bias, fill, causal, window = masking
    never = places.new_zeros((1, 1), dtype=torch.bool)
    if mask is None and bias is None:
        return ~never, never if causal else ~never, never
    is_over_keys = mask is not None and is_one(mask.shape[2]) and fill <= STRONG.hidden
    if is_over_keys and bias is not None and is_one(bias.shape[0]) and window is None:
        # Joined, they would be as large as the scores. Each flag may be set where it need not be.
        visible, sees_later, blind = _flags(masking._replace(bias=None), places)
        return visible, sees_later, blind | ~(bias.detach() > STRONG.seen).all(3).all(1)
    sees, blind = mask, never
    if bias is not None or fill != -math.inf:
        offsets = (
            places.new_zeros((), dtype=torch.float32) if bias is None else bias.detach().float()
        )
        if mask is not None:
            offsets = torch.where(mask, offsets, fill if fill == -math.inf else max(fill, -1e30))
        sees, strong = ~(offsets <= STRONG.hidden), offsets > STRONG.seen
        # By the bias itself, since a float64 one may be finite where `offsets` is not.
        finite = (
            offsets > -math.inf
            if bias is None
            else (offsets > -math.inf) | (bias.detach() > -math.inf)
        )
        if causal or window is not None:
            gap = places[:, None] - places
            near = gap.abs() <= (math.inf if window is None else window)
            near = near & (gap >= 0) if causal else near
            strong, finite = strong & near, finite & near
        blind = (finite.any(3) & ~strong.any(3)).any(1)
    if causal or is_one(sees.shape[2]):
        sees_later = never if causal else ~never
    else:
        sees_later = (sees & (places[:, None] < places)).any((1, 3))
    return sees.any((1, 2)), sees_later, blind
