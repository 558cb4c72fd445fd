"""What a report opens with: how much work is left, and the one thing to do next."""

from __future__ import annotations

from pathlib import PurePath

from ragged_compile.report.record import GraphBreak, ReportRecord
from ragged_compile.rewrite.remarks import Remark, Source

from .blame import TAKE_IT_OUT, is_about_outputs

_INSTALLED = {"site-packages", "dist-packages"}


def work_left(report: ReportRecord) -> float | None:
    """The share of the FLOPs that still run. None if there are none, or some are unknown."""
    ends = [
        (stages[0].flops.value, stages[-1].flops.value)
        for graph in report.graphs
        if (stages := graph.details.stages)
    ]
    known = [(before, after) for before, after in ends if before is not None and after is not None]
    total = sum(before for before, _ in known)
    return sum(after for _, after in known) / total if total and known == ends else None


def has_no_padding(report: ReportRecord) -> bool:
    """Whether each graph that has a mask found it to hide nothing."""
    masked = [
        graph.details
        for graph in report.graphs
        if graph.details.is_unpadded or any(r.pass_name == "padding" for r in graph.remarks)
    ]
    return bool(masked) and all(each.is_unpadded and each.packed_share != 0 for each in masked)


def _is_in_a_library(source: Source | None) -> bool:
    return source is not None and not _INSTALLED.isdisjoint(PurePath(source.file).parts)


def _is_beyond_the_user(remark: Remark) -> bool:
    return _is_in_a_library(remark.source) and not is_about_outputs(remark)


def is_needless_alarm(remark: Remark, no_padding: bool) -> bool:
    """A refusal in library code, unless it explains why this input's padding is computed."""
    explains = remark.pass_name in ("padding", "graph") and not no_padding
    return not remark.fired and _is_in_a_library(remark.source) and not explains


def _at(item: Remark | GraphBreak) -> str:
    return f" ({PurePath(item.source.file).name}:{item.source.line})" if item.source else ""


def _state(report: ReportRecord) -> str:
    share = work_left(report)
    if share is None:
        is_the_same = all(len({s.flops for s in g.details.stages}) < 2 for g in report.graphs)
        left = "All of the work is left" if is_the_same else "An unknown share of the work is left"
    else:
        is_whole = not report.breaks and all(graph.details.stages for graph in report.graphs)
        left = f"{share:.0%} of the work{'' if is_whole else ' in the rewritable graphs'} is left"
    return f"{left} on this input{', which has no padding' if has_no_padding(report) else ''}."


def _next_step(report: ReportRecord) -> str:
    if has_no_padding(report):
        return "Try a batch of sequences of different lengths, to see what is saved on padding."
    refusals = [remark for remark in report.remarks if not remark.fired]
    padding = [remark for remark in refusals if remark.pass_name == "padding"]
    usable = [remark for remark in refusals if remark.way_out and not _is_beyond_the_user(remark)]
    breaks = [found for found in report.breaks if found.source]
    lines = {found.source for found in breaks}
    for remark in sorted(usable, key=lambda remark: remark.source not in lines):
        if remark.pass_name == "padding":
            return remark.way_out + _at(remark)
    for found in breaks:
        if not _is_in_a_library(found.source):
            return TAKE_IT_OUT + _at(found)
    if usable:
        return usable[0].way_out + _at(usable[0])
    if skipped := [found for found in report.breaks if found.way_out and not found.source]:
        return skipped[0].way_out
    if padding:
        return f"Nothing is known to help. The reason is: {padding[0].message}.{_at(padding[0])}"
    if unexplained := [found for found in report.breaks if not (report.graphs and found.source)]:
        found = unexplained[0]
        return f"Remove the cause, if you can: {found.reason.rstrip('.')}.{_at(found)}"
    return "Nothing needs to change."


def verdict(report: ReportRecord) -> list[str]:
    step = [f"Next: {_next_step(report)}"]
    if report.graphs:
        return [_state(report), *step]
    if report.breaks:
        return ["Nothing was compiled: it ran in eager, so all of the work is left.", *step]
    return ["Nothing was compiled: the call did no tensor work."]
