"""The report that users hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch.fx import Graph

from ..rewrite.remarks import Remark
from .analysis.describe import describe
from .analysis.measure import Unknown
from .analysis.verdict import work_left
from .record import BEFORE, PADDED, Details, GraphBreak, GraphRecord, ReportRecord, Size
from .render import json
from .render.html.page import format_page
from .render.text import format_report


@dataclass(repr=False)
class GraphReport:
    """The FX graphs are absent from a report that was read from JSON; ``details`` never is."""

    before: Graph | None = None  # None when the graph could not be handed to the passes
    steps: dict[str, Graph] = field(default_factory=dict)  # after each pass that changed it
    remarks: list[Remark] = field(default_factory=list)
    origin: Details = field(default_factory=lambda: Details("", None, (), (), ()))
    measured: dict[Unknown, int] = field(default_factory=dict)
    is_unpadded: bool = False

    @property
    def after(self) -> Graph | None:
        return next(reversed(self.steps.values()), self.before)

    @functools.cached_property
    def details(self) -> Details:
        """Listings, sizes and costs, worked out when they are first read."""
        if self.before is None:
            return self.origin
        sizes, stages = describe({BEFORE: self.before, **self.steps}, self.measured)
        if self.is_unpadded:
            sizes += (Size("pads", PADDED, 0),)
        return replace(self.origin, sizes=sizes, stages=stages)

    @property
    def record(self) -> GraphRecord:
        return GraphRecord(tuple(self.remarks), self.details)


@dataclass(repr=False)
class Report:
    """What the backend did with each graph. Print it for the one-screen summary."""

    graphs: list[GraphReport] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    title: str = ""
    wording: Callable[[str], str] = str  # puts each way out in the words of the caller

    @property
    def remarks(self) -> list[Remark]:
        return [remark for graph in self.graphs for remark in graph.remarks]

    @property
    def graph(self) -> Graph | None:
        """The first graph, as rewritten."""
        return self.graphs[0].after if self.graphs else None

    @property
    def record(self) -> ReportRecord:
        def worded(graph: GraphReport) -> GraphRecord:
            remarks = (replace(each, way_out=self.wording(each.way_out)) for each in graph.remarks)
            return GraphRecord(tuple(remarks), graph.details)

        return ReportRecord(self.title, tuple(self.breaks), tuple(map(worded, self.graphs)))

    @property
    def work_left(self) -> float | None:
        """The share of the graphs' FLOPs that still run on this input, if that is known."""
        return work_left(self.record)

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
        return format_report(self.record, everything=everything)

    def to_json(self) -> str:
        return json.dumps(self.record)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Open what ``to_json`` wrote. Anything else is a ValueError that says what is wrong."""
        found = json.loads(text)
        graphs = [GraphReport(remarks=list(g.remarks), origin=g.details) for g in found.graphs]
        return cls(graphs, list(found.breaks), found.title)

    def to_html(self) -> str:
        """One page with pictures of the graphs. Needs the ``html`` extra."""
        return format_page(self.record)

    def __repr__(self) -> str:
        return self.to_text()
