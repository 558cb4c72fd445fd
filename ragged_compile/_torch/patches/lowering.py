"""Keep Inductor from asking whether a matrix of a data-dependent size has just one row.

Its lowering of ``bmm`` does so on the CPU, and fails. An ``einsum`` of packed rows is such a call.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_custom_graph_passes
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_SETTING = "post_grad_custom_post_pass"


def safe_lowering(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The Inductor settings that hide such products, after any pass of the user's own."""
    own = settings.get(_SETTING, getattr(config, _SETTING))
    return {_SETTING: [*get_custom_graph_passes(own), _HideProducts()]}


class _HideProducts(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
            matrices = [read.meta["val"].shape[1:] for read in node.all_input_nodes]
            if node.meta["val"].is_cpu and free_unbacked_symbols(matrices):
                node.target = torch.ops.ragged._bmm.default

    def uuid(self) -> str:
        return "ragged"
