"""From Dynamo's graph to an ATen graph before autograd, and back."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.fx.traceback import preserve_node_meta
from torch.utils.checkpoint import CheckpointPolicy

from .graphs import (
    AUTOCAST_DEVICES,
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    SET_GRAD_ENABLED,
    OpOverload,
    tensors_in,
)

# Functions of these modules do nothing but call ATen ops, so a trace holds all that they do.
_TRACEABLE_MODULES = frozenset(
    {
        "_operator",
        "builtins",
        "math",
        "torch",
        "torch._C._fft",
        "torch._C._linalg",
        "torch._C._nn",
        "torch._C._special",
        "torch._tensor",
        "torch.functional",
        "torch.nn.functional",
    }
)
_TRACEABLE_FUNCTIONS = (
    SET_GRAD_ENABLED,
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    torch._C._log_api_usage_once,
)
# These change autograd's state, or a tensor's identity, without an ATen op.
_UNTRACEABLE_NAMES = frozenset(
    {
        "as_subclass",
        "backward",
        "data_ptr",
        "register_hook",
        "register_post_accumulate_grad_hook",
        "requires_grad_",
        "retain_grad",
        "set_",
        "setattr",
        "untyped_storage",
    }
)


def _is_plain_checkpoint(node: Node, module: GraphModule) -> bool:
    if node.target is not tag_activation_checkpoint:
        return False
    return "_checkpoint_context_fn" not in getattr(module, node.args[0].target).meta  # type: ignore[union-attr,arg-type]


def _is_traceable(node: Node) -> bool:
    target = node.target
    if node.op == "call_module" or getattr(target, "__name__", target) in _UNTRACEABLE_NAMES:
        return False
    if node.op != "call_function" or isinstance(target, OpOverload | torch._ops.OpOverloadPacket):
        return True
    if isinstance(target, torch._ops.HigherOrderOperator) or node.kwargs.get("requires_grad"):
        return False
    owner = getattr(target, "__objclass__", None)
    return (
        target in _TRACEABLE_FUNCTIONS
        or getattr(target, "__module__", None) in _TRACEABLE_MODULES
        or owner is torch._C.TensorBase
    )


def find_obstacle(module: GraphModule) -> tuple[Node, str] | None:
    """Find what a trace would lose or misread, such as a custom backward."""
    for node in module.graph.nodes:
        if _is_plain_checkpoint(node, module):
            if obstacle := find_obstacle(getattr(module, node.args[0].target)):
                return obstacle
        elif not _is_traceable(node):
            name = getattr(node.target, "__name__", node.target)
            if name == "autograd_function_apply":
                return node, "a custom autograd function, whose backward a rewrite could lose"
            return node, f"{name}, which the passes cannot see through"
        for tensor in tensors_in(node.meta.get("example_value")):
            if not isinstance(tensor, FakeTensor) and not getattr(tensor, "rewritable", False):
                return node, f"a {type(tensor).__name__}, which gives ops a meaning of its own"
            if tensor.layout != torch.strided:
                return node, f"a tensor with layout {tensor.layout}"
    return None


class _Interpreter(PropagateUnbackedSymInts):
    """Inlines each checkpoint, tagged for recomputation as torch itself would tag it."""

    def __init__(self, module: GraphModule, checkpoints: Iterator[int]) -> None:
        super().__init__(module)
        self.checkpoints = checkpoints

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch._C._log_api_usage_once:
            return None
        if target is not tag_activation_checkpoint:
            return super().call_function(target, args, kwargs)
        graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        last = next(reversed(graph.nodes))
        result = _Interpreter(args[0], self.checkpoints).run(*args[1:])
        tags = {
            "recompute": CheckpointPolicy.PREFER_RECOMPUTE,
            "ac_graph_id": next(self.checkpoints),
        }
        for node in itertools.takewhile(lambda node: node is not last, reversed(graph.nodes)):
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
    return value.detach().requires_grad_(value.requires_grad)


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


def fake_mode_of(inputs: Sequence[Any]) -> Any:
    return detect_fake_mode(inputs)


def retrace(module: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """Trace Dynamo's graph again, into ATen ops with fake values and source lines."""
    fake_mode = fake_mode_of(inputs)
    with _modes_restored(), fake_mode, enable_python_dispatcher(), preserve_node_meta():
        fakes = [_fake_input(value, fake_mode) for value in inputs]
        interpreter = _Interpreter(module, itertools.count(1))
        traced = make_fx(lambda *values: interpreter.run(*values), pre_dispatch=True)(*fakes)
    originals = module.graph.find_nodes(op="placeholder")
    for node, original, value in zip(traced.graph.find_nodes(op="placeholder"), originals, inputs):
        node.target = original.meta.get("example_name", original.name)
        node.meta["is_weight"] = isinstance(value, torch.nn.Parameter)
        node.meta["needs_grad"] = torch.is_grad_enabled() and getattr(value, "requires_grad", False)
    return traced


def install(graph: Graph, constants: torch.nn.Module, module: GraphModule) -> None:
    """Make ``graph`` the body of Dynamo's module, whose placeholders carry its guards' sources."""
    target = module.graph
    for node in reversed(list(target.nodes)):
        if node.op != "placeholder":
            target.erase_node(node)
    copies = dict(zip(graph.find_nodes(op="placeholder"), target.find_nodes(op="placeholder")))
    for node in graph.find_nodes(op="get_attr"):
        # Set past Module.__setattr__: AOTAutograd has already listed the module's buffers.
        module.__dict__[node.target] = getattr(constants, node.target)
    target.output(target.graph_copy(graph, copies))
    module.recompile()


def forget_pending_sizes(fake_mode: Any) -> None:
    """After a failure, drop the data-dependent sizes that no node came to hold."""
    fake_mode.shape_env.pending_fresh_unbacked_symbols.clear()
