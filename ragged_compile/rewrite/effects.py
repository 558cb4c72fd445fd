"""Which values share memory and which are written: what may be moved, merged or dropped."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ragged_compile.aten import CASTS, overloads

from .._torch.graphs import arguments, is_erased, schema, storages_in, tensors_in
from .match import fake_value, is_tensor, is_weight

aten = torch.ops.aten

# What these give depends on how their operand lies in memory.
_SEE_MEMORY = frozenset(
    overloads("""
        as_strided as_strided_copy as_strided_scatter _reshape_alias sym_stride.int
        sym_storage_offset view.dtype view_as_complex
    """)
)
_PURE_NAMESPACES = ("aten", "prims", "ragged")
_PURE_MODULES = ("_operator", "math", "torch")


def _nodes_in(argument: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(argument, found.append)
    return found


def written_by(node: Node) -> list[Node]:
    """The operands that a node changes in place."""
    signature = schema(node.target)
    if signature is None or not (signature.is_mutable or "norm" in signature.name):
        return []
    named = arguments(node)
    names = [a.name for a in signature.arguments if a.alias_info and a.alias_info.is_write]
    # The schemas of the batch and instance norms do not own up to this.
    if named.get("training") or named.get("use_input_stats"):
        names += ["running_mean", "running_var"]
    return _nodes_in([named.get(name) for name in names])


def viewed_by(node: Node) -> list[Node]:
    """The operands whose memory the node's result may share."""
    if node.target is operator.getitem:
        return node.all_input_nodes if tensors_in(fake_value(node)) else []
    signature = schema(node.target)
    if signature is None:
        return []
    if node.target not in CASTS and any(result.alias_info for result in signature.returns):
        named = arguments(node)
        return _nodes_in([named[a.name] for a in signature.arguments if a.alias_info])
    storages = storages_in(fake_value(node))
    return [given for given in node.all_input_nodes if storages & storages_in(fake_value(given))]


def is_random(node: Node) -> bool:
    if schema(node.target) is None:
        return False
    named = arguments(node)
    if "dropout_p" in named:
        return named["dropout_p"] != 0
    return torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]


def is_pure(node: Node) -> bool:
    """Whether the node does nothing but give its value, so that it can go when that is unread."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if fake_value(node) is None:
        return node.target is operator.getitem
    if schema(node.target) is None:
        return getattr(node.target, "__module__", None) in _PURE_MODULES
    return node.target.namespace in _PURE_NAMESPACES and not written_by(node)  # type: ignore[union-attr]


@dataclass(eq=False)
class _Memory:
    members: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)
    is_input: bool = False
    is_output: bool = False


class Effects:
    """Groups a graph's values by the memory that they may share, and lists the writes to each."""

    def __init__(self, graph: Graph) -> None:
        self._memory: dict[Node, _Memory] = {}
        first_input: dict[object, Node] = {}
        for node in graph.nodes:
            self.add(node)
            if node.op == "placeholder" and is_tensor(node):
                # No guard notices when a later call passes two views of one tensor.
                kinds = [] if is_weight(node) else [fake_value(node).dtype]
                for kind in [*kinds, *storages_in(fake_value(node))]:
                    self.merge(first_input.setdefault(kind, node), node)

    def add(self, node: Node) -> None:
        self._memory[node] = _Memory([node], is_input=node.op in ("placeholder", "get_attr"))
        if node.op == "output" or node.target in _SEE_MEMORY:
            for result in node.all_input_nodes:
                self._memory[result].is_output = True
        for base in viewed_by(node):
            self.merge(base, node)
        for target in written_by(node):
            self._memory[target].writes.append(node)

    def merge(self, first: Node, second: Node) -> None:
        small, large = sorted(
            (self._memory[first], self._memory[second]), key=lambda m: len(m.members)
        )
        if small is large:
            return
        large.members += small.members
        large.writes += small.writes
        large.is_input |= small.is_input
        large.is_output |= small.is_output
        self._memory.update(dict.fromkeys(small.members, large))

    def split(self, views: set[Node], base: Node) -> None:
        """Record that ``views`` have left their memory for that of ``base``."""
        if not views:
            self._memory[base].is_output = any(user.op == "output" for user in base.users)
            return
        old = self._memory[next(iter(views))]
        writes = [write for write in old.writes if views.intersection(written_by(write))]
        old.members = [member for member in old.members if member not in views]
        old.writes = [write for write in old.writes if write not in writes]
        self._memory.update(
            dict.fromkeys(views, _Memory(list(views), writes, False, old.is_output))
        )
        self.merge(base, next(iter(views)))

    def aliases(self, node: Node) -> list[Node]:
        """Every value that may share memory with the node, itself included."""
        return [member for member in self._memory[node].members if not is_erased(member)]

    def may_alias(self, first: Node, second: Node) -> bool:
        return self._memory[first] is self._memory[second]

    def writes(self, node: Node) -> list[Node]:
        return [write for write in self._memory[node].writes if not is_erased(write)]

    def write_between(self, node: Node, start: Node, end: Node) -> Node | None:
        """A write to the node's memory after ``start`` and before ``end``."""
        return next((write for write in self.writes(node) if start < write < end), None)

    def is_stable(self, node: Node) -> bool:
        """Whether the value stays as it was made, so that it may be read anywhere later."""
        return not any(node < write for write in self.writes(node))

    def is_input(self, node: Node) -> bool:
        return self._memory[node].is_input

    def escapes(self, node: Node) -> bool:
        """Whether the caller gets this memory back, or an op depends on its layout."""
        return self._memory[node].is_output
