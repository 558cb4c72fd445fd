"""Make Dynamo pass a graph the plain tensors inside a tensor subclass, in place of the subclass."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import GraphArg
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Those of a subclass that torch can trace through, and none of anything else."""
    names = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else ()
    return [inner for name in names if isinstance(inner := getattr(tensor, name), torch.Tensor)]


def add_inner_input(outer: Node, name: str) -> Node:
    """A new input, just before ``outer``. Dynamo has guarded every inner tensor already."""
    given = outer.meta["grapharg"]
    source, fake = AttrSource(given.source, name), getattr(outer.meta["example_value"], name)
    with outer.graph.inserting_before(outer):
        node: Any = outer.graph.placeholder(f"{outer.name}{name}")
    argument = GraphArg(source, getattr(given.example, name), False, fake)
    node.meta.update(example_value=fake, grapharg=argument)
    node.meta["is_weight"] = isinstance(given.example, torch.nn.Parameter)
    node._dynamo_source = source
    return node


def example_inputs(module: GraphModule) -> list[Any]:
    """Dynamo reads the same records when it writes the call, after the backend has returned."""
    return [node.meta["grapharg"].example for node in module.graph.find_nodes(op="placeholder")]
