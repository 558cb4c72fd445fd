"""An attention call rebuilt on the stored keys and values, for heads, beams and paging."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ragged_compile import ops
from ragged_compile.ops.scoring import without_none
from ragged_compile.ops.support import ATTENTION, ATTENTION_KERNEL
from ragged_compile.rewrite import Refusal, Replacement, Size, arguments, provably_equal
from ragged_compile.rewrite.match import fake_value, is_one, quotient, rank, same_sizes, shape
from ragged_compile.rewrite.match.attention import SDPA, Attention

from .index_map import (
    Factors,
    IndexMap,
    copies,
    full_size,
    is_copies,
    is_gathered,
    is_plain,
    stored_places,
)
from .lazy_view import Step, View, run_steps, with_later_views

TILED_HEADS = (
    "heads are tiled (0 1 0 1), not repeated in place (0 0 1 1)",
    "Order the query heads so that those which share a key head are adjacent.",
)


class Groups(NamedTuple):
    """How the leading dimensions of an attention call are merged into two."""

    batch: Size
    heads: Size

    @staticmethod
    def of(node: Node) -> Groups:
        leading = shape(node)[:-2]
        return Groups(math.prod(leading[:1]), math.prod(leading[1:]))


def in_four_dims(found: IndexMap, node: Node, groups: Groups) -> IndexMap:
    """Keys or values with the batch and heads of ``groups``, as the call ``node`` reads them."""
    batch, matrix = shape(node)[:-2], found.shape[-2:]
    result: IndexMap | None = found
    if batch and len(found.dims) > 2 and not is_one(heads := found.shape[-3]):
        count = quotient(batch[-1], heads)
        result = None if count is None else found.with_dim(-3, (*found.dims[-3], *copies(count)))
    result = result and result.expand([*batch, *matrix])
    result = result and result.reshape([*groups, *matrix])
    if result is None:
        raise Refusal(f"cannot prove how {list(found.shape)} serves a batch of {list(batch)}")
    return result


def is_grouped(heads: Factors) -> bool:
    """Whether each stored head serves a run of adjacent query heads: 0 0 1 1."""
    return is_plain(heads[:-1]) and not is_gathered(heads)


def is_readable(found: IndexMap) -> bool:
    """Whether the kernel can read these 4-D keys or values where they are stored."""
    _, heads, _, width = found.dims
    return is_grouped(heads) and is_plain(width)


def readable(found: IndexMap, given: Node, node: Node, groups: Groups) -> IndexMap:
    """``found`` if the kernel can read it, and otherwise the operand that it describes."""
    if not is_readable(found):
        found = in_four_dims(IndexMap.of(View(given)), node, groups)
    return found if is_readable(found) else found.spread(1)


def needs_index(factors: Factors) -> bool:
    """Whether a dimension is more than plain or broadcast."""
    return not is_plain(factors) and not is_copies(factors)


def replace_attention(
    node: Node,
    call: Attention,
    groups: Groups,
    attend: Callable[..., Tensor],
    operands: Sequence[Any],
    message: str,
    *,
    length_first: bool = False,
    needs_no_kernel: bool = False,
) -> Replacement:
    """Replace the call by ``attend(query, *operands, mask=..., bias=..., **call.settings)``.

    The query and the result are ``[batch, heads, length, width]``, or have their length first.
    """
    device = fake_value(node).device
    if not (ATTENTION if needs_no_kernel else ATTENTION_KERNEL).runs_on(device):
        raise Refusal(
            f"there is no attention kernel for {device.type} that reads these keys in place"
        )
    if call.has_symbolic_settings:
        raise Refusal("a setting of this attention, such as its scale, is not a constant")
    batch, order = shape(node)[:-2], (0, 2, 1, 3) if length_first else (0, 1, 2, 3)
    query = View(call.query).regroup(batch, groups).expand([*groups, *shape(call.query)[-2:]])
    named = {"mask": call.mask, "bias": call.bias} | without_none({"seeds": call.seeds})
    over_scores = [given and View(given).regroup(batch, groups) for given in named.values()]
    sizes = [*groups, *shape(node)[-2:]]
    result = View.of_result([sizes[dim] for dim in order]).permute(order).reshape(shape(node))
    last, steps = with_later_views(node, result)

    def build(views: Sequence[View], operands: Sequence[Any], steps: Sequence[Step]) -> Tensor:
        query, *others = (view and view.build() for view in views)
        keywords = dict(zip(named, others)) | call.settings
        return run_steps(attend(query, *operands, **keywords), steps)

    inputs = ([query.permute(order), *over_scores], operands, steps)
    return Replacement(build, inputs, message, outputs=[last])


def attend_to_stored(
    node: Node, call: Attention, groups: Groups, key: IndexMap, value: IndexMap, message: str
) -> Replacement:
    """The keys and values are 4-D and `is_readable`."""
    (key_batch, _, key_length, _), (value_batch, _, value_length, _) = key.dims, value.dims
    same_batches = provably_equal(key_batch, value_batch)
    whole_sequences = is_plain(key_length) and is_plain(value_length)
    # The gathers are what is replaced, so they are no inputs.
    operands = (key._replace(gathers=()), value._replace(gathers=()))
    attend: Callable[..., Tensor]
    if whole_sequences and not needs_index(key_batch) and not needs_index(value_batch):
        suits_torch = _suits_torch(node, call, key.stored, value.stored, groups)
        attend = partial(_with_torch, node) if suits_torch else _in_place
        folds = attend is _in_place and _folds_into_queries(call, key.stored, value.stored, groups)
        return replace_attention(
            node, call, groups, attend, operands, message, needs_no_kernel=folds
        )
    if whole_sequences and same_batches:
        attend = _through_batches
    else:
        same_rows = same_batches and provably_equal(key_length, value_length)
        attend = partial(_through_rows, same_rows=same_rows)
        return replace_attention(node, call, groups, attend, operands, message, length_first=True)
    return replace_attention(node, call, groups, attend, operands, message)


def _folds_into_queries(call: Attention, key: View, value: View, groups: Groups) -> bool:
    """Whether the heads that share keys can pass for more queries of one head, in any kernel."""
    scores = [shape(given) for given in (call.mask, call.bias) if given]
    return (
        not (call.causal or call.window is not None or call.seeds)
        and all(is_one(size) for sizes in scores for size in sizes[-3:-1])
        and rank(call.query) == 4
        and same_sizes(key.shape[:2], value.shape[:2])
        and same_sizes(key.shape[:1], [groups.batch])
    )


def _suits_torch(node: Node, call: Attention, key: View, value: View, groups: Groups) -> bool:
    """Whether our kernel has no fast path, and torch's would not repeat the heads itself."""
    return (
        node.target is SDPA
        and not ATTENTION.is_tuned_for(fake_value(node))
        and same_sizes(key.shape, value.shape)
        and same_sizes(key.shape[:1], [groups.batch])
        and call.dropout_p == 0
    )


def _with_torch(
    node: Node, query: Tensor, key: IndexMap, value: IndexMap, mask: Any, bias: Any, **_: Any
) -> Tensor:
    """The call of SDPA as it was written, with other operands."""
    operands = {"query": query, "key": key.stored.build(), "value": value.stored.build()}
    changed = {**operands, "attn_mask": bias if mask is None else mask, "enable_gqa": True}
    return SDPA(**arguments(node) | changed)


def _in_place(query: Tensor, key: IndexMap, value: IndexMap, **keywords: Any) -> Tensor:
    return ops.dense_attention(query, key.stored.build(), value.stored.build(), **keywords)


def _through_batches(query: Tensor, key: IndexMap, value: IndexMap, **keywords: Any) -> Tensor:
    key_batch = stored_places(key.dims[0], query.device)
    return _in_place(query, key, value, key_batch=key_batch, **keywords)


def _through_rows(
    query: Tensor, key: IndexMap, value: IndexMap, same_rows: bool, **keywords: Any
) -> Tensor:
    def rows_of(found: IndexMap) -> Tensor:
        batch, _, length, _ = found.dims
        return stored_places((*batch, *length), query.device)

    return ops.batched_attention(
        query,
        key.stored.build().transpose(1, 2),
        value.stored.build().transpose(1, 2),
        key_count=full_size(key.dims[2]),
        key_rows=rows_of(key),
        value_rows=None if same_rows else rows_of(value),
        **keywords,
    )
