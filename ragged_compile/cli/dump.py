"""``ragged-compile dump``: what was rewritten, what was not, and why."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

from ..report import Report, recording
from ..report.render.files import write_files
from ..report.render.graph import format_diff, format_stage, inert
from ..report.render.text import format_report, format_size, wants_color
from ..report.wording import as_flags
from .console import CommandError, Console
from .running import call_compiled, compile_target
from .target import Target


def _trace(target: Target, arguments: Namespace, console: Console) -> Report:
    total = len(target.examples)
    if arguments.example > total:
        raise CommandError(f"--example is {arguments.example}, but the last example is {total}")
    title = target.title + (f", example {arguments.example} of {total}" if total > 1 else "")
    compiled = compile_target(target, arguments)
    with (
        console.progress("compiling"),
        recording(Report(title=title)) as report,
        torch.set_grad_enabled(arguments.grad),
    ):
        call_compiled(compiled, target, target.examples[arguments.example - 1])
    return report


def _open(path: Path) -> Report:
    try:
        return Report.from_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _listings(report: Report, arguments: Namespace) -> Iterator[str]:
    for number, graph in enumerate(report.graphs, 1):
        stages = graph.details.stages
        if not stages:
            yield f"# graph {number} was left as it is, so the passes never saw it"
            continue
        sizes = [inert(f"# {format_size(size)}") for size in graph.details.sizes]
        yield "\n".join([f"# graph {number}", *sizes])
        if arguments.before:
            yield f"# before the passes\n{format_stage(stages[0])}"
        if arguments.diff:
            steps = [pair for pair in itertools.pairwise(stages) if pair[1].name == arguments.diff]
            yield format_diff(*steps[0]) if steps else f"# {arguments.diff} changed nothing"
        if arguments.after:
            yield f"# after the passes\n{format_stage(stages[-1])}"


def _as_text(report: Report, arguments: Namespace, console: Console) -> str:
    color = arguments.output is None and wants_color(console.stdout)
    parts = [format_report(report.record, everything=arguments.all, color=color)]
    if arguments.before or arguments.after or arguments.diff:
        parts += _listings(report, arguments)
    return "\n\n".join(parts)


def run(target: Target | Path, arguments: Namespace, console: Console) -> int:
    report = _trace(target, arguments, console) if isinstance(target, Target) else _open(target)
    report.wording = as_flags
    if arguments.folder is not None:
        try:
            write_files(report.record, arguments.folder)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise CommandError(f"cannot write into {arguments.folder}: {reason}") from None
    if arguments.format == "text":
        text = _as_text(report, arguments, console)
    else:
        text = report.to_json() if arguments.format == "json" else report.to_html()
    console.result(text, arguments.output)
    return 0
