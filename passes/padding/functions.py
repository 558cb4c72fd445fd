"""A custom ``autograd.Function`` runs packed if its forward and its backward are both row-wise.

The backward must also give 0 where its gradient is 0, since that is what a dead row gets.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ragged_compile._torch.graphs import tensors_in
from ragged_compile.aten import CASTS, COPIES, MASKED_FILLS, PERMUTES, WHERES, overloads
from ragged_compile.rewrite import Refusal, arguments
from ragged_compile.rewrite.match import (
    calls,
    fake_value,
    fill_value,
    is_tensor,
    op_name,
    operand,
    rank,
)
from ragged_compile.rewrite.opaque import FunctionBodies, Opaque

from .layouts import Axis, Layout, sizes
from .row_maps import RowMap

aten = torch.ops.aten

_SUMS = frozenset(overloads("sum.dim_IntList sum"))
_KEEP_ZEROS = (
    COPIES | CASTS | PERMUTES | _SUMS | frozenset(overloads("neg div.Tensor mean.dim unsqueeze"))
)

Layouts = dict[Node, Layout]


def of_function(node: Node, rule_for: Callable[[Node], Any]) -> RowMap:
    opaque = node.target
    assert isinstance(opaque, Opaque)
    refusal = Refusal(f"{op_name(node)} is a barrier, which reads all of its operands")
    shapes = {tuple(map(str, result.shape)) for result in tensors_in(fake_value(node))}
    bodies = opaque.function
    if bodies is None or len(shapes) != 1 or not opaque.is_pure or not _keeps_zeros(bodies):
        raise refusal
    full, every = sizes(node), tuple(range(len(sizes(node))))
    tensors = [given for given in node.args if is_tensor(given)]
    with_rows: list[Any] = [given for given in tensors if sizes(given) == full]  # type: ignore[arg-type]
    places = {place for place, given in enumerate(node.args) if given in with_rows}
    mixed = [
        dim
        for dim in every
        if not _is_row_wise(bodies, places, Layout(None, Axis(dim, full[dim])), rule_for)
    ]
    if not with_rows:
        raise refusal
    return RowMap(node, dict.fromkeys(with_rows, every), frozenset(mixed))


def _outputs(graph: Graph) -> list[Any]:
    found: list[Any] = []
    map_aggregate(graph.output_node().args, found.append)
    return found


def _is_row_wise(
    bodies: FunctionBodies, places: set[int], layout: Layout, rule_for: Callable[[Node], Any]
) -> bool:
    inputs = bodies.forward.find_nodes(op="placeholder")
    forward = _follow(bodies.forward, {inputs[at]: layout for at in places}, rule_for, sums=False)
    if forward is None:
        return False
    # The backward takes a gradient for each result, and then what the forward saved.
    results = [forward.get(given) for given in _outputs(bodies.forward)]
    if any(found != layout for found in results[: bodies.result_count]):
        return False
    inputs = bodies.backward.find_nodes(op="placeholder")
    known = {given: found for given, found in zip(inputs, results) if found}
    backward = _follow(bodies.backward, known, rule_for, sums=True)
    return backward is not None and all(
        gradient is None or backward.get(gradient) == (layout if place in places else None)
        for place, gradient in enumerate(_outputs(bodies.backward))
    )


def _follow(
    graph: Graph, layouts: Layouts, rule_for: Callable[[Node], Any], *, sums: bool
) -> Layouts | None:
    """Label every value that holds rows, unless some op mixes them or depends on their number."""
    summed: set[Node] = set()
    for node in graph.nodes:
        held = [given for given in node.all_input_nodes if given in layouts]
        if summed.intersection(node.all_input_nodes):
            if held and node.op != "output":
                return None  # a sum over the rows comes back to each of them
            summed.add(node)
        if not held or node.op == "output":
            continue
        if sums and calls(node, _SUMS) and _sums_rows(node, layouts[held[0]]):
            summed.add(node)
            continue
        rule = rule_for(node)
        build = rule.row_map
        if node.target in (aten.zeros_like.default, aten.ones_like.default):
            layouts[node] = layouts[held[0]]
            continue
        try:
            rule.check(node)
            row_map = None if build is None else build(node)
        except Refusal:
            return None
        if row_map is None or not row_map.operands.keys() >= set(held):
            return None
        layout, *others = {row_map.forward(given, layouts[given]) for given in held}
        rowless = [given for given in row_map.operands if given not in held]
        if layout is None or others or not all(row_map.is_shared(n, layout) for n in rowless):
            return None
        layouts[node] = layout
    return layouts


def _sums_rows(node: Node, layout: Layout) -> bool:
    """As the gradient of a weight does. Dead rows must add nothing to it."""
    dims = arguments(node).get("dim") or range(rank(operand(node)))
    is_linear = operand(node) in _zero_with_gradient(node.graph)
    return is_linear and layout.length.dim in {dim % rank(operand(node)) for dim in dims}


def _keeps_zeros(bodies: FunctionBodies) -> bool:
    zeros = _zero_with_gradient(bodies.backward)
    return all(gradient is None or gradient in zeros for gradient in _outputs(bodies.backward))


def _zero_with_gradient(backward: Graph) -> set[Node]:
    """The values that are 0 in a row whose gradient is."""
    zeros = {node for node in backward.find_nodes(op="placeholder") if node.meta.get("is_gradient")}

    def is_zero(given: Any) -> bool:
        return (isinstance(given, Node) and given in zeros) or fill_value(given) == 0

    for node in backward.nodes:
        if calls(node, _KEEP_ZEROS) or node.target is operator.getitem:
            found = is_zero(node.args[0])
        elif node.target is aten.mul.Tensor:
            found = any(map(is_zero, node.args))
        elif calls(node, (aten.add.Tensor, aten.sub.Tensor)):
            found = all(map(is_zero, node.args))
        elif calls(node, WHERES):
            found = all(map(is_zero, node.args[1:]))
        else:
            found = calls(node, MASKED_FILLS) and all(map(is_zero, node.args[::2]))
        if found:
            zeros.add(node)
    return zeros
