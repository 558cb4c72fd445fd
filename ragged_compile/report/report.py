"""What happened to each graph, and how to listen for it."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from traceback import FrameSummary
from typing import Any

from torch.fx import Graph

from .._torch import reporting
from ..options import Options
from ..rewrite.remarks import Remark, Source
from . import listeners as ambient
from .analysis.describe import describe
from .analysis.measure import Unknown, measure
from .record import BEFORE, Details, GraphBreak
from .render import json as stored
from .render import text as screen


@dataclass(repr=False)
class GraphReport:
    """The FX graphs are absent from a report that was read from JSON; ``details`` never is."""

    before: Graph | None = None  # None when the graph could not be handed to the passes
    steps: dict[str, Graph] = field(default_factory=dict)  # after each pass that changed it
    remarks: list[Remark] = field(default_factory=list)
    origin: Details = field(default_factory=lambda: Details("", None, (), (), ()))
    measured: dict[Unknown, int] = field(default_factory=dict)

    @property
    def after(self) -> Graph | None:
        return next(reversed(self.steps.values()), self.before)

    @functools.cached_property
    def details(self) -> Details:
        """Listings, sizes and costs, worked out when they are first read."""
        if self.before is None:
            return self.origin
        sizes, stages = describe({BEFORE: self.before, **self.steps}, self.measured)
        return replace(self.origin, sizes=sizes, stages=stages)


@dataclass(repr=False)
class Report:
    """What the backend did with each graph. Print it for the one-screen summary."""

    graphs: list[GraphReport] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    title: str = ""

    @property
    def remarks(self) -> list[Remark]:
        return [remark for graph in self.graphs for remark in graph.remarks]

    @property
    def graph(self) -> Graph | None:
        """The first graph, as rewritten."""
        return self.graphs[0].after if self.graphs else None

    def fired(self, pass_name: str) -> list[str]:
        return [r.message for r in self.remarks if r.pass_name == pass_name and r.fired]

    def refused(self, pass_name: str) -> list[str]:
        return [r.message for r in self.remarks if r.pass_name == pass_name and not r.fired]

    def add_break(self, found: GraphBreak) -> bool:
        """Add a break unless it is known: Dynamo meets one again in each function around it."""
        for place, known in enumerate(self.breaks):
            if (known.reason, known.source) == (found.reason, found.source):
                self.breaks[place] = known if known.skips_function else found
                return False
        self.breaks.append(found)
        return True

    def to_text(self, *, everything: bool = False) -> str:
        """One screen, or with ``everything`` also what one screen has no room for."""
        return screen.format_report(self, everything=everything)

    def to_json(self) -> str:
        graphs = tuple(stored.StoredGraph(tuple(g.remarks), g.details) for g in self.graphs)
        return stored.dumps(stored.StoredReport(self.title, tuple(self.breaks), graphs))

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Open what ``to_json`` wrote. Anything else is a ValueError that says what is wrong."""
        found = stored.loads(text)
        graphs = [GraphReport(remarks=list(g.remarks), origin=g.details) for g in found.graphs]
        return cls(graphs, list(found.breaks), found.title)

    def to_html(self) -> str:
        """One page with pictures of the graphs. Needs the ``html`` extra."""
        from .render.html.page import format_page

        return format_page(self)

    def __repr__(self) -> str:
        return self.to_text()


_open_reports: ContextVar[tuple[Report, ...]] = ContextVar("open_reports", default=())
_listeners = ambient.Listeners(Report())


def _note_break(message: str, frames: Sequence[FrameSummary], skips_function: bool) -> None:
    found = GraphBreak.parse(message, frames, skips_function)
    for report in _open_reports.get():
        report.add_break(found)
    _listeners.note_break(found)


@contextmanager
def recording(report: Report | None = None) -> Iterator[Report]:
    """Collect the graph breaks in this thread, and each graph that it compiles, cached or not."""
    report = Report() if report is None else report
    reporting.listen_for_breaks(_note_break)
    token = _open_reports.set((*_open_reports.get(), report))
    try:
        yield report
    finally:
        _open_reports.reset(token)


def is_wanted() -> bool:
    return bool(_open_reports.get()) or ambient.is_logging() or ambient.is_dumping()


def publish(
    graph: GraphReport,
    constants: object = None,
    inputs: Sequence[Any] = (),
    options: Options | None = None,
) -> None:
    """Hand a graph to every listener. The backend calls this before the graph first runs."""
    function, file, line = reporting.traced_function()
    source = Source(file, line, linecache.getline(file, line).strip())
    graph.origin = Details(function, source, options.skip_passes if options else (), (), ())
    if graph.before is not None and (_open_reports.get() or ambient.is_dumping()):
        graph.measured = measure([graph.before, *graph.steps.values()], constants, inputs)
    for report in _open_reports.get():
        report.graphs.append(graph)

    reporting.listen_for_breaks(_note_break)
    _listeners.note_graph(graph)
