"""Which of Dynamo's graphs can be traced into ATen ops with nothing lost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from .._torch.graphs import ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD_ENABLED, tensors_in
from .._torch.retrace import CHECKPOINT, HIGHER_ORDER_OP, LOG_API_USAGE, OPS, TENSOR_BASE, is_fake
from .quantised import FORMULAS
from .randomness import SEEDED_FUNCTIONS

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
    LOG_API_USAGE,
    *FORMULAS,
    *SEEDED_FUNCTIONS,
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


_KNOWN_AS = {"autograd_function_apply": "a custom autograd function", "register_hook": "a hook"}


class Obstacle(NamedTuple):
    node: Node
    module: GraphModule  # which holds the node, and its bodies
    what: str


def _body(node: Node, module: GraphModule) -> GraphModule:
    return getattr(module, str(node.all_input_nodes[0].target))


def _is_plain_checkpoint(node: Node, module: GraphModule) -> bool:
    if node.target is not CHECKPOINT:
        return False
    return "_checkpoint_context_fn" not in _body(node, module).meta


def _is_traceable(node: Node) -> bool:
    target = node.target
    if node.op == "call_module" or getattr(target, "__name__", target) in _UNTRACEABLE_NAMES:
        return False
    if node.op != "call_function" or isinstance(target, OPS):
        return True
    if isinstance(target, HIGHER_ORDER_OP) or node.kwargs.get("requires_grad"):
        return False
    owner = getattr(target, "__objclass__", None)
    return (
        target in _TRACEABLE_FUNCTIONS
        or getattr(target, "__module__", None) in _TRACEABLE_MODULES
        or owner is TENSOR_BASE
    )


def find_obstacles(module: GraphModule) -> Iterator[Obstacle]:
    """Find what a trace would lose or misread, such as a custom backward."""
    for node in module.graph.nodes:
        if _is_plain_checkpoint(node, module):
            yield from find_obstacles(_body(node, module))
        elif not _is_traceable(node):
            name = getattr(node.target, "__name__", node.target)
            what = _KNOWN_AS.get(name, name)
            yield Obstacle(node, module, f"{what}, which the passes cannot see through")
        elif node.op not in ("placeholder", "get_attr"):
            unusual = filter(None, map(_unusual_value, (node, *node.all_input_nodes)))
            if what := next(unusual, None):
                yield Obstacle(node, module, what)


def _unusual_value(node: Node) -> str | None:
    for tensor in tensors_in(node.meta.get("example_value")):
        if not is_fake(tensor) and not getattr(tensor, "rewritable", False):
            return f"a {type(tensor).__name__}, which gives ops a meaning of its own"
        if tensor.layout != torch.strided:
            return f"a tensor with layout {tensor.layout}"
    return None
