"""Choose among torch's kernels for each of our attention calls."""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from typing import Any

from torch.fx import Node

from ragged_compile.ops import support
from ragged_compile.ops.scoring import Scoring
from ragged_compile.ops.varlen_attention import WIDEST, WIDTH_STEP
from ragged_compile.rewrite import Refusal, Replacement, arguments, provably
from ragged_compile.rewrite.match import calls, fake_value, is_one, needs_grad, same_sizes, shape
from ragged_compile.rewrite.match.attention import DENSE_ATTENTION, scoring_of
from ragged_compile.rewrite.match.listing import PACKED_ATTENTION, is_packed

from .padded import attend_dense, attend_on_slots, hides_for_certain, suits_sdpa
from .sides import Side
from .varlen import attend_varlen


def lower_attention(rounded: Container[Node], node: Node) -> Replacement | None:
    if not calls(node, (DENSE_ATTENTION, PACKED_ATTENTION)):
        return None
    if not support.is_cuda(fake_value(node).device):
        return None
    named = arguments(node)
    if named.get("key_batch") or (node.target is PACKED_ATTENTION and not is_packed(node)):
        raise Refusal("this attention runs in plain PyTorch, which waits for the device")
    scoring = scoring_of(node)
    heads, mask, bias = [named[n] for n in ("query", "key", "value")], named["mask"], named["bias"]
    is_fused = suits_sdpa(scoring, fake_value(node).dtype, mask, bias and fake_value(bias))
    seeds = named["seeds"]
    padded = f"attention {'runs on SDPA' if is_fused and not seeds else 'is written out'}"
    if node.target is DENSE_ATTENTION:
        return Replacement(
            partial(attend_dense, scoring=scoring), (heads, mask, bias, seeds), padded
        )

    queries = Side.of(heads[0], named["query_positions"], rounded)
    keys = Side.of(heads[1], named["key_positions"], rounded)
    same_rows = queries.listed is not None and queries.listed is keys.listed
    reason = _against_mask(named, scoring, keys, same_rows) or _against_heads(heads, scoring)
    if reason:
        attend = partial(attend_on_slots, scoring=scoring)
        message = f"{padded}, in the padded shape, because {reason}"
        return Replacement(attend, (heads, queries, keys, mask, bias, seeds), message)
    attend = partial(
        attend_varlen, scoring=scoring, same_rows=same_rows, needs_grad=needs_grad(node)
    )
    message = "attention runs on torch's variable-length kernel"
    return Replacement(attend, (heads, queries, keys, mask), message)


def _against_mask(named: dict[str, Any], scoring: Scoring, keys: Side, same_rows: bool) -> str:
    """Why the variable-length kernels cannot give these weights, if they cannot."""
    mask = named["mask"]
    is_edited = named["bias"] or scoring.softcap is not None or scoring.sink
    if is_edited or not hides_for_certain(scoring, mask):
        return "its scores have a bias, a cap, a sink or a weak fill"
    if named["seeds"]:
        return "its dropout is a hash of the positions"
    if scoring.scale is not None and not scoring.scale > 0:
        return "its scale is not positive"
    if keys.positions or scoring.window is not None:
        return "it reads its keys by their positions"
    if mask and (scoring.causal or not all(map(is_one, shape(mask)[1:3]))):
        return "its mask differs between queries or heads"
    if scoring.causal and not same_rows:
        return "it is causal, and its queries are other rows than its keys"
    return ""


def _against_heads(heads: list[Node], scoring: Scoring) -> str:
    query, key, value = (shape(given)[-2:] for given in heads)
    given, width = fake_value(heads[0]), query[1]
    if not (support.ATTENTION.is_tuned_for(given) and support.has_varlen_kernels(given.device)):
        return f"this device has no variable-length kernel for {given.dtype}"
    if not (provably(width % WIDTH_STEP == 0) and provably(width <= WIDEST)):
        return f"its head width is not known to be a multiple of {WIDTH_STEP}, up to {WIDEST}"
    if not same_sizes(key, value):
        return "its keys and values differ in shape"
    if given.itemsize > 2 and (scoring.dropout_p or not same_sizes(query, key)):
        return "the kernel for float32 takes neither dropout nor grouped heads"
    return ""
