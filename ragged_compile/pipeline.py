"""The passes, in their order, and what happens when one of them fails."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from ._torch import retrace
from ._torch.shapes import guards_added, guards_of, merge_equal_sizes
from .frontend.normalize import normalize, tidy
from .options import Options, is_strict
from .passes.attention import fuse_attention
from .passes.beams import read_through_gathers
from .passes.chains import regroup_chains
from .passes.heads import group_heads
from .passes.linear import speed_up_linears
from .passes.padding import remove_padding
from .passes.paging import read_pages_in_place
from .report import GraphReport
from .rewrite import Editor, Refusal, Remark
from .rewrite.remarks import source_of

PASSES: tuple[tuple[str, Callable[[Editor], None]], ...] = (
    ("attention", fuse_attention),
    ("paging", read_pages_in_place),
    ("heads", group_heads),
    ("beams", read_through_gathers),
    ("chains", regroup_chains),
    ("padding", remove_padding),
    ("linear", speed_up_linears),
)

_warned: set[str] = set()


def rewrite_graph(module: GraphModule, inputs: Sequence[Any], options: Options) -> GraphReport:
    """Run the passes on Dynamo's graph, which stays untouched unless one of them fires."""
    report = GraphReport()
    if obstacle := retrace.find_obstacle(module):
        node, what = obstacle
        reason = f"left to Inductor as it is, because it holds {what}"
        report.remarks.append(Remark("graph", False, reason, source=source_of(node)))
        return report

    fake_mode = retrace.fake_mode_of(inputs)
    try:
        merge_equal_sizes(fake_mode)
        traced = retrace.retrace(module, inputs)
        normalize(traced, options, fake_mode)
    except Refusal as refusal:
        report.remarks.append(Remark("graph", False, f"left to Inductor as it is: {refusal}"))
        return report
    except Exception as error:
        report.remarks.append(_failure("graph", error))
        return report

    graph = report.before = traced.graph
    for name, run in PASSES:
        if name in options.skip_passes:
            continue
        editor = Editor(_copy(graph), options, fake_mode, name)
        guards = guards_of(fake_mode)
        try:
            run(editor)
            changed = any(remark.fired for remark in editor.remarks)
            if changed:
                tidy(Editor(editor.graph, options, fake_mode))
                editor.graph.lint()
        except Exception as error:
            retrace.forget_pending_sizes(fake_mode)
            report.remarks.append(_failure(name, error))
            continue
        added = guards_added(fake_mode, guards) if is_strict() else []
        assert not added, f"the {name} pass added the guards {added}"
        report.remarks += editor.remarks
        if changed:
            graph = report.steps[name] = editor.graph

    if report.steps:
        retrace.install(graph, traced, module)
    return report


def _copy(graph: Graph) -> Graph:
    """A copy in which each node keeps its name, which is what remarks refer to."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {})).meta.update(graph.output_node().meta)
    return copy


def _failure(name: str, error: Exception) -> Remark:
    if is_strict():
        raise error
    return leave_out(name, summarize(error))


def summarize(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def leave_out(name: str, summary: str) -> Remark:
    """Say, in one warning and in a remark, that a pass failed."""
    if name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"ragged_compile: the {name} pass failed and was left out ({summary}). Results are "
            "unaffected. Set RAGGED_COMPILE_STRICT=1 to see the traceback.",
            stacklevel=2,
        )
    return Remark(name, False, f"failed and was left out: {summary}")
