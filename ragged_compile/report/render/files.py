"""A report as numbered files in a folder."""

from __future__ import annotations

import re
from pathlib import Path

from ragged_compile.report.record import ReportRecord

from .graph import format_stage
from .json import dumps
from .text import format_report

_LISTING = re.compile(r"graph\d+-\d+-[a-z]+\.txt")


def write_files(report: ReportRecord, folder: Path) -> None:
    """Write the report, and each graph before the passes and after each one that changed it."""
    files = {
        "report.txt": format_report(report, everything=True),
        "report.json": dumps(report),
    }
    for number, graph in enumerate(report.graphs, 1):
        for step, stage in enumerate(graph.details.stages):
            name = f"graph{number}-{step}-{stage.name}.txt"
            if not _LISTING.fullmatch(name):
                raise ValueError(f"{stage.name!r} is not the name of a pass")
            files[name] = format_stage(stage)

    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")
    # A listing from an earlier run would pass for a step of this one.
    for path in folder.iterdir():
        if _LISTING.fullmatch(path.name) and path.name not in files:
            path.unlink()
