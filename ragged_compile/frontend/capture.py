"""One of Dynamo's graphs, as the ATen graph that the passes take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from .._torch import retrace
from .._torch.graphs import fake_mode_of
from .._torch.shapes import merge_equal_sizes
from ..options import Options
from ..rewrite import Refusal, Remark
from ..rewrite.remarks import failure, source_of
from .barriers import Untraceable, trace
from .normalize import normalize


class Capture:
    """Dynamo's module stays untouched until a rewritten graph is installed in it."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        self.module = module
        self.inputs = retrace.graph_inputs(module, inputs)
        self.fake_mode = retrace.dynamo_fake_mode(inputs)
        self.traced = module  # holds the constants of the graph that `trace` gives

    def trace(self, options: Options) -> Graph | Remark:
        """The normalized graph, or why there is none."""
        try:
            merge_equal_sizes(self.fake_mode)
            self.traced = trace(self.module, self.inputs, self.fake_mode)
            if fake_mode_of(self.traced.graph) is None:
                raise Refusal("it holds no tensor")
            normalize(self.traced, options)
            # Decompositions tell torch of more sizes that must be equal.
            merge_equal_sizes(self.fake_mode)
        except Untraceable as found:
            reason = f"left to Inductor as it is, because {found}"
            return Remark("graph", False, reason, source=source_of(found.node))
        except Refusal as refusal:
            return Remark("graph", False, f"left to Inductor as it is: {refusal}")
        except Exception as error:
            return failure("graph", error)
        return self.traced.graph

    def install(self, graph: Graph) -> None:
        retrace.install(graph, self.traced, self.module, self.inputs)
