"""FX nodes and graphs as text that is the same from run to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from ragged_compile._torch.graphs import schema
from ragged_compile.report.record import OUTPUT
from ragged_compile.rewrite.match import input_name

_SHORT_DTYPES = {"float": "f", "uint": "u", "int": "i", "complex": "c"}


def format_type(value: Any, show_size: Callable[[Any], str] = str) -> str:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        for long, short in _SHORT_DTYPES.items():
            dtype = dtype.replace(long, short)
        return f"{dtype}[{', '.join(map(show_size, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(format_type(item, show_size) for item in value)})"
    return show_size(value)


def format_call(node: Node, names: Mapping[Node, str]) -> tuple[str, str]:
    """What the node calls, and its arguments other than those at their default."""

    def show(argument: Any) -> str:
        if isinstance(argument, Node):
            return names[argument]
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(show, argument))}]"
        return repr(argument).removeprefix("torch.")

    if node.op == "output":
        return OUTPUT, ", ".join(map(show, node.args[0]))  # type: ignore[arg-type]
    name = str(getattr(node.target, "__name__", node.target))
    given = [show(argument) for argument in node.args]
    defaults = {}
    if signature := schema(node.target):
        name = signature.name.replace("::", ".").removeprefix("aten.")
        defaults = {formal.name: formal.default_value for formal in signature.arguments}
    given += [f"{k}={show(v)}" for k, v in node.kwargs.items() if v != defaults.get(k)]
    return name, ", ".join(given)


def format_graph(graph: Graph) -> str:
    """The compact form for expect tests, with values numbered in order."""
    names: dict[Node, str] = {}
    inputs: list[str] = []
    lines: list[str] = []
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            names[node] = str(value)
        elif node.op == "placeholder":
            names[node] = input_name(node)
            inputs.append(f"{names[node]}: {format_type(value)}")
        elif node.op == "output":
            lines.append(" ".join(format_call(node, names)))
        else:
            names[node] = f"%{len(lines)}"
            op, arguments = format_call(node, names)
            lines.append(f"{names[node]}: {format_type(value)} = {op}({arguments})")
    return "\n  ".join([f"graph({', '.join(inputs)}):", *lines])
