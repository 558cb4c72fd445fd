"""The one-screen form of a report."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Container, Iterator, Sequence
from operator import itemgetter
from pathlib import PurePath
from typing import NamedTuple, TextIO

from ragged_compile.options import PASS_NAMES
from ragged_compile.report.analysis.describe import abbreviate
from ragged_compile.report.analysis.folding import Group, fold
from ragged_compile.report.analysis.verdict import has_no_padding, is_needless_alarm, verdict
from ragged_compile.report.record import (
    Amount,
    Details,
    GraphBreak,
    ReportRecord,
    Size,
)
from ragged_compile.rewrite.remarks import Remark, Source

from .graph import inert

# What one screen has room for. Each is lifted by ``everything``.
MAX_GROUPS = 3  # for each pass and verdict
MAX_BREAKS = 3
MAX_GRAPHS = 2
MAX_CODE = 72

_COLORS = {"fired": 32, "refused": 33, "break": 31, "way out:": 36}
_INDENT = " " * 24
_SEE_ALL = "see dump --all, or report.to_text(everything=True)"


def wants_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def location(source: Source) -> str:
    return f"{PurePath(source.file).name}:{source.line}"


def one_line(message: str, item: Remark | GraphBreak) -> str:
    where = f" ({location(item.source)})" if item.source else ""
    return inert(message + where + (f"; way out: {item.way_out}" if item.way_out else ""))


def break_message(found: GraphBreak) -> str:
    return found.reason + ("; a function around it runs in eager" if found.skips_function else "")


def opening(report: ReportRecord, shown: Sequence[Remark]) -> list[str]:
    return verdict(report) + ([_tally(report, shown)] if report.graphs else [])


def _tally(report: ReportRecord, shown: Sequence[Remark]) -> str:
    fired = sum(remark.fired for remark in shown)
    refused = len(shown) - fired
    breaks = count(len(report.breaks), "graph break") if report.breaks else "no graph breaks"
    graphs = f"{count(len(report.graphs), 'graph')}, {breaks}"
    if fired:
        return f"{graphs}: {count(fired, 'rewrite')} fired, {refused or 'none'} refused."
    cause = f"{len(report.remarks)} refused" if report.remarks else "no pass found its pattern"
    return f"{graphs}. Nothing was rewritten ({cause}), so expect Inductor's own speed."


def quiet_passes(report: ReportRecord) -> list[str]:
    """A line for the passes that found nothing, and one for those that were skipped."""
    origins = [graph.details for graph in report.graphs if graph.details.stages]
    heard = {remark.pass_name for remark in report.remarks}
    silent = [name for name in PASS_NAMES if origins and name not in heard]
    skipped = [name for name in silent if all(name in o.skipped_passes for o in origins)]
    idle = [name for name in silent if name not in skipped]
    kinds = {"Found nothing to rewrite": idle, "Skipped on request": skipped}
    return [f"{label}: {', '.join(names)}" for label, names in kinds.items() if names]


def format_size(size: Size) -> str:
    value = "unknown" if size.value is None else f"{size.value:,}"
    if size.out_of and size.value is not None:
        value += f" of {size.out_of:,} ({size.value / size.out_of:.0%})"
    return f"{size.symbol} = {size.meaning} = {value}"


class CostLine(NamedTuple):
    counted: str
    when: str
    value: str  # at the example's sizes
    formula: str


def cost_table(details: Details) -> list[CostLine]:
    before, after = details.stages[0], details.stages[-1]
    table = []
    for label, old, new in (
        ("FLOPs", before.flops, after.flops),
        ("bytes", before.bytes, after.bytes),
    ):
        if old == new:
            table.append(CostLine(label, "", _value(old), _formula(old)))
            continue
        share = f" ({new.value / old.value:.0%})" if old.value and new.value is not None else ""
        table.append(CostLine(label, "before", _value(old), _formula(old)))
        table.append(CostLine("", "after", _value(new) + share, _formula(new)))
    return table


def graph_heading(number: int, details: Details) -> str:
    where = f" ({location(details.source)})" if details.source else ""
    heading = f"Graph {number}: {details.function}{where}"
    if not details.stages:
        return f"{heading}, left as it is"
    before, after = (len(details.stages[end].calls) for end in (0, -1))
    ending = f" before, {after} after" if len(details.stages) > 1 else ", unchanged"
    return f"{heading}, {count(before, 'op')}{ending}"


def _is_news(size: Size, used: Container[str]) -> bool:
    """The packed rows are in no formula once the distinct ones have taken their place."""
    return size.symbol in used or size.out_of is not None


def _flops(details: Details) -> int:
    return (details.stages[0].flops.value or 0) if details.stages else 0


def _value(amount: Amount) -> str:
    return "unknown" if amount.value is None else abbreviate(amount.value)


def _formula(amount: Amount) -> str:
    return "" if amount.formula.isdigit() else amount.rounded


def _entry(head: str, message: str, sources: Sequence[Source], everything: bool) -> Iterator[str]:
    yield f"{head:<{len(_INDENT) - 1}} {message}"
    for source in sources if everything else sources[:1]:
        code = source.code
        if len(code) > MAX_CODE and not everything:
            code = code[: MAX_CODE - 3] + "..."
        others = len(sources) - 1
        more = f" (and {count(others, 'other line')})" if others and not everything else ""
        yield f"{_INDENT}{location(source)}{more}: {code}".removesuffix(": ")


def _remark_lines(groups: list[Group], everything: bool) -> Iterator[str]:
    for (name, outcome), run in itertools.groupby(groups, lambda g: (g.first.pass_name, g.verdict)):
        alike = list(run)
        shown = alike if everything else alike[:MAX_GROUPS]
        for group in shown:
            repeats = f"x{len(group.remarks)}" if len(group.remarks) > 1 else ""
            head = f"{name:<9} {outcome:<7} {repeats}"
            yield from _entry(head, group.first.message, group.sources, everything)
            if group.first.way_out:
                yield f"{_INDENT}way out: {group.first.way_out}"
        if hidden := alike[len(shown) :]:
            head = f"{name:<9} {outcome:<7} x{sum(len(group.remarks) for group in hidden)}"
            yield from _entry(
                head, f"{count(len(hidden), 'more kind')} ({_SEE_ALL})", (), everything
            )


def _break_lines(breaks: Sequence[GraphBreak], everything: bool) -> Iterator[str]:
    for found in breaks if everything else breaks[:MAX_BREAKS]:
        sources = [found.source] if found.source else []
        yield from _entry("graph     break", break_message(found), sources, everything)
        if found.way_out:
            yield f"{_INDENT}way out: {found.way_out}"
    if len(breaks) > MAX_BREAKS and not everything:
        yield from _entry(
            "graph     break", f"{len(breaks) - MAX_BREAKS} more ({_SEE_ALL})", (), everything
        )


def _graph_lines(number: int, details: Details, everything: bool) -> Iterator[str]:
    yield graph_heading(number, details)
    if not details.stages:
        return
    table = cost_table(details)
    for label, when, value, formula in table:
        yield f"  {label:<5} {when:<6} {value:<14} {formula}".rstrip()
    used = set(re.findall(r"\b[A-Za-z]\d*\b", " ".join(line.formula for line in table)))
    sizes = [format_size(size) for size in details.sizes if everything or _is_news(size, used)]
    for start in range(0, len(sizes), 2):
        yield f"  {'' if start else 'where':<5} {', '.join(sizes[start : start + 2])}"


def _paint(line: str) -> str:
    found = re.match(r"(?:\w+ +(fired|refused|break)| +(way out:))", line)
    if not found:
        return line
    word = found[1] or found[2]
    return line.replace(word, f"\x1b[{_COLORS[word]}m{word}\x1b[0m", 1)


def format_report(report: ReportRecord, *, everything: bool = False, color: bool = False) -> str:
    """``everything`` lists what one screen has no room for."""
    no_padding = has_no_padding(report)
    loud = [r for r in report.remarks if everything or not is_needless_alarm(r, no_padding)]
    groups = fold(loud)
    numbered = [(number, graph.details) for number, graph in enumerate(report.graphs, 1)]
    costliest = sorted(numbered, key=lambda pair: -_flops(pair[1]))
    shown = numbered if everything else sorted(costliest[:MAX_GRAPHS], key=itemgetter(0))

    remarks = [*_remark_lines(groups, everything), *_break_lines(report.breaks, everything)]
    if quiet := len(report.remarks) - len(loud):
        remarks.append(f"Left as it is in library code: {count(quiet, 'place')} ({_SEE_ALL})")
    parts = [
        [report.title] * bool(report.title) + opening(report, loud),
        remarks + quiet_passes(report),
        *(list(_graph_lines(number, details, everything)) for number, details in shown),
    ]
    if hidden := len(numbered) - len(shown):
        parts.append(
            [f"Not shown: {count(hidden, 'graph')} with no more FLOPs than these ({_SEE_ALL})."]
        )
    lines = [inert(line) for part in parts if part for line in (*part, "")][:-1]
    return "\n".join(map(_paint, lines) if color else lines)
