"""A report as one HTML file that needs no network."""

from __future__ import annotations

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from ragged_compile.options import PASS_NAMES
from ragged_compile.report.analysis.folding import Group, fold
from ragged_compile.report.record import Details, GraphRecord, ReportRecord, Stage
from ragged_compile.report.render import text
from ragged_compile.rewrite.remarks import Source

from .picture import Picture, escape

_ARROW = (
    '<svg width="0" height="0" style="position:absolute"><marker id="arrow" viewBox="0 0 6 6" '
    'refX="6" refY="3" markerWidth="6" markerHeight="6" orient="auto">'
    '<path d="M0,0 L6,3 L0,6 z"/></marker></svg>'
)
_KEY = (
    '<p class="key"><span class="removed">replaced</span> <span class="added">new</span> '
    '<span class="refused">refused</span> Click a remark to find its ops, or an op to find its '
    "remarks. Weights are not drawn.</p>"
)


def _kept(stages: Sequence[Stage]) -> set[str]:
    """The names of the ops that are the same in all of these stages."""
    identities = [{op.identity for op in stage.ops} for stage in stages]
    return {name for name, _, _ in set.intersection(*identities)}


def _ops_of(group: Group, stages: Sequence[Stage], end: int) -> list[str]:
    """The ops of the first or last stage that a group of remarks is about.

    A remark names a node of the graph that its pass was given. Where that node is not in this
    stage, the changed ops from the same source line stand for it.
    """
    names = [stage.name for stage in stages]
    if group.first.pass_name in names:
        given = names.index(group.first.pass_name) - 1
    else:
        order = [*PASS_NAMES, group.first.pass_name].index(group.first.pass_name)
        given = sum(name in PASS_NAMES[:order] for name in names)
    kept = _kept(stages[: given + 1] if end == 0 else stages[given:])
    found = [f"%{remark.node}" for remark in group.remarks if f"%{remark.node}" in kept]
    lines = {r.source for r in group.remarks if r.source and f"%{r.node}" not in kept}
    return found + [
        op.name for op in stages[end].calls if op.source in lines and op.name not in kept
    ]


def _pictures(
    key: str, stages: Sequence[Stage], groups: dict[str, Group]
) -> tuple[dict[str, Picture], dict[str, str]]:
    """The pictures by caption, and for each group of remarks the id of its first box."""
    ends = {"Before": 0, "After": -1} if len(stages) > 1 else {"Unchanged": 0}
    kept = _kept(stages)
    pictures: dict[str, Picture] = {}
    targets: dict[str, str] = {}
    for caption, end in ends.items():
        about = {remark: _ops_of(group, stages, end) for remark, group in groups.items()}
        styles = defaultdict(list)
        for op in stages[end].calls:
            if op.name not in kept:
                styles[op.name].append("added" if end else "removed")
        for name in {n for r, names in about.items() if not groups[r].first.fired for n in names}:
            styles[name].append("refused")
        picture = pictures[caption] = Picture(f"{key}-{caption.lower()}", stages[end].ops, styles)
        for remark, names in about.items():
            for name in names:
                targets.setdefault(remark, picture.link(name, remark))
    return pictures, targets


def _card(attributes: str, head: str, body: str, sources: Iterable[Source], way_out: str) -> str:
    lines = [f"<code>{escape(f'{text.location(s)}: {s.code}')}</code>" for s in sources]
    advice = f'<p class="way-out">Way out: {escape(way_out)}</p>' if way_out else ""
    return f"<li {attributes}>{head}<p>{escape(body)}</p>{''.join(lines)}{advice}</li>"


def _remark(key: str, group: Group, target: str | None) -> str:
    repeats = f" &times;{len(group.remarks)}" if len(group.remarks) > 1 else ""
    label = f"{escape(group.first.pass_name)} {group.verdict}{repeats}"
    head = f'<a href="#{target}">{label}</a>' if target else f"<b>{label}</b>"
    attributes = f'id="{key}" class="remark {group.verdict}"'
    return _card(attributes, head, group.first.message, group.sources, group.first.way_out)


def _costs(details: Details) -> str:
    lines = "".join(
        "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in line) + "</tr>"
        for line in text.cost_table(details)
    )
    sizes = "<br>".join(escape(text.format_size(size)) for size in details.sizes)
    return f'<table>{lines}</table><p class="sizes">{sizes}</p>'


def _section(number: int, graph: GraphRecord) -> Iterator[str]:
    key, details = f"graph{number}", graph.details
    groups = {f"{key}-remark{place}": group for place, group in enumerate(fold(graph.remarks))}
    pictures, targets = _pictures(key, details.stages, groups) if details.stages else ({}, {})
    yield f'<h2>{escape(text.graph_heading(number, details))}</h2><section id="{key}"><aside>'
    yield _costs(details) if details.stages else ""
    yield "<ul>"
    yield from (_remark(remark, group, targets.get(remark)) for remark, group in groups.items())
    yield "</ul></aside>"
    for caption, picture in pictures.items():
        yield f'<figure><figcaption>{caption}</figcaption><div class="pane">'
        yield f"{picture.svg()}</div></figure>"
    yield "</section>"


def _breaks(report: ReportRecord) -> Iterator[str]:
    for found in report.breaks:
        sources = [found.source] if found.source else []
        message = text.break_message(found)
        yield _card('class="break"', "<b>graph break</b>", message, sources, found.way_out)


def format_page(report: ReportRecord) -> str:
    style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    title = escape(report.title or "ragged_compile report")
    quiet = [f"{line}." for line in text.quiet_passes(report)]
    summary = " ".join(text.opening(report, report.remarks) + quiet)
    lines = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{style}</style></head><body>{_ARROW}",
        f"<h1>{title}</h1><p>{escape(summary)}</p>{_KEY}<ul>{''.join(_breaks(report))}</ul>",
        *(line for pair in enumerate(report.graphs, 1) for line in _section(*pair)),
        f"<script>{script}</script></body></html>",
    ]
    # As ASCII, the page survives any redirection of stdout.
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode()
