"""The three functions of ``generate`` that are compiled: a layer, a step and the encoder."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule

from ragged_compile import codegen
from ragged_compile._torch import compiler, frames
from ragged_compile._torch.settings import CallSettings
from ragged_compile.compiling import attend_frames, compile_graph
from ragged_compile.frontend.dynamic_scalars import ScalarTracker
from ragged_compile.ops.layer_marks import REPEAT
from ragged_compile.options import Options
from ragged_compile.rewrite import Refusal
from ragged_compile.runner import linking

from ..graphs import Graphs
from ..layers import NUMBER
from .layer import run_encoder, run_layer
from .step import run_step

# Kinds of layer, times one sequence or more, a mask or none, each dtype and each adapter.
MOST_GRAPHS = 48
# The guards have already checked every size.
_INDUCTOR = {"size_asserts": False}
# A step's norms and additions are over before another thread could wake and take a share.
_INDUCTOR_FOR_STEPS = {**_INDUCTOR, "cpp.min_chunk_size": 16384}


class _Whole(Graphs):
    """A layer's head counts and scales stay constant, but not its number, which differs."""

    most, symbolic = MOST_GRAPHS, NUMBER

    def __init__(
        self, function: Callable[..., Any], options: Options, inductor: Any = None
    ) -> None:
        # A layer's outputs feed the next layer, so every position of them counts.
        super().__init__(function, dataclasses.replace(options, padding="exact"))
        self.inductor: Mapping[str, Any] = inductor or _INDUCTOR
        self.is_one_layer = function is not run_encoder

    def generate(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        # Among the options, these settings would select Inductor.
        with compiler.inductor_defaults(self.inductor):
            return compile_graph(module, inputs, self.options)

    def compile(self) -> Callable[..., Any]:
        scalars = ScalarTracker(floats_only=True)

        def ragged(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            scalars.restart_if_varying()
            return self.generate(module, inputs)

        ragged.backend_ctx_ctor = CallSettings  # type: ignore[attr-defined]
        attend_frames(ragged, self.options, scalars, self)
        return compiler.optimize(
            self.function, ragged, fullgraph=True, dynamic=True, isolated=False
        )


class _Step(_Whole):
    def generate(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        frame = frames.current()
        assert frame is not None
        frame.locals["step"].check_trace()
        repeats = len(module.graph.find_nodes(op="call_function", target=REPEAT))

        def as_program(*given: Any) -> Callable[..., Any]:
            if codegen.needs_gradients(module):
                raise Refusal("the graph needs gradients")
            runner = codegen.only_runner(module, rewrite := given[-1], at_any_speed=True)
            linking.check_marks(rewrite().graph, repeats)
            return runner

        # A step has no padded rows, and no pass can see past the marks.
        skipped = (*self.options.skip_passes, "padding", "sharing")
        options = dataclasses.replace(self.options, skip_passes=skipped)
        return compile_graph(module, inputs, options, as_program)


class Compiled(NamedTuple):
    """Apart, so that each has a recompile limit of its own."""

    prefill_layer: Graphs
    decode_layer: Graphs  # for a step that cannot be one program
    step: Graphs
    encoder: Graphs

    @classmethod
    def of(cls, options: Options) -> Compiled:
        return cls(
            _Whole(run_layer, options),
            _Whole(run_layer, options, _INDUCTOR_FOR_STEPS),
            _Step(run_step, options),
            _Whole(run_encoder, options),
        )
