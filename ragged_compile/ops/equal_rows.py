"""Which rows of a batch are equal after any number of layers, told from the layers' inputs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ragged_compile.ops.library import define_raw_op
from ragged_compile.ops.page_pool import as_bits


def _equal_rows(
    keep: Tensor,
    is_visible: Tensor,
    is_open: Tensor,
    is_unique: Tensor,
    features: list[Tensor],
    pairs: list[Tensor],
) -> Tensor:
    """For each row that is kept, the flat index of the first that equals it. The others get -1.

    The flags broadcast to ``[batch, length]``. A visible row is a key that some query sees, an open
    one may see a later key, and a unique one equals no other. ``features`` broadcast to
    ``[batch, length, any]``, and ``pairs``, which are masks and biases, to
    ``[batch, any, length, length]``.

    Two rows are alike if they agree bit for bit in their features, in their distance from the last
    visible row and in their pairs with each visible row so far, and those rows are alike in turn.
    That makes them equal, unless one is open or follows an open row that is visible. Then all the
    visible rows of their sequences must be alike too.
    """
    batch, length = keep.shape
    flags = torch.stack(torch.broadcast_tensors(keep, is_visible, is_open, is_unique), -1).tolist()
    contents = [as_bits(given).expand(batch, length, -1).tolist() for given in features]
    scores = [as_bits(given).expand(batch, -1, length, length) for given in pairs]
    nodes: dict[Hashable, int] = {}
    firsts: dict[Hashable, int] = {}
    owners = [-1] * (batch * length)
    for sequence, own_flags in enumerate(flags):
        parent, sees_open = -1, False
        chain: list[int] = []
        found: list[tuple[int, int, bool]] = []
        for at, (is_kept, visible, sees_later, unique) in enumerate(own_flags):
            if not is_kept:
                continue
            row, seen = sequence * length + at, [*chain, at]
            key: Any = [parent, visible, at - chain[-1] if chain else 0, row if unique else None]
            key += [given[sequence][at] for given in contents]
            key += [
                (s[sequence][:, at, seen].tolist(), s[sequence][:, seen, at].tolist())
                for s in scores
            ]
            node = nodes.setdefault(repr(key), len(nodes))
            found.append((row, node, sees_open or sees_later))
            if visible:
                parent, sees_open, chain = node, sees_open or sees_later, seen
        for row, node, needs_whole in found:
            owners[row] = firsts.setdefault((node, parent if needs_whole else None), row)
    return torch.tensor(owners, dtype=torch.int64, device=keep.device).view(batch, length)


define_raw_op(
    "_equal_rows",
    "(Tensor keep, Tensor is_visible, Tensor is_open, Tensor is_unique, Tensor[] features, "
    "Tensor[] pairs) -> Tensor",
    _equal_rows,
    lambda keep, *_: keep.new_empty(keep.shape, dtype=torch.int64),
    _equal_rows,
)

EQUAL_ROWS = torch.ops.ragged._equal_rows.default
