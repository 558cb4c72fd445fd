"""FLOPs and bytes of one node, in the graph's symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import sympy
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import FlopCounterMode

from ragged_compile._torch.graphs import arguments, schema, storages_in, tensors_in
from ragged_compile._torch.reporting import faking_without_guards
from ragged_compile.aten import SHAPE_ONLY
from ragged_compile.ops.chain_order import cheapest_plan, cost_of
from ragged_compile.ops.paged import PageView
from ragged_compile.rewrite import expression, hint
from ragged_compile.rewrite.effects import viewed_by, written_by
from ragged_compile.rewrite.match import fake_value

# The number of query-key pairs of an attention over sequences of different lengths.
PairCount = Callable[[Node], sympy.Expr]

# These read only as many elements of their first operand as they return.
_GATHERS = frozenset({"embedding", "gather", "index", "index_select", "take", "take_along_dim"})
# These write only as many elements as they are given.
_SCATTERS = frozenset({"index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"})
_COUNTED_BY_TORCH = """
    einsum tensordot inner linalg_multi_dot chain_matmul
    convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
""".split()


def _name(node: Node) -> str:
    signature = schema(node.target)
    return signature.name.removeprefix("aten::") if signature else ""


def _shape(node: Node) -> list[Any]:
    return [expression(size) for size in fake_value(node).shape]


def _product(left: str) -> Callable[[Node], Any]:
    """Each result is a dot product along the last dimension of the argument ``left``."""
    return lambda node: 2 * math.prod(_shape(node)) * _shape(arguments(node)[left])[-1]


def _merged_linear(node: Node) -> Any:
    named = arguments(node)
    weights = sum(math.prod(_shape(weight)) for weight in named["weights"])
    return 2 * math.prod(_shape(named["x"])[:-1]) * weights


def _head_loss(node: Node) -> Any:
    """As if every row had a label."""
    named = arguments(node)
    return 2 * _shape(named["x"])[0] * math.prod(_shape(named["weight"]))


def _chain(node: Node) -> Any:
    """In the order that the op chooses at the example's sizes."""
    factors = arguments(node)["factors"]
    plan = cheapest_plan(tuple(tuple(map(hint, fake_value(factor).shape)) for factor in factors))
    return 2 * cost_of(plan, [_shape(factor) for factor in factors])


def _stack_product(node: Node) -> Any:
    count, *_, width = _shape(arguments(node)["x"])
    return 2 * (count - 1) * math.prod(_shape(node)) * width


def _dense_attention(node: Node) -> Any:
    *queries, value_width = _shape(node)
    keys, key_width = _shape(arguments(node)["key"])[-2:]
    return 2 * math.prod(queries) * keys * (key_width + value_width)


def _page_view(node: Node, name: str) -> PageView:
    return PageView.unflatten([expression(n) for n in map_arg(arguments(node)[name], fake_value)])


def _paged_attention(node: Node) -> Any:
    *queries, value_width = _shape(node)
    keys = _page_view(node, "key_view")
    return 2 * math.prod(queries) * keys.key_count * (keys.width + value_width)


def _counted_by_torch(node: Node) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), fake_value)
    with faking_without_guards(fake_value(node)), FlopCounterMode(display=False) as counter:
        node.target(*args, **kwargs)  # type: ignore[operator]
    return expression(counter.get_total_flops())


# As torch.utils.flop_counter does, this counts matrix products alone and ignores causality.
_FLOPS: dict[str, Callable[[Node], Any]] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _product("self")),
    "_grouped_mm": _product("self"),
    **dict.fromkeys(("linear", "transformers::grouped_mm_fallback"), _product("input")),
    "ragged::_grouped_linear": _product("x"),
    "ragged::head_loss": _head_loss,
    "addmm": _product("mat1"),
    "addmv": _product("mat"),
    "baddbmm": _product("batch1"),
    "ragged::linear": _merged_linear,
    "ragged::multi_dot": _chain,
    "ragged::matprod": _stack_product,
    "scaled_dot_product_attention": _dense_attention,
    "ragged::dense_attention": _dense_attention,
    "ragged::paged_attention": _paged_attention,
    **dict.fromkeys(_COUNTED_BY_TORCH, _counted_by_torch),
}


def flops_of(node: Node, pairs: PairCount) -> Any:
    if _name(node) == "ragged::attention":
        _, heads, value_width = _shape(node)
        return 2 * pairs(node) * heads * (_shape(arguments(node)["query"])[-1] + value_width)
    formula = _FLOPS.get(_name(node))
    return formula(node) if formula else 0


def _stored_bytes(result: Any) -> Any:
    """An expanded dimension takes no memory."""
    return sum(
        tensor.element_size()
        * math.prod(
            expression(size)
            for size, stride in zip(tensor.shape, tensor.stride())
            if expression(stride) != 0
        )
        for tensor in tensors_in(result)
    )


def bytes_of(node: Node) -> Any:
    """What the node reads and writes when it runs alone, that is, before any fusion."""
    name, written = _name(node), _stored_bytes(fake_value(node))
    shares_memory = viewed_by(node) and not written_by(node)
    if not name or written == 0 or (shares_memory and not _copies(node)):
        return 0
    reads = [_stored_bytes(fake_value(read)) for read in node.all_input_nodes]
    if node.target in SHAPE_ONLY:
        return written
    if name in _GATHERS:
        return 2 * written + sum(reads[1:])
    if name == "ragged::paged_read":
        return 2 * written + _stored_bytes(fake_value(arguments(node)["table"]))
    if name == "ragged::paged_attention":
        views = _page_view(node, "key_view"), _page_view(node, "value_view")
        elements = sum(math.prod(view.sizes) * view.heads * view.width for view in views)
        reads.append(elements * fake_value(node).element_size())
    if name in _SCATTERS:
        return sum(reads[1:]) + reads[-1]
    return written + sum(reads)


def _copies(node: Node) -> bool:
    """Ops such as ``reshape`` and ``contiguous`` give a view where they can, and else a copy."""
    if _name(node) not in ("reshape", "flatten", "contiguous"):
        return False
    # Asked afresh, since a pass may have changed the operand's strides.
    args, kwargs = map_arg((node.args, node.kwargs), fake_value)
    with faking_without_guards(fake_value(node)):
        return storages_in(node.target(*args, **kwargs)) != storages_in(args[0])  # type: ignore[operator]
