"""Make one RNG state give one result, whatever the grad mode, the passes and the code generator.

Reentrant checkpoints and cached losses run a forward pass twice, and rely on that. Dropout becomes
the hash of ops/dropout.py, which packing does not disturb. Every other random op keeps eager's own
kernel and its padded shape. The calls are replaced in Dynamo's graph, since the passes may be
unable to see a graph, or the body of a custom function, in one of the two runs.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from .._torch.graphs import nested_nodes, tensors_in
from .._torch.retrace import is_fake
from ..ops import dense_attention, support
from ..ops.dropout import draw_seeds, dropout

aten = torch.ops.aten

_signature = functools.cache(inspect.signature)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and p):
        return input
    x = input[(None,) * (2 - input.dim())]
    dropped = dropout(x, draw_seeds(x.shape[:-2], x.device), p)[(0,) * (2 - input.dim())]
    return input.copy_(dropped) if inplace else dropped


def _torch_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return _dropout(input, p, train)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    autocast: torch.dtype | None = None,
) -> Tensor:
    """`scaled_dot_product_attention`. On a GPU, torch's kernels draw for themselves."""
    if not dropout_p or not query.is_cpu or support.is_cuda(query.device):
        settings: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **settings
        )
    # The kernel shares the heads of keys and values by itself.
    shared: list[Any] = [x.shape[:-2] for x in (key, value)]
    shared = [(*sizes[:-1], 1) for sizes in shared] if enable_gqa else shared
    lead = torch.broadcast_shapes(query.shape[:-2], *shared)

    def in_four_dims(x: Tensor) -> Tensor:
        x = x[(None,) * (len(lead) + 2 - x.dim())]
        if len(lead) > 2:
            return x.expand(*lead[:-1], -1, -1, -1).flatten(0, -4)
        return x[:, None] if len(lead) == 1 and not enable_gqa else x[(None,) * (4 - x.dim())]

    query, key, value = (x.to(autocast or x.dtype) for x in (query, key, value))
    heads = in_four_dims(query.expand(*lead, -1, -1))
    is_bool = attn_mask is not None and attn_mask.dtype == torch.bool
    over_scores = None if attn_mask is None else in_four_dims(attn_mask)
    output = dense_attention(
        heads,
        in_four_dims(key),
        in_four_dims(value),
        mask=over_scores if is_bool else None,
        bias=None if is_bool else over_scores,
        seeds=draw_seeds(heads.shape[:2], query.device),
        scale=scale,
        causal=is_causal,
        dropout_p=dropout_p,
    )
    return output.clone(memory_format=torch.contiguous_format).view(*lead, *output.shape[2:])


def _multi_head_attention(*args: Any, autocast: torch.dtype | None = None, **keywords: Any) -> Any:
    """Dynamo does not look inside torch's function, so a copy of it calls ours."""
    stock: Any = F.multi_head_attention_forward
    attend = functools.partial(_attend, autocast=autocast)
    names = stock.__globals__ | {"dropout": _dropout, "scaled_dot_product_attention": attend}
    names["has_torch_function"] = lambda operands: False
    return types.FunctionType(stock.__code__, names, None, stock.__defaults__)(*args, **keywords)


# For each of torch's functions, ours, whose parameters are the same.
_SEEDED: dict[Any, Callable[..., Any]] = {
    F.dropout: _dropout,
    **dict.fromkeys((torch.dropout, aten.dropout, aten.dropout.default), _torch_dropout),
    F.scaled_dot_product_attention: _attend,
    F.multi_head_attention_forward: _multi_head_attention,
}
SEEDED_FUNCTIONS = frozenset(_SEEDED.values())


def dropout_calls(module: GraphModule) -> list[Node]:
    """Those that drop something, on plain tensors. A subclass has its own meaning for dropout."""
    calls = (n for n in nested_nodes(module) if n.op == "call_function" and n.target in _SEEDED)
    return [node for node in calls if _drops(node) and all(map(_is_plain, node.all_input_nodes))]


def _drops(node: Node) -> bool:
    ours = _SEEDED[node.target]
    call = _signature(node.target if ours is _multi_head_attention else ours).bind(
        *node.args, **node.kwargs
    )
    call.apply_defaults()
    named = call.arguments
    return named.get("p", named.get("dropout_p")) != 0 and named.get(
        "training", named.get("train", True)
    )


def _is_plain(node: Node) -> bool:
    tensors = tensors_in(node.meta.get("example_value"))
    return all(is_fake(tensor) and tensor.layout == torch.strided for tensor in tensors)


def seed_dropout(module: GraphModule) -> None:
    """Edits Dynamo's graph."""
    calls = dropout_calls(module)
    for node in calls:
        node.target = _SEEDED[node.target]
        result = tensors_in(node.meta["example_value"])[0]
        # A trace does not show the casts of an inner autocast block.
        if node.target in (_attend, _multi_head_attention) and result.itemsize == 2:
            node.kwargs = {**node.kwargs, "autocast": result.dtype}
    for part in module.modules() if calls else ():
        if isinstance(part, GraphModule):
            part.recompile()
