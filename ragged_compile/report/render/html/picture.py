"""One stage of a graph as inline SVG.

Graphviz places the boxes and routes the edges. It is given sizes and numbers only, so no text from
the model is ever read as its markup.
"""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ragged_compile.report.analysis.repeats import find_repeats
from ragged_compile.report.record import INPUT, OUTPUT, WEIGHT, Op
from ragged_compile.report.render.graph import format_op, inert
from ragged_compile.report.render.text import count, location

# In points. The style sheet's monospace font is at most CHARACTER_WIDTH wide.
CHARACTER_WIDTH, LINE_HEIGHT, MARGIN = 6.7, 13, 8
POINTS_PER_INCH = 72
MAX_LABEL = 34
# Past this many boxes, Graphviz's best effort takes minutes.
MAX_CAREFUL_LAYOUT = 500


def escape(text: str) -> str:
    return html.escape(inert(text))


def _graphviz() -> Any:
    try:
        import pygraphviz
    except ImportError:
        raise ImportError(
            "HTML needs Graphviz, which comes with: pip install 'ragged-compile[html]'"
        ) from None
    return pygraphviz


@dataclass
class Box:
    lines: tuple[str, str]
    tooltip: list[str]
    styles: list[str]
    remarks: dict[str, None] = field(default_factory=dict)

    @property
    def size(self) -> tuple[float, float]:
        width = CHARACTER_WIDTH * max(len(inert(line)) for line in self.lines)
        return width + 2 * MARGIN, 2 * LINE_HEIGHT + MARGIN


def _box(op: Op, styles: Sequence[str]) -> Box:
    first, second = op.name if op.op == INPUT else op.op, op.type
    first, second = (
        s if len(s) <= MAX_LABEL else "…" + s[1 - MAX_LABEL :] for s in (first, second)
    )
    tooltip = [format_op(op), *([f"{location(op.source)}: {op.source.code}"] if op.source else [])]
    return Box((first, second), tooltip, [*styles, *(["end"] if op.op in (INPUT, OUTPUT) else [])])


class Picture:
    """Weights are left out, and a block that repeats is drawn once, with one box for the rest."""

    def __init__(self, key: str, ops: Sequence[Op], styles: Mapping[str, Sequence[str]]) -> None:
        self.key = key
        read = {name for op in ops for name in op.reads}
        ops = [op for op in ops if op.op != WEIGHT and (op.op != INPUT or op.name in read)]
        looks = [(op.op, op.type, op.source, *styles.get(op.name, ())) for op in ops]
        self.boxes = {place: _box(op, styles.get(op.name, ())) for place, op in enumerate(ops)}
        self.twin = {op.name: place for place, op in enumerate(ops)}  # the box that looks like it
        self.blocks: list[list[int]] = []
        holder = dict(self.twin)  # the box that takes its edges

        for repeat in find_repeats(looks):
            start, hidden = repeat.start, repeat.hidden
            for place in hidden:
                del self.boxes[place]
                holder[ops[place].name] = hidden.start
                self.twin[ops[place].name] = start + (place - start) % repeat.period
            lines = f"{repeat.copies - 1} more of the shaded block", count(len(hidden), "op")
            tooltip = [f"{ops[hidden.start].name} to {ops[hidden.stop - 1].name}"]
            self.boxes[hidden.start] = Box(lines, tooltip, ["folded"])
            self.blocks.append(list(range(start, hidden.start)))

        edges = {
            (holder[name], holder[op.name]) for op in ops for name in op.reads if name in holder
        }
        self.edges = sorted((tail, head) for tail, head in edges if tail != head)

    def link(self, name: str, remark: str) -> str:
        """Tie an op's box to a remark, and return the box's id."""
        self.boxes[self.twin[name]].remarks[remark] = None
        return f"{self.key}-{self.twin[name]}"

    def _lay_out(self) -> Any:
        graph = _graphviz().AGraph(directed=True, ranksep=0.22, nodesep=0.16)
        if len(self.boxes) > MAX_CAREFUL_LAYOUT:
            graph.graph_attr.update(nslimit=1, nslimit1=1, mclimit=0.1, splines="line")
        graph.node_attr.update(shape="box", fixedsize="true", label="")
        graph.edge_attr.update(arrowsize=0.5)
        for place, box in sorted(self.boxes.items()):
            width, height = (size / POINTS_PER_INCH for size in box.size)
            graph.add_node(place, width=width, height=height)
        for number, block in enumerate(self.blocks):
            graph.add_subgraph(block, name=f"cluster{number}")
        graph.add_edges_from(self.edges)
        graph.layout("dot")
        return graph

    def svg(self) -> str:
        graph = self._lay_out()
        _, _, width, height = _numbers(graph.graph_attr["bb"])
        return "\n".join(
            [
                f'<svg width="{width + 2 * MARGIN:.0f}" height="{height + 2 * MARGIN:.0f}" '
                f'viewBox="{-MARGIN} {-height - MARGIN:.0f} {width + 2 * MARGIN:.0f} '
                f'{height + 2 * MARGIN:.0f}">',
                *self._shapes(graph),
                "</svg>",
            ]
        )

    def _shapes(self, graph: Any) -> Iterator[str]:
        """Graphviz's y axis points up, so each y is negated."""
        for block in graph.subgraphs():
            left, bottom, right, top = _numbers(block.graph_attr["bb"])
            yield _rectangle(left, -top, right - left, top - bottom, 'class="block"')
        for tail, head in self.edges:
            route = graph.get_edge(tail, head).attr["pos"].removeprefix("e,")
            tip, start, *curve = (f"{x:.0f},{-y:.0f}" for x, y in map(_numbers, route.split()))
            yield f'<path class="edge" d="M{start} C{" ".join(curve)} L{tip}"/>'
        for place, box in sorted(self.boxes.items()):
            x, y = _numbers(graph.get_node(place).attr["pos"])
            width, height = box.size
            tooltip = "\n".join(map(escape, box.tooltip))
            yield (
                f'<g id="{self.key}-{place}" class="{" ".join(["node", *box.styles])}" '
                f'data-remarks="{" ".join(box.remarks)}"><title>{tooltip}</title>'
                + _rectangle(x - width / 2, -y - height / 2, width, height)
                + f'<text x="{x:.0f}" y="{-y - 2:.0f}">{escape(box.lines[0])}</text>'
                f'<text class="type" x="{x:.0f}" y="{LINE_HEIGHT - y - 2:.0f}">'
                f"{escape(box.lines[1])}</text></g>"
            )


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _rectangle(x: float, y: float, width: float, height: float, attributes: str = "") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}"'
    return f'<rect {place} rx="5" {attributes}/>'
