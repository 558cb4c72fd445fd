"""The passes, in their order: from an ATen graph and options to a rewritten graph and remarks."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from torch.fx import Graph

from ._torch.graphs import copy_graph
from ._torch.patches.data_dependent_sizes import data_dependent_sizes
from ._torch.shapes import forget_pending_sizes, symbols_in
from .aten import overloads
from .options import Options
from .passes.attention import fuse_attention
from .passes.beams import read_through_gathers
from .passes.chains import regroup_chains
from .passes.cuda import lower_for_cuda
from .passes.heads import group_heads
from .passes.linear import speed_up_linears
from .passes.padding import remove_padding
from .passes.paging import read_pages_in_place
from .passes.sharing import share_rows
from .rewrite import Editor, Remark
from .rewrite.cleanup import dce_and_cse
from .rewrite.match import calls, fake_value
from .rewrite.remarks import failure
from .rewrite.verify import Verifier

_LINEARS = overloads("linear addmm")
# It cannot be skipped, and reports leave out its graph, since it saves no work.
LOWERING = "cuda"

PASSES: tuple[tuple[str, Callable[[Editor], None]], ...] = (
    ("attention", fuse_attention),
    ("paging", read_pages_in_place),
    ("heads", group_heads),
    ("beams", read_through_gathers),
    ("chains", regroup_chains),
    ("padding", remove_padding),
    ("sharing", share_rows),
    ("linear", speed_up_linears),
    (LOWERING, lower_for_cuda),
)


@dataclass
class Rewritten:
    before: Graph | None = None  # None when the graph could not be handed to the passes
    steps: dict[str, Graph] = field(default_factory=dict)  # after each pass that changed it
    remarks: list[Remark] = field(default_factory=list)

    @property
    def graph(self) -> Graph | None:
        return next(reversed(self.steps.values()), self.before)

    @property
    def is_packed(self) -> bool:
        """Whether no linear layer is left whose rows are a batch times a length."""
        nodes = self.steps["padding"].nodes if "padding" in self.steps else ()
        rows = [fake_value(node).numel() for node in nodes if calls(node, _LINEARS)]
        return bool(rows) and all(len(symbols_in(count)) < 2 for count in rows)

    @property
    def reported_steps(self) -> dict[str, Graph]:
        return {name: graph for name, graph in self.steps.items() if name != LOWERING}


def rewrite_graph(graph: Graph, options: Options, left_out: Container[str] = ()) -> Rewritten:
    """Run each pass on a copy of a normalized graph, so that one which fails leaves no trace."""
    result = Rewritten(graph)
    verifier = Verifier(graph, outputs_may_be_copied=options.padding == "ignore")
    for name, run in PASSES:
        if name in options.skip_passes or name in left_out:
            continue
        editor = Editor(copy_graph(graph), options, name)
        try:
            with data_dependent_sizes(editor.fake_mode):
                run(editor)
            if editor.has_changed:
                dce_and_cse(Editor(editor.graph, options))
                verifier.check(editor.graph)
                graph = result.steps[name] = editor.graph
            result.remarks += editor.remarks
        except Exception as error:
            forget_pending_sizes(editor.fake_mode)
            result.remarks.append(failure(name, error))
    return result
