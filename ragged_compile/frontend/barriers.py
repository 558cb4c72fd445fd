"""Trace Dynamo's graph, with one opaque node for each obstacle that is proven to write nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._torch import retrace
from .._torch.graphs import schema, tensors_in
from .._torch.trees import map_tensors
from ..aten import RESHAPES
from ..options import Options
from ..rewrite import Refusal
from ..rewrite.effects import Effects, is_pure, written_by
from ..rewrite.match import calls, nodes_in
from ..rewrite.opaque import FunctionBodies, Opaque
from .normalize import normalize
from .obstacles import Obstacle, find_obstacles

_HIGHER_ORDER_OPS = ("autograd_function_apply", "cond", "register_hook")
# On a tensor subclass, such as a quantised weight, these are taken to write nothing, as in ATen.
_SUBCLASS_OPS = frozenset(
    """
    linear embedding matmul mm bmm addmm einsum conv1d conv2d conv3d layer_norm rms_norm
    add sub mul truediv dequantize
    """.split()
)
_TAKE_SHAPES = RESHAPES | {torch.ops.aten.expand.default}
_VIEWING_OPS = frozenset("register_hook cond einsum dequantize".split())


class Untraceable(Refusal):
    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(f"it holds {obstacle.what}")
        self.node = obstacle.node


def trace(module: GraphModule, inputs: Mapping[Node, Any], fake_mode: Any) -> GraphModule:
    barriers = {found.node: _as_opaque(found, fake_mode) for found in find_obstacles(module)}
    return retrace.retrace(module, inputs, barriers, fake_mode)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _as_opaque(obstacle: Obstacle, fake_mode: Any) -> Opaque:
    node, module, _ = obstacle
    name = getattr(node.target, "__name__", str(node.target))
    operands = retrace.barrier_operands(node)
    held = {n: getattr(module, str(n.target)) for n in node.all_input_nodes if n not in operands}
    tensors = tensors_in([_example(n) for n in (node, *operands)])
    if isinstance(node.target, retrace.HIGHER_ORDER_OP):
        # A hook on a value also sees the gradients of that value's other uses.
        has_other_uses = name == "register_hook" and len(operands[0].users) > 1
        is_known = name in _HIGHER_ORDER_OPS and not has_other_uses
        is_known = is_known and all(map(retrace.is_fake, tensors))
    else:
        # The sizes of a subclass are its own affair, so they must be constants.
        sizes = [size for t in tensors if not retrace.is_fake(t) for size in t.shape]
        is_known = name in _SUBCLASS_OPS and "out" not in node.kwargs
        is_known = is_known and bool(sizes) and all(isinstance(size, int) for size in sizes)
    is_plain = all(map(retrace.is_fake, tensors_in(_example(node))))
    if not (is_known and is_plain) or _example(node) is None or node.meta.get("unbacked_bindings"):
        raise Untraceable(obstacle)
    try:
        bodies = [_trace_body(body, fake_mode) for body in held.values()]
        takes_sizes = any(map(_takes_sizes, [*held.values(), *bodies]))
        for body in bodies:
            _normalize_body(body)
    except Refusal:
        raise Untraceable(obstacle) from None

    # The node is erased when the rewritten graph is installed, so its call is copied.
    target, call = node.target, (node.args, node.kwargs)

    def run(*given: Any) -> Any:
        if name == "register_hook":
            given = (given[0].view_as(given[0]), *given[1:])  # a rewrite may give it other uses
        values = iter(given)
        args, kwargs = map_arg(call, lambda n: held[n] if n in held else next(values))
        if isinstance(target, str):
            return getattr(args[0], target)(*args[1:], **kwargs)
        return target(*args, **kwargs)

    is_function = name == "autograd_function_apply"
    steps = [n for body in bodies for n in body.graph.nodes if n.op == "call_function"]
    opaque = Opaque(
        "autograd_function" if is_function else name,
        run,
        shares_memory=_may_return_a_view(name, bodies),
        is_pure=all(is_pure(n) or written_by(n) for n in steps),
    )
    if is_function and not takes_sizes:
        count = len(_example(node))
        for gradient in bodies[1].graph.find_nodes(op="placeholder")[:count]:
            gradient.meta["is_gradient"] = True
        opaque.function = FunctionBodies(bodies[0].graph, bodies[1].graph, count)
    return opaque


def _trace_body(body: GraphModule, fake_mode: Any) -> GraphModule:
    examples = {node: _example(node) for node in body.graph.find_nodes(op="placeholder")}
    if any(example is None for example in examples.values()):
        raise Refusal("a body has an input of unknown shape")
    with fake_mode:
        examples = map_tensors(retrace.fake_like, examples)
    return trace(body, examples, fake_mode)


def _normalize_body(body: GraphModule) -> None:
    normalize(body, Options())
    if any(map(Effects(body.graph).writes, body.graph.find_nodes(op="placeholder"))):
        raise Refusal("a body edits its input")


def _may_return_a_view(name: str, bodies: list[GraphModule]) -> bool:
    if name != "autograd_function_apply":
        return name in _VIEWING_OPS
    forward = bodies[0].graph
    returned: Any = forward.output_node().args[0]
    return any(map(Effects(forward).is_input, nodes_in(returned[0])))


def _takes_sizes(body: GraphModule) -> bool:
    """Dynamo's form of a body is what runs, so even a view that changes nothing counts."""
    for node in body.graph.nodes:
        is_number = isinstance(_example(node), torch.SymInt | torch.Size)
        if calls(node, _TAKE_SHAPES) and "SymInt" in str(schema(node.target)):
            return True
        if is_number and any(user.op != "output" for user in node.users):
            return True
    return False
