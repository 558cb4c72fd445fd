"""What a pass holds: the graph, the options, and the means to add nodes and leave remarks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from .._torch import graphs
from .._torch.shapes import build_size, expression, is_data_dependent
from ..options import Options
from .effects import Effects, is_pure
from .match import fake_value, is_tensor, needs_grad, nodes_in
from .remarks import Refusal, Remark, source_of

aten = torch.ops.aten

# A new node takes these from the node that it is put before.
_INHERITED = (
    "autocast",
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "recompute",
    "ac_graph_id",
)
_CUT_GRADIENT = (aten.detach.default, aten.zeros_like.default, aten.ones_like.default)


def flows_gradient(node: Node) -> bool:
    results = graphs.tensors_in(fake_value(node))
    return (
        node.target not in _CUT_GRADIENT
        and any(result.is_floating_point() or result.is_complex() for result in results)
        and any(map(needs_grad, node.all_input_nodes))
    )


class Editor:
    def __init__(self, graph: Graph, options: Options, pass_name: str = "graph") -> None:
        self.graph, self.options = graph, options
        self.fake_mode = graphs.fake_mode_of(graph)
        self.has_changed = False
        self.pass_name = pass_name
        self.effects = Effects(graph)
        self.remarks: list[Remark] = []
        self._anchor = graph.output_node()
        self._sizes: dict[Any, Node] = {}
        self._holders: dict[Any, tuple[Node, int]] = {}
        for node in graph.nodes:
            self._note_sizes(node)

    @property
    def autocast(self) -> graphs.Autocast:
        """The state under which new nodes run."""
        return self._anchor.meta["autocast"]

    def fired(self, node: Node, message: str) -> None:
        self.remarks.append(Remark(self.pass_name, True, message, "", source_of(node), node.name))

    def refused(self, node: Node, refusal: Refusal) -> None:
        reason, way_out = refusal.reason, refusal.way_out
        self.remarks.append(
            Remark(self.pass_name, False, reason, way_out, source_of(node), node.name)
        )

    @contextmanager
    def before(self, anchor: Node) -> Iterator[None]:
        """Put new nodes before ``anchor``, with its source line and autocast state."""
        previous, self._anchor = self._anchor, anchor
        try:
            yield
        finally:
            self._anchor = previous

    def emit(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Add one call. Its arguments are nodes, constants or symbolic sizes."""
        given = map_aggregate((args, kwargs), self._as_argument)
        fake_args, fake_kwargs = map_arg(given, fake_value)
        with graphs.faking(self.fake_mode, self.autocast):
            result = op(*fake_args, **fake_kwargs)
        node = self._insert(op, *given)
        graphs.record_value(node, result, self.fake_mode)
        return self._adopt(node)

    def emit_for(self, others: Sequence[Node], op: Callable[..., Any], *args: Any) -> Node:
        """Add a call that gives the list of these nodes' values, under the same symbols."""
        node = self._insert(op, args, {})
        graphs.take_over_sizes(node, others)
        return self._adopt(node)

    def _insert(self, op: Callable[..., Any], args: Any, kwargs: Any) -> Node:
        with self.graph.inserting_before(self._anchor):
            return self.graph.call_function(op, args, kwargs)

    def trace(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Add what ``function`` does to ``inputs``, and return its results as nodes.

        The function may use symbolic sizes that it is passed or reads from its inputs, and no
        others. Inputs may be nested in lists; what is not a node is passed as it is.
        """
        given = map_aggregate(inputs, self._as_argument)
        nodes = dict.fromkeys(nodes_in(given))

        def on_values(*values: Any) -> Any:
            return function(*map_arg(given, dict(zip(nodes, values)).__getitem__))

        with graphs.faking(self.fake_mode, self.autocast):
            traced = graphs.trace(on_values, [fake_value(node) for node in nodes])
        return self._inline(traced, list(nodes))

    def size_from_inputs(self, size: torch.SymInt) -> Node | None:
        """A node for this size that reads no computed tensor, unless the data decides it."""
        formula = expression(size)
        known = self._holders.keys() | {s for s, n in self._sizes.items() if n.op == "placeholder"}
        if is_data_dependent(formula) or formula.is_Integer or not formula.free_symbols <= known:
            return None
        return self._size_node(formula)

    def safe_to_save(self, node: Node) -> Node:
        """The node, or a copy if it is edited later: a backward pass refuses an edited value."""
        writes = self.effects.writes(node) if is_tensor(node) else []
        if all(write < self._anchor for write in writes):
            return node
        # To keep odd strides, torch would guard on them.
        return self.emit(aten.clone.default, node, memory_format=torch.contiguous_format)

    def redirect(self, old: Node, new: Any, users: Iterable[Node]) -> None:
        """Make these users of ``old`` read ``new``, which may be a constant."""
        self.has_changed = True
        for user in list(users):
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda given: new if given is old else given
            )

    def erase_unread(self, *nodes: Node) -> None:
        """Drop these nodes if nothing reads them, and then whatever only they read."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not node.users and not graphs.is_erased(node) and is_pure(node):
                pending += node.all_input_nodes
                self.graph.erase_node(node)

    def _inline(self, traced: GraphModule, inputs: list[Node]) -> Any:
        copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs))
        for node in traced.graph.nodes:
            assert node.op != "get_attr", "build constants with torch.full, not torch.tensor"
            if node.op == "call_function":
                with self.graph.inserting_before(self._anchor):
                    copies[node] = self.graph.node_copy(node, copies.__getitem__)
                self._adopt(copies[node])
        return map_arg(traced.graph.output_node().args[0], copies.__getitem__)

    def _adopt(self, node: Node) -> Node:
        anchor = self._anchor.meta
        kept = {key: node.meta[key] for key in ("val", "unbacked_bindings") if key in node.meta}
        node.meta = kept | {key: anchor[key] for key in _INHERITED if key in anchor}
        node.meta["needs_grad"] = flows_gradient(node)
        self.effects.add(node)
        self._note_sizes(node)
        return node

    def _note_sizes(self, node: Node) -> None:
        if isinstance(fake_value(node), torch.SymInt):
            if not self._is_visible(self._sizes.get(expression(fake_value(node)))):
                self._sizes[expression(fake_value(node))] = node
        elif is_tensor(node) and (node.op == "placeholder" or "unbacked_bindings" in node.meta):
            for dim, size in enumerate(fake_value(node).shape):
                self._holders.setdefault(expression(size), (node, dim))

    def _is_visible(self, node: Node | None) -> bool:
        return node is not None and not graphs.is_erased(node) and node < self._anchor

    def _as_argument(self, argument: Any) -> Any:
        if not isinstance(argument, torch.SymInt | sympy.Expr):
            return argument
        size = expression(argument) if isinstance(argument, torch.SymInt) else argument
        return int(size) if size.is_Integer else self._size_node(size)

    def _size_node(self, size: Any) -> Node:
        if self._is_visible(self._sizes.get(size)):
            return self._sizes[size]
        if size in self._holders:
            return self.emit(aten.sym_size.int, *self._holders[size])
        assert not size.is_Symbol, f"no node holds the size {size}"
        symbols = {symbol: self._size_node(symbol) for symbol in sorted(size.free_symbols, key=str)}
        last = self._anchor.prev
        with self.graph.inserting_before(self._anchor):
            result = build_size(self.graph, size, symbols)
        while (last := last.next) is not self._anchor:
            last.meta["val"] = last.target(*map_arg(last.args, fake_value))  # type: ignore[operator]
            self._adopt(last)
        return result
