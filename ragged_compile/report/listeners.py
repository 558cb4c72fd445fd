"""Reports from a program that never asks for one: standard logging, and RAGGED_COMPILE_DUMP."""

from __future__ import annotations

import logging
import os
import sys
import threading
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from .analysis.folding import fold
from .record import GraphBreak
from .render import text as screen
from .render.files import write_files

if TYPE_CHECKING:
    from .report import GraphReport, Report

VARIABLE = "RAGGED_COMPILE_DUMP"
_OFF, _ON = ("", "0", "false", "no", "off"), ("1", "true", "yes", "on")

logger = logging.getLogger("ragged_compile")


def is_logging() -> bool:
    return logger.isEnabledFor(logging.INFO)


def is_dumping() -> bool:
    return os.environ.get(VARIABLE, "").lower() not in _OFF


class Listeners:
    """Holds what this process has dumped so far."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.breaks_shown = 0
        self.lock = threading.RLock()

    def note_break(self, found: GraphBreak) -> None:
        with self.lock:
            if (is_logging() or is_dumping()) and self.report.add_break(found):
                logger.info("graph break: %s", screen.one_line(found.reason, found))

    def note_graph(self, graph: GraphReport) -> None:
        for group in fold(graph.remarks) if is_logging() else ():
            remark = group.first
            verdict = f"{remark.pass_name} {group.verdict} x{len(group.remarks)}"
            text = screen.one_line(remark.message, remark)
            logger.info("%s: %s", verdict, text, extra={"remark": remark})
        if is_dumping():
            try:
                with self.lock:
                    self._dump(graph, os.environ[VARIABLE])
            except Exception as error:
                # A dump must never stop the program that it describes.
                warnings.warn(f"ragged_compile: {VARIABLE} gave no dump: {error}", stacklevel=2)

    def _dump(self, graph: GraphReport, where: str) -> None:
        report = self.report
        # Without its FX graphs, which would keep every fake tensor alive.
        graph = replace(graph, before=None, steps={}, origin=graph.details)
        if where.lower() in _ON:
            breaks, self.breaks_shown = report.breaks[self.breaks_shown :], len(report.breaks)
            latest = replace(report, graphs=[graph], breaks=breaks)
            text = screen.format_report(latest, color=screen.wants_color(sys.stderr))
            print(text, end="\n\n", file=sys.stderr, flush=True)
        else:
            report.graphs.append(graph)
            write_files(report, Path(where).expanduser() / f"process-{os.getpid()}")
