"""Reading ATen nodes, and running or tracing code on their fake values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import SequenceKey, tree_leaves

DispatchMode = TorchDispatchMode
OpOverload = torch._ops.OpOverload
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
SYM_SQRT = torch._sym_sqrt  # type: ignore[attr-defined]

# Runs ops on real tensors while a graph is being compiled.
real_tensors = _disable_current_modes

# The devices on which autocast is on, each with its dtype.
Autocast = tuple[tuple[str, torch.dtype], ...]
AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


def schema(op: Any) -> Any:
    return op._schema if isinstance(op, OpOverload) else None


def arguments(node: Node) -> dict[str, Any]:
    """Every argument of an ATen call by its name in the schema, defaults included."""
    formal = schema(node.target).arguments
    named = {argument.name: argument.default_value for argument in formal}
    return named | dict(zip(named, node.args)) | dict(node.kwargs)


def called_name(node: Node) -> str:
    """In Dynamo's graph, one op may be a function, a method or an overload."""
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def nested_nodes(module: GraphModule) -> list[Node]:
    """With those of the bodies of higher-order ops."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def nodes_in(arguments: Any) -> list[Node]:
    """The nodes in nested arguments, once for each time that they appear."""
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storages_in(value: Any) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors_in(value)}


def fake_mode_of(graph: Graph) -> Any:
    """The mode of the graph's fake values, or None if it has no tensor."""
    fakes = (fake for node in graph.nodes for fake in tensors_in(node.meta.get("val")))
    return next(filter(None, map(maybe_get_fake_mode, fakes)), None)


def copy_graph(graph: Graph) -> Graph:
    """A copy in which each node keeps its name, by which remarks and the verifier know it."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {})).meta.update(graph.output_node().meta)
    return copy


def is_erased(node: Node) -> bool:
    return node._erased


def current_autocast() -> Autocast:
    enabled = filter(torch.is_autocast_enabled, AUTOCAST_DEVICES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@contextmanager
def faking(fake_mode: Any, autocast: Autocast) -> Iterator[None]:
    """Run ops on fake values, as they would run under the given autocast state."""
    with ExitStack() as stack:
        current, wanted = dict(current_autocast()), dict(autocast)
        for device in current.keys() | wanted.keys():
            if current.get(device) != wanted.get(device):
                stack.enter_context(torch.autocast(device, wanted.get(device), device in wanted))
        stack.enter_context(fake_mode)
        stack.enter_context(enable_python_dispatcher())
        yield


def record_value(node: Node, value: Any, fake_mode: Any) -> None:
    """Give a new node its fake value, and with it any data-dependent size that it introduces."""
    node.meta["val"] = value
    if bindings := compute_unbacked_bindings(fake_mode.shape_env, value):
        node.meta["unbacked_bindings"] = bindings


def take_over_sizes(node: Node, others: Sequence[Node]) -> None:
    """Give a node the list of these nodes' fake values, and the sizes that they introduce."""
    node.meta["val"] = [other.meta["val"] for other in others]
    node.meta["unbacked_bindings"] = {
        symbol: (SequenceKey(place), *path)
        for place, other in enumerate(others)
        for symbol, path in other.meta.get("unbacked_bindings", {}).items()
    }


def trace(function: Callable[..., Any], values: Sequence[Any]) -> GraphModule:
    """Trace before autograd and decomposition, so that linear and attention stay whole."""
    # Tracing tells inputs apart by identity, so each gets an object of its own.
    distinct = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
    return make_fx(lambda *inputs: function(*inputs), pre_dispatch=True)(*distinct)
