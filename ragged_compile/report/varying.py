"""Keep a report on fixed sizes from promising what the graph for varying sizes does not do."""

from __future__ import annotations

from collections.abc import Callable

from ..rewrite.remarks import Remark
from .report import Report

# The verdict gives whole percentages.
_SAME_SHARE = 0.005


def _fired(report: Report) -> set[str]:
    """The passes that save work. The linear pass only does it faster."""
    return {remark.pass_name for remark in report.remarks if remark.fired} - {"linear"}


def for_varying_sizes(fixed: Report, trace_again: Callable[[], Report]) -> Report:
    """``trace_again`` reports on the first graph with sizes that vary, and does not run it."""
    if not _fired(fixed) and not fixed.refused("padding"):
        return fixed
    if len(fixed.graphs) == 1 and not fixed.breaks:
        varying = _attempt(trace_again)
        if varying.graphs and not varying.breaks:
            gap = abs((fixed.work_left or 0) - (varying.work_left or 0))
            return fixed if _fired(fixed) == _fired(varying) and gap < _SAME_SHARE else varying
    if _fired(fixed):
        message = "was traced with fixed sizes, and may save less when they vary"
        way_out = "Pass dynamic=True to see the graphs that ragged_compile.compile runs."
        fixed.graphs[0].remarks.append(Remark("graph", False, message, way_out))
    return fixed


def _attempt(trace_again: Callable[[], Report]) -> Report:
    try:
        return trace_again()
    except Exception:
        # The call may not be repeatable, as when it has filled a cache.
        return Report()
