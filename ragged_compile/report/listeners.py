"""Hand each graph and graph break to `recording`, standard logging and RAGGED_COMPILE_DUMP."""

from __future__ import annotations

import functools
import linecache
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from traceback import FrameSummary
from typing import Any

from .._torch.patches import install
from .._torch.patches.captured_sizes import avoids_breaks
from .._torch.reporting import ending_break, traced_backend, traced_function
from ..options import Options, is_strict
from ..rewrite.remarks import Source
from .analysis.blame import blame, without_ignoring
from .analysis.folding import fold
from .analysis.measure import is_unpadded, measure
from .record import Details, GraphBreak, GraphRecord, ReportRecord
from .render.files import write_files
from .render.text import format_report, one_line, wants_color
from .report import GraphReport, Report

VARIABLE = "RAGGED_COMPILE_DUMP"
_OFF, _ON = ("", "0", "false", "no", "off"), ("1", "true", "yes", "on")

logger = logging.getLogger("ragged_compile")


class Dump:
    """What this process has dumped so far. It holds no FX graph, and so no fake tensor."""

    def __init__(self) -> None:
        self.graphs: list[GraphRecord] = []
        self.seen = Report()
        self.breaks_shown = 0
        self.lock = threading.RLock()

    def add(self, graph: GraphRecord, where: str) -> None:
        breaks = tuple(self.seen.breaks)
        if where.lower() in _ON:
            latest = ReportRecord("", breaks[self.breaks_shown :], (graph,))
            self.breaks_shown = len(breaks)
            text = format_report(latest, color=wants_color(sys.stderr))
            print(text, end="\n\n", file=sys.stderr, flush=True)
        else:
            self.graphs.append(graph)
            folder = Path(where).expanduser() / f"process-{os.getpid()}"
            write_files(ReportRecord("", breaks, tuple(self.graphs)), folder)


_open_reports: ContextVar[tuple[Report, ...]] = ContextVar("open_reports", default=())
_dump = Dump()


def _is_logging() -> bool:
    return logger.isEnabledFor(logging.INFO)


def _is_dumping() -> bool:
    return os.environ.get(VARIABLE, "").lower() not in _OFF


def is_recorded() -> bool:
    return bool(_open_reports.get()) or _is_dumping()


def is_wanted() -> bool:
    return is_recorded() or _is_logging()


@contextmanager
def recording(report: Report | None = None) -> Iterator[Report]:
    """Collect the graph breaks in this thread, and each graph that it compiles, cached or not."""
    report = Report() if report is None else report
    install("report", _note_break)
    token = _open_reports.set((*_open_reports.get(), report))
    try:
        yield report
    finally:
        _open_reports.reset(token)


def _note_break(message: str, frames: Sequence[FrameSummary], skips_function: bool) -> None:
    note_break(GraphBreak.parse(message, frames, skips_function))


def note_break(found: GraphBreak) -> None:
    for report in _open_reports.get():
        report.add_break(found)
    with _dump.lock:
        if (_is_logging() or _is_dumping()) and _dump.seen.add_break(found):
            logger.info("graph break: %s", one_line(found.reason, found))


def _blame_breaks(graph: GraphReport, module: object) -> None:
    """A function that was called from around a break returns to it, though it ends in no break."""
    blamed = functools.partial(blame, avoids_breaks=avoids_breaks(traced_backend()))
    if ending := ending_break(module):
        found = GraphBreak.parse(*ending, False)
        heard = [each for report in (*_open_reports.get(), _dump.seen) for each in report.breaks]
        found = next((each for each in heard if each.source == found.source), found)
        graph.remarks = blamed(graph.remarks, found, ends_there=True)
    for report in _open_reports.get():
        if not report.breaks:
            continue
        for earlier in report.graphs:
            if earlier.origin.source != graph.origin.source:
                earlier.remarks = blamed(earlier.remarks, report.breaks[0], ends_there=False)
        if skip := next((found for found in report.breaks if found.skips_function), None):
            graph.remarks = blamed(graph.remarks, skip, ends_there=False)
        graph.remarks = without_ignoring(graph.remarks)


def publish(
    graph: GraphReport,
    module: object,
    constants: object,
    inputs: Sequence[Any],
    options: Options,
) -> None:
    """Hand a graph to every listener. The backend calls this before the graph first runs."""
    function, file, line = traced_function()
    source = Source(file, line, linecache.getline(file, line).strip())
    graph.origin = Details(function, source, options.skip_passes, (), ())
    if graph.before is not None and is_recorded():
        graph.measured = measure([graph.before, *graph.steps.values()], constants, inputs)
        graph.is_unpadded = is_unpadded(graph.before, constants, inputs)
    install("report", _note_break)
    _blame_breaks(graph, module)
    for report in _open_reports.get():
        report.graphs.append(graph)

    for group in fold(graph.remarks) if _is_logging() else ():
        remark = group.first
        verdict = f"{remark.pass_name} {group.verdict} x{len(group.remarks)}"
        logger.info("%s: %s", verdict, one_line(remark.message, remark), extra={"remark": remark})
    if _is_dumping():
        try:
            with _dump.lock:
                _dump.add(graph.record, os.environ[VARIABLE])
        except Exception as error:
            # A dump must never stop the program that it describes.
            if is_strict() and not isinstance(error, OSError):
                raise
            warnings.warn(f"ragged_compile: {VARIABLE} gave no dump: {error}", stacklevel=2)
