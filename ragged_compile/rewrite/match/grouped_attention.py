"""An attention call rebuilt on the stored keys and values, for the heads and beams passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ragged_compile import ops
from ragged_compile.rewrite import Refusal, Replacement, Size
from ragged_compile.rewrite.match import fake_value, is_one, quotient, same_sizes, shape
from ragged_compile.rewrite.match.attention import DENSE_ATTENTION, Attention

from .index_map import Indexed, Runs, copies, is_plain, size_of_runs, stored_size, table_of
from .lazy_view import Step, View, run_steps, with_later_views

aten = torch.ops.aten

# The runs of the batch and of the length: none, one pair for keys and values, or a pair for each.
Tables = Sequence[tuple[Runs, Runs]]

# Any other dtype runs the attention op's plain PyTorch reference.
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def require_cpu(node: Node) -> None:
    if fake_value(node).device.type != "cpu":
        raise Refusal(f"there is no attention kernel for {fake_value(node).device.type}")


def in_four_dims(found: Indexed, node: Node, groups: Sequence[Size]) -> Indexed:
    """Keys or values with the batch and heads of ``groups``, as the call ``node`` reads them."""
    batch, matrix = shape(node)[:-2], found.shape[-2:]
    result: Indexed | None = found
    if batch and len(found.dims) > 2 and not is_one(heads := found.shape[-3]):
        count = quotient(batch[-1], heads)
        result = None if count is None else found.with_dim(-3, (*found.dims[-3], *copies(count)))
    result = result and result.expand([*batch, *matrix])
    result = result and result.reshape([*groups, *matrix])
    if result is None:
        raise Refusal(f"cannot prove how {list(found.shape)} serves a batch of {list(batch)}")
    return result


def is_grouped(heads: Runs) -> bool:
    """Whether each stored head serves a run of adjacent query heads: 0 0 1 1."""
    return is_plain(heads[:-1]) and all(run.picks is None for run in heads[-1:])


def is_readable(found: Indexed) -> bool:
    """Whether the kernel can read these 4-D keys or values where they are stored."""
    return is_grouped(found.dims[1]) and is_plain(found.dims[3])


def readable(found: Indexed, given: Node, node: Node, groups: Sequence[Size]) -> Indexed:
    """``found`` if the kernel can read it, and otherwise the operand that it describes."""
    if not is_readable(found):
        found = in_four_dims(Indexed.of(View(given)), node, groups)
    return found if is_readable(found) else found.spread(1)


def needs_table(runs: Runs) -> bool:
    """Whether a dimension is more than plain or broadcast."""
    return not is_plain(runs) and not all(run.is_copies for run in runs)


def attend_to_stored(
    node: Node, call: Attention, groups: Sequence[Size], key: Indexed, values: Indexed, message: str
) -> Replacement:
    """The keys and values are 4-D, with grouped heads and a plain width."""
    require_cpu(node)
    if call.has_symbolic_settings:
        raise Refusal("the scale or the dropout probability is not a constant")
    batch, sizes = shape(node)[:-2], shape(node)
    query = View(call.query).regroup(batch, groups).expand([*groups, *shape(call.query)[-2:]])
    scores = [given and View(given).regroup(batch, groups) for given in (call.mask, call.bias)]
    last, steps = with_later_views(node, View(node).then(aten.reshape.default, sizes, sizes=sizes))

    tables = [(side.dims[0], side.dims[2]) for side in (key, values)]
    attend: Callable[..., Tensor] = partial(_through_rows, **call.settings)
    if all(not needs_table(batches) and is_plain(rows) for batches, rows in tables):
        tables, attend = [], partial(_through_batches, **call.settings)
        if _suits_flash(node, call, key.stored, values.stored, groups):
            attend = partial(_with_flash, scale=call.scale, is_causal=call.causal)
    elif repr(tables[0]) == repr(tables[1]):
        tables.pop()
        if is_plain(key.dims[2]):
            attend = partial(_through_batches, **call.settings)

    def build(views: Sequence[View | None], tables: Tables, steps: Sequence[Step]) -> Tensor:
        return run_steps(attend(*(view and view.build() for view in views), tables), steps)

    views = [query, key.stored, values.stored, *scores]
    return Replacement(build, (views, tables, steps), message, outputs=[last])


def _suits_flash(
    node: Node, call: Attention, key: View, values: View, groups: Sequence[Size]
) -> bool:
    """Torch's kernel, if ours has no fast path and torch's would not repeat the heads itself."""
    return (
        fake_value(node).dtype not in KERNEL_DTYPES
        and node.target is not DENSE_ATTENTION
        and same_sizes(key.shape, values.shape)
        and same_sizes(key.shape[:1], groups[:1])
        and call.dropout_p == 0
    )


def _with_flash(*operands: Any, **settings: Any) -> Tensor:
    query, key, values, mask, bias, _ = operands
    return F.scaled_dot_product_attention(
        query, key, values, bias if mask is None else mask, enable_gqa=True, **settings
    )


def _through_batches(*operands: Any, **settings: Any) -> Tensor:
    query, key, values, mask, bias, tables = operands
    key_batch = table_of(tables[0][0], query.device) if tables else None
    return ops.dense_attention(
        query, key, values, key_batch=key_batch, mask=mask, bias=bias, **settings
    )


def _through_rows(*operands: Any, **settings: Any) -> Tensor:
    query, key, values, mask, bias, tables = operands
    device = query.device
    key_rows, *value_rows = (
        (table_of(batches, device)[:, None] * stored_size(rows) + table_of(rows, device)).flatten()
        for batches, rows in tables
    )
    output = ops.batched_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        values.transpose(1, 2),
        key_count=size_of_runs(tables[0][1]),
        key_rows=key_rows,
        value_rows=value_rows[0] if value_rows else None,
        mask=mask,
        bias=bias,
        **settings,
    )
    return output.transpose(1, 2)


def batch_and_heads(node: Node) -> tuple[Size, Size]:
    """The first dimension of an attention call's result, and the rest of its batch as heads."""
    batch = shape(node)[:-2]
    return math.prod(batch[:1]), math.prod(batch[1:])
