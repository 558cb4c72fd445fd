"""Small questions about nodes. None of them adds a guard."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ragged_compile._torch.graphs import arguments, real_tensors
from ragged_compile._torch.graphs import nodes_in as nodes_in
from ragged_compile._torch.shapes import Size, provably
from ragged_compile.aten import CASTS, COPIES, PERMUTES, SHAPE_ONLY, overloads
from ragged_compile.rewrite.aliasing import is_edited

aten = torch.ops.aten

_ACTIVATIONS = {aten.gelu.default: "gelu", aten.relu.default: "relu", aten.silu.default: "silu"}
_FILLS = frozenset(overloads("scalar_tensor full zeros ones"))
_ARITHMETIC = CASTS | frozenset(
    overloads("""
        add.Tensor sub.Tensor mul.Tensor div.Tensor neg sqrt rsqrt reciprocal pow.Tensor_Scalar
    """)
)


def fake_value(node: Node) -> Any:
    """The node's fake value."""
    return node.meta.get("val")


def name_of(node: Node) -> str:
    """For a remark. An input goes by the name that the user gave it."""
    return input_name(node) if node.op == "placeholder" else node.name


def op_name(node: Node) -> str:
    """For a remark: what the node calls, without its overload."""
    if node.op != "call_function":
        return str(node.target)
    return getattr(node.target, "__name__", "").partition(".")[0]


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(fake_value(node), torch.Tensor)


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(fake_value(node).shape)


def rank(node: Node) -> int:
    return fake_value(node).dim()


def operand(node: Node, index: int = 0) -> Node:
    found = node.args[index]
    assert isinstance(found, Node)
    return found


def size_of(argument: Any) -> Size:
    """An integer argument, which is a node when it is symbolic."""
    return fake_value(argument) if isinstance(argument, Node) else argument


def is_one(size: Size) -> bool:
    return provably(size == 1)


def is_empty(node: Node) -> bool:
    return provably(fake_value(node).numel() == 0)


def same_sizes(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(provably(a == b) for a, b in zip(left, right))


def quotient(whole: Size, part: Size) -> Size | None:
    """``whole / part``, if that is provably an integer."""
    if provably(whole == part):
        return 1
    if provably(part == 0) or not provably(whole // part * part == whole):
        return None
    return whole // part


def calls(node: Any, ops: Iterable[Any]) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in ops


def permutation(node: Node) -> list[int] | None:
    """For a transpose of any spelling, the operand's dimension behind each of the result's."""
    if not calls(node, PERMUTES):
        return None
    order = list(range(rank(node)))
    if node.target is aten.permute.default:
        return [order[dim] for dim in arguments(node)["dims"]]
    if node.target in (aten.t.default, aten.numpy_T.default) or not order:
        return order[::-1]
    if node.target in (aten.movedim.int, aten.movedim.intlist):
        given: Any = node.args[1:]
        sources, places = (dims if isinstance(dims, list) else [dims] for dims in given)
        moved = {order[place]: order[source] for source, place in zip(sources, places)}
        rest = (dim for dim in order if dim not in moved.values())
        return [moved[dim] if dim in moved else next(rest) for dim in order]
    swapped: Any = (-2, -1) if node.target is aten.mT.default else node.args[1:]
    first, second = swapped
    order[first], order[second] = order[second], order[first]
    return order


def look_through(node: Node, skip: Callable[[Node], bool]) -> Node:
    while node.op == "call_function" and skip(node):
        node = operand(node)
    return node


def without_copies(node: Node) -> Node:
    return look_through(node, lambda step: step.target in COPIES)


def fill_value(argument: Any) -> bool | int | float | None:
    """The number that an argument is, or that fills it, when that is known and never changes."""
    number = first_fill(argument)
    is_stale = number is not None and isinstance(argument, Node) and is_edited(argument)
    return None if is_stale else number


def first_fill(argument: Any) -> bool | int | float | None:
    """The same, before any write."""
    if not isinstance(argument, Node):
        return argument if isinstance(argument, bool | int | float) else None
    if argument.target is aten.scalar_tensor.default:
        return fill_value(argument.args[0])
    if argument.target in (aten.full.default, aten.full_like.default, aten.new_full.default):
        return fill_value(arguments(argument)["fill_value"])
    if argument.target in (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default):
        return 0
    if argument.target in (aten.ones.default, aten.ones_like.default, aten.new_ones.default):
        return 1
    return None


def constant_scalar(argument: Any) -> bool | int | float | None:
    """Like `fill_value` for a number or a 0-D tensor, which may be computed from constants."""
    if not isinstance(argument, Node):
        return fill_value(argument)
    if not _is_constant_scalar(argument):
        return None
    with real_tensors():
        return _evaluate(argument).item()


def _is_constant_scalar(node: Node) -> bool:
    if not calls(node, _FILLS | _ARITHMETIC) or rank(node) > 0 or fake_value(node).is_complex():
        return False
    return not is_edited(node) and all(map(_is_constant_scalar, node.all_input_nodes))


def _evaluate(node: Node) -> Any:
    """On the host, since the node's own device would have to be there, and be waited for."""

    def on_host(given: Any) -> Any:
        if isinstance(given, torch.device):
            return torch.device("cpu")
        return _evaluate(given) if isinstance(given, Node) else given

    args, kwargs = map_aggregate((node.args, node.kwargs), on_host)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def activation_name(node: Node) -> str | None:
    """What `ops.linear` calls the activation that the node is."""
    name = _ACTIVATIONS.get(node.target)  # type: ignore[call-overload]
    return "gelu_tanh" if name == "gelu" and arguments(node)["approximate"] == "tanh" else name


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def data_users(node: Node) -> list[Node]:
    """The users that read the node's elements."""
    return [user for user in node.users if user.target not in SHAPE_ONLY]


def input_name(node: Node) -> str:
    return str(node.target).removeprefix("l_").rstrip("_")


def is_weight(node: Node) -> bool:
    """Whether the node is a parameter, which ``freeze=True`` promises not to change."""
    return node.op == "placeholder" and node.meta.get("is_weight", False)


def needs_grad(node: Any) -> bool:
    """Whether a gradient flows into this value."""
    return isinstance(node, Node) and node.meta.get("needs_grad", False)
