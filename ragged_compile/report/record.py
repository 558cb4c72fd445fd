"""What happened to each graph, and how to listen for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch.fx import Graph

from ..rewrite import Remark


@dataclass
class GraphReport:
    before: Graph | None = None  # None when the graph could not be handed to the passes
    steps: dict[str, Graph] = field(default_factory=dict)  # after each pass that changed it
    remarks: list[Remark] = field(default_factory=list)

    @property
    def after(self) -> Graph | None:
        return next(reversed(self.steps.values()), self.before)


@dataclass
class Report:
    graphs: list[GraphReport] = field(default_factory=list)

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

    def __str__(self) -> str:
        from .printer import format_report

        return format_report(self)


_open_reports: ContextVar[tuple[Report, ...]] = ContextVar("open_reports", default=())


@contextmanager
def recording(report: Report | None = None) -> Iterator[Report]:
    """Collect every graph that the backend compiles in this thread, cached or not."""
    report = Report() if report is None else report
    token = _open_reports.set((*_open_reports.get(), report))
    try:
        yield report
    finally:
        _open_reports.reset(token)


def is_wanted() -> bool:
    return bool(_open_reports.get())


def publish(graph: GraphReport) -> None:
    for report in _open_reports.get():
        report.graphs.append(graph)
