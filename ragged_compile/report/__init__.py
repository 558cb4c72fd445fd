"""The record of what the passes did, and its printed forms."""

from .render.graph import format_graph
from .report import GraphReport, Report, is_wanted, publish, recording

__all__ = ["GraphReport", "Report", "format_graph", "is_wanted", "publish", "recording"]
