"""What every backend of ours does with a frame, and then with its graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import _interrupts, _progress, _quirks, cache, codegen, report
from ._torch import compiler, frames, inner_outputs, tracing
from ._torch.patches import install
from ._torch.patches.data_dependent_sizes import data_dependent_sizes
from ._torch.patches.frame_hook import set_frame_hook
from .frontend import quantised
from .frontend.capture import Capture
from .frontend.dynamic_scalars import ScalarTracker
from .frontend.randomness import dropout_calls
from .options import Options
from .report.record import GraphBreak
from .rewrite.remarks import Refusal, Remark, failure
from .runner import Runner

_OBJECTS_PER_COLLECTION = 200_000

# For each frame that is being compiled, the steps that have failed, and are now left out.
_failed_passes: MutableMapping[object, dict[str, Remark]] = weakref.WeakKeyDictionary()


def attend_frames(
    backend: Any,
    options: Options | None,
    scalars: ScalarTracker | None = None,
    shelf: cache.Shelf | None = None,
) -> None:
    """Announce the backend's long compiles and, given its options, use stored graphs for it."""
    install("backend")
    hook = functools.partial(_compile_frame, options=options, scalars=scalars, shelf=shelf)
    set_frame_hook(backend, hook)


def _compile_frame(
    frame: frames.Frame,
    options: Options | None,
    scalars: ScalarTracker | None,
    shelf: cache.Shelf | None,
) -> Any:
    install("trace")
    if frame.may_run_eagerly and (layer := quantised.untraceable_layer(frame.locals.values())):
        reason = f"{frame.subject} has a quantised {layer}, which torch cannot trace"
        way_out = 'Load the model unquantised, and pass freeze=True with precision="int8".'
        report.note_break(GraphBreak(reason, way_out, source=None, skips_function=True))
        return frame.run_eagerly()
    task = f"compiling {frame.subject}"
    with _interrupts.watching(), _progress.announcing(task, "tracing"), _collecting_seldom():
        stored_as = options if options is not None and options.codegen == "auto" else None
        # A stored graph has no remarks.
        return cache.capture(frame, stored_as, scalars, shelf, may_load=not report.is_recorded())


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A trace makes millions of objects, and each full collection walks every imported library."""
    first, *rest = gc.get_threshold()
    gc.set_threshold(first and max(first, _OBJECTS_PER_COLLECTION), *rest)
    try:
        yield
    finally:
        gc.set_threshold(first, *rest)


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], options: Options, generate: Any = None
) -> Callable[..., Any]:
    """Capture, rewrite, generate code, and tell whoever listens.

    ``generate`` stands in for the code generator that the options name.
    """
    compiler.inductor_settings(options.mode, options.inductor)
    _check_cpu_options(module, options)
    options = codegen.usable(_with_usable_padding(options), inputs)
    failed = _failed_passes.setdefault(compiler.current_compile(), {})
    if "inductor" in failed:
        options = dataclasses.replace(options, codegen="aten")
    inputs, on_weights = quantised.unwrap_int8_weights(module, inputs, options)
    capture = Capture(module, inputs)
    rewrite = codegen.Rewrite(capture, options, failed)
    behind = inner_outputs.outputs_behind(module)
    if options.precision != "full" or dropout_calls(module):
        frames.never_run_eagerly()
    frames.guard_hooks(has_backward=torch.is_grad_enabled())
    can_be_stored = frames.calls_only_known_ops(module)
    _progress.step("rewriting the graph")

    with data_dependent_sizes(capture.fake_mode):
        try:
            generate = generate or codegen.CODEGENS[options.codegen]
            compiled = generate(module, inputs, options, rewrite)
        except Exception as error:
            rewritten = rewrite.result
            if not (rewritten and rewritten.steps) or isinstance(
                error, compiler.AnyRestart | Refusal
            ):
                raise
            # Most of what Inductor cannot do, it cannot do with a data-dependent size.
            sized = [name for name in ("sharing", "padding") if name in rewritten.steps]
            # A low precision needs its pass, so the last resort is to do without Inductor.
            others = [n for n in rewritten.steps if n != "linear" or options.precision == "full"]
            if "inductor" in failed:
                raise
            for name in sized[:1] or others or ["inductor"]:
                failed[name] = failure(name, error, "Inductor could not compile its result: ")
            raise compiler.Retrace from None
        if report.is_wanted():
            found = rewrite()
            earlier = [remark for remark in failed.values() if remark not in found.remarks]
            remarks = [*on_weights, *found.remarks, *earlier, *rewrite.choices]
            graph = report.GraphReport(found.before, found.reported_steps, remarks)
            report.publish(graph, module, capture.traced, list(capture.inputs.values()), options)
    for action in _quirks.after_compile:
        action()
    _interrupts.raise_if_interrupted()
    can_be_stored = can_be_stored and not (failed or rewrite.new_failures)
    can_be_stored = can_be_stored and isinstance(compiled, Runner)
    # Without a rewrite, these are eager's own ops, which autograd sees.
    if behind and (options.codegen != "aten" or rewrite().steps):
        compiled = inner_outputs.RefusingPartialGradients(compiled, behind)
    frames.note_graph(
        compiled if can_be_stored else None,
        is_pure=not tracing.changes_python_state(),
        is_packed=rewrite.result is not None and rewrite.result.is_packed,
    )
    return compiled


def _check_cpu_options(module: GraphModule, options: Options) -> None:
    asked, device = f'precision="{options.precision}"', codegen.other_device(module)
    if options.precision == "full":
        if options.freeze and device == "cuda":
            message = "ragged_compile: freeze=True is for the CPU, and changes nothing on cuda."
            warnings.warn(message, stacklevel=3)
        return
    if codegen.needs_gradients(module):
        raise ValueError(
            f"{asked} is for inference, but this call needs gradients. Make it under "
            "torch.no_grad() or torch.inference_mode()."
        )
    if device:
        raise ValueError(f"{asked} is for the CPU, but this call has a tensor on {device}.")


def _with_usable_padding(options: Options) -> Options:
    if options.padding != "ignore" or compiler.is_whole_program():
        return options
    warnings.warn(
        'ragged_compile: padding="ignore" needs fullgraph=True and a graph that is not split, '
        "since a graph's outputs may otherwise feed the next graph. Outputs stay exact, so their "
        "padding is computed. Pass fullgraph=True, or use ragged_compile.compile.",
        stacklevel=3,
    )
    return dataclasses.replace(options, padding="exact")
