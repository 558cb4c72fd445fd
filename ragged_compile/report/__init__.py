"""The record of what the passes did, and its printed forms."""

from .printer import format_graph
from .record import GraphReport, Report, recording

__all__ = ["GraphReport", "Report", "format_graph", "recording"]
