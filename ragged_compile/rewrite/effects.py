"""Which values share memory and which are written: what may be moved, merged or dropped."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from ragged_compile.aten import GROUPED_PRODUCTS, overloads

from .._torch.graphs import arguments, is_erased, schema, storages_in
from .._torch.shapes import provably
from .aliasing import viewed_by as viewed_by
from .aliasing import written_by as written_by
from .match import fake_value, is_tensor, is_weight
from .opaque import Opaque

aten = torch.ops.aten

# These reach elements outside their operand, anywhere in its memory.
_ADDRESSING = frozenset(overloads("as_strided as_strided_copy as_strided_scatter _reshape_alias"))
# What these give depends on how their operand lies in memory.
_SEE_LAYOUT = _ADDRESSING | frozenset(
    overloads("sym_stride.int sym_storage_offset view.dtype view_as_complex")
)
_PURE_NAMESPACES = ("aten", "prims", "ragged")
_PURE_MODULES = ("_operator", "math", "torch")


def may_overlap(node: Node) -> bool:
    """Whether two of its elements may lie at one address, so that a write to one shows in both."""
    value = fake_value(node)
    pairs = zip(value.shape, value.stride()) if is_tensor(node) else ()
    is_expanded = any(provably(stride == 0) and not provably(size <= 1) for size, stride in pairs)
    return is_expanded or _has_windows(node)


def _has_windows(node: Node) -> bool:
    return node.target is aten.unfold.default or any(map(_has_windows, viewed_by(node)))


def draws(node: Node) -> bool:
    """Whether the node may take numbers from the generator."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_random(node: Node) -> bool:
    """Whether it draws, or is dropout by seeds that were drawn."""
    if schema(node.target) is None:
        return isinstance(node.target, Opaque)
    named = arguments(node)
    return named["dropout_p"] != 0 if "dropout_p" in named else draws(node)


def is_pure(node: Node) -> bool:
    """Whether the node does nothing but give its value, so that it can go when that is unread."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if isinstance(node.target, Opaque):
        return node.target.is_pure
    if fake_value(node) is None:
        return node.target is operator.getitem
    if schema(node.target) is None:
        return getattr(node.target, "__module__", None) in _PURE_MODULES
    is_known = node.target.namespace in _PURE_NAMESPACES or str(node.target) in GROUPED_PRODUCTS  # type: ignore[union-attr]
    return is_known and not written_by(node)


@dataclass(eq=False)
class _Memory:
    members: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)
    is_input: bool = False
    is_output: bool = False
    is_addressed: bool = False


def addressed_through(graph: Graph) -> set[Node]:
    """The operands of ops such as ``as_strided``, and all that they are views of."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target in _ADDRESSING:
            found.update(filter(is_tensor, node.all_input_nodes))
        if node in found:
            found.update(viewed_by(node))
    return found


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
        if node.op == "output" or node.target in _SEE_LAYOUT:
            for result in filter(is_tensor, node.all_input_nodes):
                self._memory[result].is_output = True
                self._memory[result].is_addressed |= node.target in _ADDRESSING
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
        large.is_addressed |= small.is_addressed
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

    def memory_of(self, node: Node) -> object:
        """Equal for two values that may share memory."""
        return self._memory[node]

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

    def is_addressed(self, node: Node) -> bool:
        """Whether an op such as ``as_strided`` may read any of this memory, by its address."""
        return self._memory[node].is_addressed
