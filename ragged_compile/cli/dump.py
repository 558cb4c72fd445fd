"""``ragged-compile dump``: what was rewritten, what was not, and why."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .console import CommandError, Console
from .target import Target, load_target

if TYPE_CHECKING:
    from ..report import Report


def _trace(target: Target, arguments: Namespace, console: Console) -> Report:
    import torch

    from ..report import Report, recording
    from .running import call_compiled, compile_target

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
        data = path.read_bytes()
        from ..report import Report

        return Report.from_json(data)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _listings(report: Report, arguments: Namespace) -> Iterator[str]:
    from ragged_compile.report.render.graph import format_diff, format_stage, inert
    from ragged_compile.report.render.text import format_size

    for number, graph in enumerate(report.graphs, 1):
        stages = graph.details.stages
        if not stages:
            yield f"# graph {number} was left as it is, so the passes never saw it"
            continue
        yield "\n".join(
            [
                f"# graph {number}",
                *(inert(f"# {format_size(size)}") for size in graph.details.sizes),
            ]
        )
        if arguments.before:
            yield f"# before the passes\n{format_stage(stages[0])}"
        if arguments.diff:
            steps = [pair for pair in itertools.pairwise(stages) if pair[1].name == arguments.diff]
            yield format_diff(*steps[0]) if steps else f"# {arguments.diff} changed nothing"
        if arguments.after:
            yield f"# after the passes\n{format_stage(stages[-1])}"


def _as_text(report: Report, arguments: Namespace, console: Console) -> str:
    from ragged_compile.report.render.text import format_report, wants_color

    color = arguments.output is None and wants_color(console.stdout)
    parts = [format_report(report, everything=arguments.all, color=color)]
    if arguments.before or arguments.after or arguments.diff:
        parts += _listings(report, arguments)
    return "\n\n".join(parts)


def run(arguments: Namespace, console: Console) -> int:
    is_saved = (arguments.target or "").lower().endswith(".json")
    source = _open(Path(arguments.target)) if is_saved else load_target(arguments, console)

    from ragged_compile.report.render.files import write_files
    from ragged_compile.report.render.html.picture import require_graphviz

    if arguments.format == "html":
        try:
            require_graphviz()
        except ImportError as error:
            raise CommandError(str(error)) from None
    report = _trace(source, arguments, console) if isinstance(source, Target) else source

    if arguments.folder is not None:
        try:
            write_files(report, arguments.folder)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise CommandError(f"cannot write into {arguments.folder}: {reason}") from None
    if arguments.format == "text":
        text = _as_text(report, arguments, console)
    else:
        text = report.to_json() if arguments.format == "json" else report.to_html()
    console.result(text, arguments.output)
    return 0
