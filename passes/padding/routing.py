"""Rows that are routed to experts. A dead row need not be routed at all.

    row, slot = where(choices == expert)
    result.index_add_(0, row, run_expert(x[row]) * gates[row, slot, None])

The experts run on as many rows as they are sent, so only the condition has to change.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from ragged_compile.aten import RESHAPES, SHAPE_ONLY, overloads
from ragged_compile.rewrite import Editor, arguments
from ragged_compile.rewrite.match import calls, data_users, is_tensor, operand

from .axes import AxisLabels
from .layouts import Axis, Layout, sizes

aten = torch.ops.aten

_SELECTIONS = frozenset(overloads("where nonzero_numpy"))


@dataclass
class Routing:
    """All the experts that add into one result."""

    result: Node  # the last of the additions
    selections: list[Node] = field(default_factory=list)
    # Each op that reads rows by their numbers, or chooses them, with the value whose rows they are.
    reads: list[tuple[Node, Node]] = field(default_factory=list)


def find_routings(editor: Editor, labels: AxisLabels) -> list[Routing]:
    effects, found = editor.effects, []
    for node in editor.graph.find_nodes(op="call_function", target=aten.index_add_.default):
        additions = sorted(effects.writes(node))
        if node is not additions[-1] or effects.is_input(node) or effects.escapes(node):
            continue
        # Nothing else may see the sum before it is complete, or by another name.
        earlier = [alias for alias in effects.aliases(node) if alias < node]
        if any(user not in additions for alias in earlier for user in data_users(alias)):
            continue
        routing = Routing(node)
        if all(_follow(addition, routing, labels) for addition in additions):
            found.append(routing)
    return found


def _numbering(node: Node, dim: int, labels: AxisLabels) -> tuple[Axis, ...] | None:
    """How the places along a dimension stand for rows, if it holds them all and nothing else."""
    layout = labels.layouts.get(node)
    if (
        layout is None
        or layout.dims != {dim}
        or sizes(node)[dim] != layout.grid[0] * layout.grid[1]
    ):
        return None
    return tuple(axis.at(0) for axis in layout.axes)


def _is_numbered_as(result: Node, node: Node, dim: int, labels: AxisLabels) -> bool:
    layout = labels.layouts[result]
    if sizes(node)[dim] == sizes(result)[0]:
        labels.spread(node, layout.with_axes([axis.at(dim) for axis in layout.axes]))
    return _numbering(node, dim, labels) == _numbering(result, 0, labels)


def _follow(addition: Node, routing: Routing, labels: AxisLabels) -> bool:
    """Whether all that one selection picks goes, row by row, into this addition alone."""
    if addition.target is not aten.index_add_.default:
        return False
    named, numbering = arguments(addition), _numbering(routing.result, 0, labels)
    row = named["index"]
    if named["dim"] != 0 or numbering is None or row.target is not operator.getitem:
        return False
    selection = operand(row)
    if not calls(selection, _SELECTIONS):
        return False
    condition = operand(selection)
    if not _is_numbered_as(routing.result, condition, row.args[1], labels):
        return False

    (count,) = sizes(row)
    picks = Layout(None, Axis(0, count))
    routed = dict.fromkeys(selection.users, picks)
    reads, pending = [(selection, condition)], list(routed)
    while pending:
        given = pending.pop()
        for user in given.users:
            if user is addition or user.target in SHAPE_ONLY:
                continue
            if user.target is aten.index.Tensor and row in user.args[1]:  # type: ignore[operator]
                source, indices = arguments(user).values()
                dims = [dim for dim, index in enumerate(indices) if index is not None]
                is_plain = all(indices[dim] in selection.users for dim in dims)
                if source in routed or not is_plain or dims != list(range(dims[0], dims[-1] + 1)):
                    return False
                if _is_numbered_as(routing.result, source, indices.index(row), labels):
                    reads.append((user, source))
                layout: Layout | None = Layout(None, Axis(dims[0], count))
            else:
                row_map = labels.row_maps.get(user)
                if row_map is None or given not in row_map.operands:
                    return False
                layout = row_map.forward(given, routed[given])
            if layout is None or routed.get(user, layout) != layout:
                return False
            if user not in routed:
                routed[user] = layout
                pending.append(user)
    numbers = [user for node in routed for user in node.users if user.target in SHAPE_ONLY]
    if routed.get(named["source"]) != picks or not all(_only_shapes(n, routed) for n in numbers):
        return False
    routing.selections.append(selection)
    routing.reads += reads
    return True


def _only_shapes(number: Node, routed: dict[Node, Layout]) -> bool:
    """Fewer picks must change nothing else, as dividing by their number would."""
    return not is_tensor(number) and all(
        (user in routed and calls(user, RESHAPES | {aten.expand.default}))
        or _asserts_a_range(user, number)
        for user in number.users
    )


def _asserts_a_range(test: Node, number: Node) -> bool:
    """``0 <= number`` or ``number <= most``, as torch checks of every such count."""
    at_least_none = test.target is operator.ge and test.args == (number, 0)
    at_most = test.target is operator.le and test.args[0] is number
    only_asserted = all(user.target is aten._assert_scalar.default for user in test.users)
    return (at_least_none or at_most) and only_asserted
