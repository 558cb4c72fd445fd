"""What one node views and writes. `Effects` puts these together for a whole graph."""

from __future__ import annotations

import functools
import operator
from typing import Any

from torch import Tensor
from torch.fx import Node

from .._torch.graphs import arguments, nodes_in, schema, storages_in, tensors_in
from ..aten import CASTS
from .opaque import Opaque


def _value(node: Node) -> Any:
    return node.meta.get("val")


@functools.cache
def _may_write(op: object) -> bool:
    signature = schema(op)
    return signature is not None and (
        signature.is_mutable or any(given.name == "running_mean" for given in signature.arguments)
    )


def written_by(node: Node) -> list[Node]:
    """The operands that a node changes in place."""
    if not _may_write(node.target):
        return []
    named, formal = arguments(node), schema(node.target).arguments
    names = [a.name for a in formal if a.alias_info and a.alias_info.is_write]
    # The schemas of the batch and instance norms do not own up to this.
    if named.get("training") or named.get("use_input_stats"):
        names += ["running_mean", "running_var"]
    return nodes_in([named.get(name) for name in names])


def viewed_by(node: Node) -> list[Node]:
    """The operands whose memory the node's result may share."""
    if node.target is operator.getitem:
        return node.all_input_nodes if tensors_in(_value(node)) else []
    if isinstance(node.target, Opaque) and node.target.shares_memory:
        return [given for given in node.all_input_nodes if isinstance(_value(given), Tensor)]
    signature = schema(node.target)
    if signature is None:
        return []
    if node.target not in CASTS and any(result.alias_info for result in signature.returns):
        named = arguments(node)
        return nodes_in([named[a.name] for a in signature.arguments if a.alias_info])
    storages = storages_in(_value(node))
    return [given for given in node.all_input_nodes if storages & storages_in(_value(given))]


def is_edited(node: Node) -> bool:
    """Whether anything writes to a value that the graph makes anew, or to a view of it."""
    return any(
        node in written_by(user) or (node in viewed_by(user) and is_edited(user))
        for user in node.users
    )
