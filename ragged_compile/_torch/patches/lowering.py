"""Two repairs to a graph, just before Inductor lowers it.

Its lowering of ``bmm`` on the CPU asks whether a matrix of a data-dependent size has just one row,
and fails. An ``einsum`` of packed rows is such a call. So these products become an op that Inductor
does not enter. No upstream issue was found.

It also lays out the tensor behind a returned slice as it likes, which changes the slice's strides.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import config, inductor_prims
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ..versions import chained

_SETTING = "post_grad_custom_post_pass"

# Defined on import, not by the pass, since a graph from Inductor's cache calls it too.
_LIBRARY = torch.library.Library("ragged", "FRAGMENT")
_LIBRARY.define("_bmm(Tensor left, Tensor right) -> Tensor", tags=[torch.Tag.flexible_layout])
_LIBRARY.impl("_bmm", torch.bmm, "CompositeExplicitAutograd")
torch.library.register_fake("ragged::_bmm", torch.bmm, lib=_LIBRARY)


def safe_lowering(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The Inductor settings that make the repairs, after any pass of the user's own."""
    own = settings.get(_SETTING, getattr(config, _SETTING))
    return {_SETTING: chained(own, _Repairs())}


class _Repairs(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        _hide_products(graph)
        for base in _behind_returned_slices(graph):
            _keep_layout(base)

    def uuid(self) -> str:
        return "ragged"


def _hide_products(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
        matrices = [given.meta["val"].shape[1:] for given in node.all_input_nodes]
        if node.meta["val"].is_cpu and free_unbacked_symbols(matrices):
            node.target = torch.ops.ragged._bmm.default


def _behind_returned_slices(graph: Graph) -> list[Node]:
    output = graph.output_node()
    results: Any = output.args[0]
    bases: list[Node] = []
    for place in output.meta.get("user_visible_output_idxs", ()):
        base = view = results[place]
        while isinstance(base, Node) and getattr(base.target, "is_view", False):
            base = base.args[0]
        if base is not view and isinstance(base.target, torch._ops.OpOverload):
            part, whole = view.meta["val"], base.meta["val"]
            is_whole = statically_known_true(part.numel() == whole.numel())
            if not is_whole and not free_unbacked_symbols(whole):
                bases.append(base)
    return list(dict.fromkeys(bases))


def _keep_layout(node: Node) -> None:
    graph, users, strides = node.graph, list(node.users), list(node.meta["val"].stride())
    with graph.inserting_before(node.next):
        for dim, stride in enumerate(strides):
            if isinstance(stride, torch.SymInt) and torch.__version__ < "2.12":
                strides[dim] = (
                    stride.node.hint
                )  # it needs only their order, and cannot sort symbols
            elif isinstance(stride, torch.SymInt):
                strides[dim] = graph.call_function(torch.ops.aten.sym_stride.int, (node, dim))
                strides[dim].meta["val"] = stride
        kept = graph.call_function(inductor_prims.force_stride_order, (node, strides))
    kept.meta["val"] = node.meta["val"]
    for user in users:
        user.replace_input_with(node, kept)
