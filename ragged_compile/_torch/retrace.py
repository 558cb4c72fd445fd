"""From Dynamo's graph to an ATen graph before autograd, and back."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    make_fx,
    track_tensor_tree,
)
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.fx.node import map_arg
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

from .graphs import (
    AUTOCAST_DEVICES,
)

# What the rule for traceable graphs needs to name.
CHECKPOINT = tag_activation_checkpoint
LOG_API_USAGE = torch._C._log_api_usage_once
OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
HIGHER_ORDER_OP = torch._ops.HigherOrderOperator
TENSOR_BASE = torch._C.TensorBase


# For each node that is not traced, what its node in the trace calls, on `barrier_operands`.
Barriers = Mapping[Node, Callable[..., Any]]


def barrier_operands(node: Node) -> list[Node]:
    """In order and with any repeats, but without the bodies of a higher-order op."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return [given for given in found if given.op != "get_attr" or "example_value" in given.meta]


def fake_like(example: torch.Tensor) -> torch.Tensor:
    """Dynamo's examples belong to a fake mode of its own. This makes one in the current mode."""
    return torch.empty_strided(
        example.shape, example.stride(), dtype=example.dtype, device=example.device
    )


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


class _Interpreter(PropagateUnbackedSymInts):
    """Inlines each checkpoint, tagged as torch would tag it, and makes one node of each barrier."""

    def __init__(self, module: GraphModule, barriers: Barriers, checkpoints: Iterator[int]) -> None:
        super().__init__(module)
        self.barriers, self.checkpoints = barriers, checkpoints

    def run_node(self, n: Node) -> Any:
        if n not in self.barriers:
            return super().run_node(n)
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        operands = tuple(tracer.unwrap_proxy(self.env[given]) for given in barrier_operands(n))
        with self._set_current_node(n):
            proxy = tracer.create_proxy("call_function", self.barriers[n], operands, {})
            with disable_proxy_modes_tracing():
                results = tree_map_only(torch.Tensor, fake_like, n.meta["example_value"])
            return track_tensor_tree(results, proxy, constant=None, tracer=tracer)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is LOG_API_USAGE:
            return None
        if target is not CHECKPOINT:
            return super().call_function(target, args, kwargs)
        graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        last = next(iter(reversed(graph.nodes)))
        result = _Interpreter(args[0], self.barriers, self.checkpoints).run(*args[1:])
        tags = {
            "recompute": CheckpointPolicy.PREFER_RECOMPUTE,
            "ac_graph_id": next(self.checkpoints),
        }
        for node in itertools.takewhile(lambda node: node is not last, reversed(graph.nodes)):
            # Dropout's seeds are small, and drawing them again needs the generator's state.
            if node.target is not torch.ops.aten.randint.default:
                node.meta.update(tags)
        return result


def _fake_input(value: Any, fake_mode: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if getattr(value, "fake_mode", None) is not fake_mode:
        contexts = TracingContext.get().tensor_to_context
        context = contexts[value] if value in contexts else None  # noqa: SIM401
        source = context and context.tensor_source
        value = fake_mode.from_tensor(value, symbolic_context=context, source=source, trace=False)
    if getattr(value, "item_memo", None) is not None:
        return value
    # AOTAutograd gets the same fake later, so the trace must not touch it.
    leaf = value.detach().requires_grad_(value.requires_grad)
    if value.is_leaf:
        return leaf
    # The program may edit it in place, which autograd forbids for a leaf or a view of one.
    with torch.enable_grad():
        return torch._C._functions.DelayedError("This trace has no backward.", 1)(leaf)


@contextmanager
def _modes_restored() -> Iterator[None]:
    grad = torch.is_grad_enabled()
    autocast = [
        (d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in AUTOCAST_DEVICES
    ]
    try:
        yield
    finally:
        torch.set_grad_enabled(grad)
        for device, enabled, dtype in autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.clear_autocast_cache()


def dynamo_fake_mode(inputs: Sequence[Any]) -> Any:
    return detect_fake_mode(inputs)


def graph_inputs(module: GraphModule, inputs: Sequence[Any]) -> dict[Node, Any]:
    """Dynamo's inputs, and the tensors that it holds as attributes: those frozen or static."""
    found = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(held := operator.attrgetter(node.target)(module), torch.Tensor):
            found[node] = held
    return found


def retrace(
    module: GraphModule, inputs: Mapping[Node, Any], barriers: Barriers, fake_mode: Any
) -> GraphModule:
    """Trace Dynamo's graph again, into ATen ops with fake values and source lines."""

    def run(*values: Any) -> Any:
        interpreter = _Interpreter(module, barriers, itertools.count(1))
        return interpreter.run(initial_env=dict(zip(inputs, values)))

    with _modes_restored(), fake_mode, enable_python_dispatcher(), preserve_node_meta():
        fakes = [_fake_input(value, fake_mode) for value in inputs.values()]
        traced = make_fx(run, pre_dispatch=True)(*fakes)
    for node, (original, value) in zip(traced.graph.find_nodes(op="placeholder"), inputs.items()):
        node.target = original.meta.get("example_name", original.name)
        is_parameter = isinstance(value, torch.nn.Parameter)
        node.meta["is_weight"] = is_parameter or original.meta.get("is_weight", False)
        node.meta["needs_grad"] = torch.is_grad_enabled() and getattr(value, "requires_grad", False)
    return traced


def install(
    graph: Graph, constants: torch.nn.Module, module: GraphModule, inputs: Collection[Node]
) -> None:
    """Make ``graph`` the body of Dynamo's module, whose inputs carry its guards' sources."""
    target = module.graph
    for node in reversed(list(target.nodes)):
        if node not in inputs:
            target.erase_node(node)
    for node in graph.find_nodes(op="get_attr"):
        # Set past Module.__setattr__: AOTAutograd has already listed the module's buffers.
        module.__dict__[node.target] = getattr(constants, node.target)
    target.output(target.graph_copy(graph, dict(zip(graph.find_nodes(op="placeholder"), inputs))))
    module.recompile()
