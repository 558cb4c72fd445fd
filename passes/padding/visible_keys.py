"""Which keys an attention call can see, as far as its mask and bias prove."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from ragged_compile.aten import RESHAPES
from ragged_compile.rewrite import Refusal, arguments
from ragged_compile.rewrite.match import is_tensor, operand, rank
from ragged_compile.rewrite.match.attention import Attention
from ragged_compile.rewrite.match.fills import WEAKEST_FILL, lowest_fill, may_hold_a_fill

from .bounds import Bounds
from .hoisting import Hoisting
from .layouts import sizes
from .selectors import VisibleKeys
from .thresholds import STRONG
from .variation import Variation

aten = torch.ops.aten


class Visibility(NamedTuple):
    keys: VisibleKeys
    bound: Node | None = None  # of the scores, where the fill alone is too weak to hide a key


def _addends(node: Node) -> list[Node]:
    if node.target is not aten.add.Tensor or arguments(node)["alpha"] != 1:
        return []
    return [term for term in arguments(node).values() if is_tensor(term)]


def score_terms(node: Node) -> list[Node]:
    """What a bias is summed or reshaped from."""
    return [operand(node)] if node.target in RESHAPES else _addends(node)


def find_visibility(
    node: Node, call: Attention, hoisting: Hoisting, variation: Variation, bounds: Bounds
) -> Visibility:
    """Describe the keys that an attention call can see, or say why any key may count."""
    known, computed = [], []
    pending = [(call.bias, node)] if call.bias is not None else []
    while pending:
        term, user = pending.pop()
        if hoisting.is_known(term, user):
            known.append(term)
        elif hoisting.effects.is_stable(term) and _addends(term):
            pending += [(part, term) for part in _addends(term)]
        else:
            computed.append(term)
    mask = call.mask if call.mask is not None and hoisting.is_known(call.mask, node) else None
    if mask is not None and call.fill <= STRONG.hidden:
        # A position bias hides no key, and joined to the mask it would be as large as the scores.
        known = [term for term in known if hoisting.varies_by_call(term) or may_hold_a_fill(term)]
    is_partly_unknown = mask is not call.mask or any(map(may_hold_a_fill, computed))
    if is_partly_unknown and (known or call.fill != -math.inf):
        raise Refusal("attention's mask is computed from the model's own results")

    # For each term that tells keys apart, the dimensions along which it varies, from the right.
    given = [term for term in (mask, *known) if term is not None]
    varying = {term: {d - rank(term) for d in variation.varying_dims(term)} for term in given}
    varying = {term: dims for term, dims in varying.items() if -1 in dims}
    batch_dim, is_single = -rank(call.query), sizes(node)[0] == 1
    by_sequence = any(batch_dim in dims for dims in varying.values())
    by_query = any(-2 in dims for dims in varying.values())
    fill = min(lowest_fill(known), call.fill if mask is not None else 0)
    # One row of a mask for the whole batch, or for a batch of one, may still mark padding.
    marks_padding = any(
        hoisting.varies_by_call(term) and (batch_dim in dims or is_single or -2 not in dims)
        for term, dims in varying.items()
    )
    if not marks_padding:
        if call.causal:
            return Visibility(VisibleKeys(None, (), -math.inf, rank(call.query), False))
        if not by_query or fill > WEAKEST_FILL:
            raise Refusal("attention has no padding mask, so every key is read")

    is_weak = fill > STRONG.hidden or (mask is not None and call.fill > STRONG.hidden)
    can_bound = is_weak and not computed and not call.has_symbolic_settings
    bound = bounds.of_scores(node, call) if can_bound else None
    mask_shows = mask is not None and call.fill > (WEAKEST_FILL if bound else STRONG.hidden)
    if mask_shows or (STRONG.hidden < fill <= WEAKEST_FILL and bound is None):
        raise Refusal(
            f"attention masks with {call.fill if mask_shows else fill:g}, which a large score "
            "could outweigh",
            "Mask with a bool tensor, -inf or torch.finfo(torch.float32).min.",
        )
    follows_queries = by_query and not by_sequence
    keys = VisibleKeys(
        mask, tuple(known), call.fill, rank(call.query), marks_padding, bool(bound), follows_queries
    )
    return Visibility(keys, bound)
