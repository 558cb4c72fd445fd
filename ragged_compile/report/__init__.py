"""What the passes did to each graph.

`record` is a report as plain data, `analysis` works it out from FX graphs, and `render` writes it
in each format. `Report` joins the three, and `listeners` hands it to whoever asked.
"""

from .analysis.listing import format_graph
from .listeners import is_recorded, is_wanted, note_break, publish, recording
from .report import GraphReport, Report

__all__ = [
    "GraphReport",
    "Report",
    "format_graph",
    "is_recorded",
    "is_wanted",
    "note_break",
    "publish",
    "recording",
]
