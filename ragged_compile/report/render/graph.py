"""Graphs as text that is the same from run to run."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from ragged_compile._torch.graphs import schema
from ragged_compile.report.record import INPUT, OUTPUT, WEIGHT, Op, Stage

_SHORT_DTYPES = {"float": "f", "uint": "u", "int": "i", "complex": "c"}
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Spell out the characters of one line that a terminal would obey."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def format_type(value: Any, show_size: Callable[[Any], str] = str) -> str:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        for long, short in _SHORT_DTYPES.items():
            dtype = dtype.replace(long, short)
        return f"{dtype}[{', '.join(map(show_size, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(format_type(item, show_size) for item in value)})"
    return show_size(value)


def input_name(node: Node) -> str:
    return str(node.target).removeprefix("l_").rstrip("_")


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


def format_op(op: Op) -> str:
    if op.op == OUTPUT:
        return inert(f"{OUTPUT} {op.arguments}")
    call = op.op if op.op in (INPUT, WEIGHT) else f"{op.op}({op.arguments})"
    return inert(f"{op.name}: {op.type} = {call}")


def format_stage(stage: Stage) -> str:
    """Each value keeps its name from stage to stage, so that two stages can be compared."""
    return "\n".join(map(format_op, stage.ops))


def format_diff(old: Stage, new: Stage) -> str:
    lines = [format_stage(stage).split("\n") for stage in (old, new)]
    labels = f"before {new.name}", f"after {new.name}"
    return "\n".join(difflib.unified_diff(lines[0], lines[1], *labels, lineterm="", n=2))
