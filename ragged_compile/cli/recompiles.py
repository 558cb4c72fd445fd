"""``ragged-compile recompiles``: why each new graph was needed."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import PurePath

import torch

from .._torch.recompiles import FailOnRecompileLimitHit
from ..report import recording
from ..report.record import GraphBreak
from ..report.render.graph import inert
from ..report.render.text import break_message, count, one_line
from ..testing import Compilation, record_graphs
from .console import CHECK_FAILED, Console
from .running import call_compiled, compile_target
from .target import Target

VERSION = 1


def _explain(entries: list[Compilation], breaks: list[GraphBreak]) -> Iterator[str]:
    graphs = 0
    for entry in entries:
        graphs += entry.kind != "fallback"
        what = {
            "first": f"graph {graphs}, the first",
            "graph break": f"graph {graphs}, because of a graph break",
            "recompile": f"graph {graphs}, a recompile",
            "fallback": "the recompile limit was hit, so it runs in eager",
        }[entry.kind]
        yield f"example {entry.call}: {what}: {entry.function} ({PurePath(entry.location).name})"
        if entry.change and not (entry.kind == "graph break" and breaks):
            yield f"  {entry.change}"
            yield f"  what to do: {entry.advice}"
    for found in breaks:
        yield f"graph break: {one_line(break_message(found), found)}"


def run(target: Target, arguments: Namespace, console: Console) -> int:
    compiled, total = compile_target(target, arguments), len(target.examples)
    entries: list[Compilation] = []
    with recording() as report, record_graphs() as log, torch.set_grad_enabled(arguments.grad):
        for number, example in enumerate(target.examples, 1):
            with (
                console.progress(f"example {number} of {total}"),
                contextlib.suppress(FailOnRecompileLimitHit),
            ):
                call_compiled(compiled, target, example)
            fresh = log.compilations[len(entries) :]
            entries += [dataclasses.replace(entry, call=number) for entry in fresh]

    summary = f"{count(log.graphs, 'graph')} for {count(total, 'example')}"
    allowed, fault = arguments.max_graphs, ""
    if log.fell_back:
        fault = "and then a fall back to eager"
    elif log.graphs == 0:
        fault = "so nothing was compiled"
    elif allowed is not None and log.graphs > allowed:
        fault = f"which is more than --max-graphs {allowed}"
    passed = allowed is None or not fault

    if arguments.format == "json":
        head = {"format": "ragged-compile-recompiles", "version": VERSION, "title": target.title}
        counts = {"examples": total, "graphs": log.graphs, "passed": passed}
        found = {"compilations": entries, "breaks": report.breaks}
        text = json.dumps(head | counts | found, default=vars, indent=1)
    else:
        ending = f"{summary}, {fault}." if fault else f"{summary}."
        text = "\n".join(map(inert, [target.title, *_explain(entries, report.breaks), ending]))
    console.result(text, arguments.output)
    return 0 if passed else CHECK_FAILED
