"""Which keys an attention call can see, as far as its mask and bias prove."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from ragged_compile.aten import RESHAPES
from ragged_compile.rewrite import Refusal, arguments
from ragged_compile.rewrite.match import fill_value, is_tensor, operand, rank
from ragged_compile.rewrite.match.attention import Attention

from .hoisting import Hoisting
from .layouts import sizes
from .selectors import HIDDEN, VisibleKeys

aten = torch.ops.aten

# A fill between this and HIDDEN is surely meant as a mask, but proves nothing.
_WEAK_FILL = -1e3


def _addends(node: Node) -> list[Node]:
    if node.target is not aten.add.Tensor or arguments(node)["alpha"] != 1:
        return []
    return [term for term in arguments(node).values() if is_tensor(term)]


def score_terms(node: Node) -> list[Node]:
    """What a bias is summed or reshaped from."""
    return [operand(node)] if node.target in RESHAPES else _addends(node)


def visible_keys(node: Node, call: Attention, hoisting: Hoisting) -> VisibleKeys:
    """Describe the keys that an attention call can see, or say why any key may count."""
    known, pending = [], [(call.bias, node)] if call.bias is not None else []
    while pending:
        term, user = pending.pop()
        if hoisting.is_known(term, user):
            known.append(term)
        elif hoisting.effects.is_stable(term):
            pending += [(part, term) for part in _addends(term)]
    mask = call.mask if call.mask is not None and hoisting.is_known(call.mask, node) else None
    if mask is not call.mask and (known or call.fill != -math.inf):
        raise Refusal("attention's mask is computed from the model's own results")

    key_count = sizes(call.key)[-2:-1]
    per_key = [term for term in (mask, *known) if term and sizes(term)[-1:] == key_count]
    if not any(map(hoisting.varies_by_call, per_key)):
        if call.causal:
            return VisibleKeys(None, (), -math.inf, rank(call.query))
        raise Refusal("attention has no padding mask, so every key is read")
    fills = [call.fill] if mask is not None else []
    fills += [-abs(number) for term in known for number in _constants_behind(term)]
    if HIDDEN < (fill := min(fills, default=0)) <= _WEAK_FILL or (mask and call.fill > HIDDEN):
        raise Refusal(
            f"attention masks with {fill:g}, which a large score could outweigh",
            "Mask with a bool tensor, -inf or torch.finfo(torch.float32).min.",
        )
    return VisibleKeys(mask, tuple(known), call.fill, rank(call.query))


def _constants_behind(node: Node) -> Iterator[float]:
    seen, pending = {node}, [node]
    while pending:
        step = pending.pop()
        for given in (step, *step.args) if step.op == "call_function" else ():
            if step.target is not aten.slice.Tensor and (number := fill_value(given)) is not None:
                yield number
        fresh = [given for given in step.all_input_nodes if given not in seen]
        seen.update(fresh)
        pending += fresh
