"""The record of what the passes did, and its printed forms."""

from .printer import format_graph
from .record import GraphReport, Report, is_wanted, publish, recording

__all__ = ["GraphReport", "Report", "format_graph", "is_wanted", "publish", "recording"]
