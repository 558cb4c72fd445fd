"""The nodes that say which positions of the input are padding."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from ragged_compile.rewrite.match import fake_value, is_tensor

# A graph with more than this has comparisons that are about something else.
_MOST_MASKS = 8


def first_masks(graph: Graph) -> list[Node]:
    """Boolean inputs and the first comparisons of other inputs, before any weight takes part.

    Without those, the integer matrices among the inputs that are not token ids.
    """
    unmasked: set[Node] = set()  # values that come from inputs, and from no mask or weight
    others: set[Node] = set()
    masks, matrices = [], []
    for node in filter(is_tensor, graph.nodes):
        value, is_input = fake_value(node), node.op == "placeholder"
        is_weight = node.meta.get("is_weight")
        if (is_weight and value.is_floating_point()) or others.intersection(node.all_input_nodes):
            others.add(node)
        elif (is_input and not is_weight) or unmasked.intersection(node.all_input_nodes):
            is_mask = value.dtype == torch.bool
            (others if is_mask else unmasked).add(node)
            if is_mask and value.dim() >= 2:
                masks.append(node)
            elif is_input and value.dim() == 2 and not value.is_floating_point():
                matrices.append(node)
    is_embedded = torch.ops.aten.embedding.default
    found = masks or [
        n for n in matrices if all(user.target is not is_embedded for user in n.users)
    ]
    return found if len(found) <= _MOST_MASKS else []
