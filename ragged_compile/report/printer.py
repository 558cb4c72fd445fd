"""Graphs and reports as text that is the same from run to run."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch.graphs import schema
from .record import Report

_SHORT_DTYPES = {"float": "f", "uint": "u", "int": "i", "complex": "c"}


def format_type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        for long, short in _SHORT_DTYPES.items():
            dtype = dtype.replace(long, short)
        return f"{dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(format_type, value))})"
    return str(value)


def format_graph(graph: Graph) -> str:
    names: dict[Node, str] = {}

    def show(argument: Any) -> str:
        if isinstance(argument, Node):
            return names[argument]
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(show, argument))}]"
        return repr(argument).removeprefix("torch.")

    inputs, lines = [], []
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            names[node] = str(value)
        elif node.op == "placeholder":
            names[node] = str(node.target).removeprefix("l_").rstrip("_")
            inputs.append(f"{names[node]}: {format_type(value)}")
        elif node.op == "output":
            lines.append(f"return {', '.join(map(show, node.args[0]))}")
        else:
            names[node] = f"%{len(lines)}"
            name = getattr(node.target, "__name__", node.target)
            given = [show(argument) for argument in node.args]
            defaults = {}
            if signature := schema(node.target):
                name = signature.name.replace("::", ".").removeprefix("aten.")
                defaults = {formal.name: formal.default_value for formal in signature.arguments}
            given += [f"{k}={show(v)}" for k, v in node.kwargs.items() if v != defaults.get(k)]
            lines.append(f"{names[node]}: {format_type(value)} = {name}({', '.join(given)})")
    return "\n  ".join([f"graph({', '.join(inputs)}):", *lines])


def format_report(report: Report) -> str:
    lines = []
    for number, graph in enumerate(report.graphs, 1):
        lines.append(f"graph {number}")
        folded = Counter(
            (r.pass_name, r.fired, r.message, r.way_out, r.source) for r in graph.remarks
        )
        for (name, fired, message, way_out, source), count in folded.items():
            where = f" ({Path(source.file).name}:{source.line})" if source else ""
            verdict = "fired" if fired else "refused"
            lines.append(f"  {name} {verdict} x{count}: {message}{where} {way_out}".rstrip())
    return "\n".join(lines) or "Nothing was compiled."
