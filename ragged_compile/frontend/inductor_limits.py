"""Graphs that Inductor, or the functionalization before it, gets wrong. Each check refuses."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Graph, GraphModule, Node

from ragged_compile.aten import overloads

from .._torch.graphs import called_name, nested_nodes, tensors_in
from .._torch.shapes import provably
from ..rewrite import Refusal
from ..rewrite.effects import Effects, may_overlap, viewed_by, written_by
from ..rewrite.match import fake_value

_REORDERING = frozenset(overloads("permute transpose.int t"))
_WINDOWS = frozenset(overloads("unfold"))


def check_addresses(module: GraphModule) -> None:
    """Inductor may compute only the viewed elements, and then reads garbage for the rest."""
    calls = [node for node in nested_nodes(module) if called_name(node).startswith("as_strided")]
    operands = [given.meta.get("example_value") for call in calls for given in call.all_input_nodes]
    for given in tensors_in(operands):
        if not provably(given.numel() * given.itemsize == given.untyped_storage().nbytes()):
            raise Refusal("Inductor misreads as_strided on a part of a tensor")


def check_writes(graph: Graph, needs_gradients: bool) -> None:
    writes = [(node, target) for node in graph.nodes for target in written_by(node)]
    if not writes:
        return
    effects = Effects(graph)
    for write, target in writes:
        views = list(_views_behind(target))
        if any(view.target in _WINDOWS for view in views):
            raise Refusal("Inductor loses what lies between the windows of a written unfold")
        if may_overlap(target):
            raise Refusal("Inductor writes to only one copy of an element of an expanded tensor")
        if effects.escapes(target) and any(view.target in _REORDERING for view in views):
            raise Refusal("Inductor changes the strides of a result that is written transposed")
        if needs_gradients and _may_be_saved_input(views[-1], write):
            raise Refusal("Inductor's backward pass may read an input that was written since")


def writes_through_a_view(graph: Graph) -> bool:
    return any(viewed_by(target) for node in graph.nodes for target in written_by(node))


def _views_behind(node: Node) -> Iterator[Node]:
    """The node, what it is a view of, and so on."""
    yield node
    for base in viewed_by(node)[:1]:
        yield from _views_behind(base)


def _may_be_saved_input(base: Node, write: Node) -> bool:
    """Inductor drops the copy that eager saves for the backward pass, and saves the input."""
    if base.op not in ("placeholder", "get_attr") or not fake_value(base).is_floating_point():
        return False
    return write.meta.get("needs_grad", False) or _is_read_before(base, write)


def _is_read_before(node: Node, write: Node) -> bool:
    return any(
        _is_read_before(user, write) if node in viewed_by(user) else node not in written_by(user)
        for user in node.users
        if user < write and tensors_in(fake_value(user))
    )
