"""A loop over time that stands still at the pads reads a position only where its mask is set.

for t in range(length):
    state = where(mask[:, t, None], step(state, h[:, t]), state)
"""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from torch.fx import Node

from ragged_compile.aten import (
    CASTS,
    COPIES,
    MATMULS,
    PERMUTES,
    RESHAPES,
    SLICES,
    SPLITS,
    overloads,
)
from ragged_compile.ops.dropout import DROPOUT
from ragged_compile.rewrite import arguments
from ragged_compile.rewrite.match import calls, data_users, is_tensor, operand

from .facts import Facts
from .layouts import Axis, Layout, sizes
from .partial_reads import Read, match_gate
from .row_maps import RowMap
from .selectors import MaskedRows, Step

aten = torch.ops.aten

TAKE_POSITIONS = (aten.select.int, aten.unbind.int)

# The step runs on zeros in place of the rows that are skipped. These ops and their gradients stay
# finite there, so the mask still removes what comes of them.
_FINITE = frozenset(
    {operator.getitem, DROPOUT, *RESHAPES, *PERMUTES, *COPIES, *CASTS, *SLICES, *SPLITS, *MATMULS}
) | frozenset(
    overloads("""
        add.Tensor sub.Tensor rsub.Scalar mul.Tensor neg expand cat stack linear addmm gather
        tanh sigmoid relu gelu silu logsumexp max.dim amax sum.dim_IntList softmax.int
        log_softmax.int logaddexp maximum gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell
    """)
)
# Keeps the analysis linear in the size of the graph.
_LONGEST_STEP = 48

RowMaps = Callable[[Node], RowMap | None]


def layout_by_steps(node: Node, facts: Facts, row_map_of: RowMaps) -> Layout | None:
    """Batch first or time first, if the node takes masked steps along one of the two."""
    shape, dim = sizes(operand(node)), arguments(node)["dim"]
    if len(shape) < 3 or dim not in (0, 1) or operand(node) in facts.hoisting.hoistable:
        return None
    layout = Layout.along(shape, 1 - dim, dim)
    return layout if layout and steps_read(node, layout, facts, row_map_of) else None


def steps_read(node: Node, layout: Layout, facts: Facts, row_map_of: RowMaps) -> list[Step] | None:
    """If ``node`` takes positions of a value with this layout, the masks that gate each."""
    if not calls(node, TAKE_POSITIONS) or layout.batch is None:
        return None
    named, shape = arguments(node), sizes(operand(node))
    dim = named["dim"] % len(shape)
    if dim != layout.length.dim or any(shape[axis.dim] != axis.size for axis in layout.axes):
        return None
    taken = {node: named["index"]} if "index" in named else {n: n.args[1] for n in node.users}
    # With the length gone, the sequences are the rows.
    sequences = Layout(None, Axis(layout.batch.dim - (layout.batch.dim > dim), layout.batch.size))
    steps = []
    for value, index in taken.items():
        masks = _gates_after(value, sequences, facts, row_map_of)
        if not masks or not isinstance(index, int):
            return None
        steps.append(Step(index, masks))
    return steps


def _gates_after(
    start: Node, layout: Layout, facts: Facts, row_map_of: RowMaps
) -> tuple[MaskedRows, ...] | None:
    """The masks at which every use of ``start`` ends, if each does, sequence by sequence."""
    layouts, pending, masks = {start: layout}, [start], []
    while pending:
        given = pending.pop()
        if len(layouts) > _LONGEST_STEP or not facts.hoisting.effects.is_stable(given):
            return None
        own = layouts[given]
        for user in data_users(given):
            gate = match_gate(Read(user, given, facts)) if is_tensor(given) else None
            if gate and gate.dims == own.dims:
                masks.append(MaskedRows(gate.mask, gate.unread, own, sizes(given)))
                continue
            row_map = row_map_of(user) if calls(user, _FINITE) else None
            found = row_map and given in row_map.operands and row_map.forward(given, own)
            if not found or layouts.get(user, found) != found:
                return None
            if user not in layouts:
                layouts[user] = found
                pending.append(user)
    return tuple(masks)
