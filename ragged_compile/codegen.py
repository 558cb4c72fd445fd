"""What runs a rewritten graph: one function for each value of the option ``codegen``."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import ops
from ._digest import source_digest
from ._interrupts import raise_if_interrupted
from ._torch import compiler
from ._torch.graphs import tensors_in
from ._torch.kernels import may_have_tangents
from ._torch.patches.captured_sizes import has_captured_sizes
from .frontend import inductor_limits
from .frontend.capture import Capture
from .frontend.randomness import seed_dropout
from .kernels.recipes import INSTALL_ADVICE
from .ops import support
from .options import Options
from .pipeline import Rewritten, rewrite_graph
from .rewrite.effects import is_random
from .rewrite.remarks import Refusal, Remark, failure
from .runner import Runner, cost, lowering, native

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Rewrite:
    """Runs the passes on one of Dynamo's graphs: once, and only if their result is asked for."""

    def __init__(self, capture: Capture, options: Options, failed: dict[str, Remark]) -> None:
        self.capture, self.options = capture, options
        self.failed = failed  # the steps that failed in an earlier trace of the frame
        self.result: Rewritten | None = None  # stays None when a cache has the compiled graph
        self.choices: list[Remark] = []  # what "auto" chose, and why
        self._is_installed = False

    def __call__(self) -> Rewritten:
        if self.result is None:
            seed_dropout(self.capture.module)
            traced = self.failed.get("graph") or self.capture.trace(self.options)
            if isinstance(traced, Remark):
                self.result = Rewritten(remarks=[traced])
            else:
                self.result = rewrite_graph(traced, self.options, self.failed)
        return self.result

    @property
    def new_failures(self) -> dict[str, Remark]:
        remarks = self.result.remarks if self.result else ()
        return {r.pass_name: r for r in remarks if r.is_failure and r.pass_name not in self.failed}

    def install(self) -> bool:
        """Put the result in Dynamo's module, if a pass changed anything.

        Also if it is random, so that every code generator leaves out the same unread draws.
        """
        found = self()
        is_wanted = found.graph is not None and (
            found.steps or any(map(is_random, found.graph.nodes))
        )
        if is_wanted and found.graph is not None and not self._is_installed:
            self.capture.install(found.graph)
            self._is_installed = True
        return bool(found.steps)


def _with_inductor(
    module: GraphModule, inputs: Sequence[Any], options: Options, rewrite: Rewrite
) -> Callable[..., Any]:
    try:
        return _compile_with_inductor(module, inputs, options, rewrite)
    except Refusal as refusal:
        rewrite.choices[:] = [Remark("runner", False, f"{refusal.reason}, so it runs op by op")]
        return _op_by_op(module, inputs, options, rewrite)


def _compile_with_inductor(
    module: GraphModule, inputs: Sequence[Any], options: Options, rewrite: Rewrite
) -> Callable[..., Any]:
    inductor_limits.check_addresses(module)
    has_changed = writes_to_view = False

    def on_cache_miss() -> None:
        nonlocal has_changed, writes_to_view
        graph = rewrite().graph
        if failures := rewrite.new_failures:
            # Inductor would store this graph under the key of one in which nothing failed.
            rewrite.failed.update(failures)
            raise compiler.Retrace
        raise_if_interrupted()
        if graph is not None:
            inductor_limits.check_writes(graph, needs_gradients(module))
            writes_to_view = inductor_limits.writes_through_a_view(graph)
        if has_changed := rewrite.install():
            ops.start_build()

    settings = compiler.inductor_settings(options.mode, options.inductor)
    try:
        compiled, backward_failure = compiler.compile_with_inductor(
            module, inputs, settings, on_cache_miss, f"{cache_key(options)}{sorted(rewrite.failed)}"
        )
    except (RuntimeError, ValueError) as error:
        _refuse_bad_cpp(error)
        if not writes_to_view or isinstance(error, compiler.InductorError | compiler.AnyRestart):
            raise
        raise Refusal("torch cannot functionalize a write through a view") from None
    _refuse_bad_cpp(backward_failure)
    if backward_failure and (has_changed or has_captured_sizes(module)):
        raise backward_failure
    return compiled


def _refuse_bad_cpp(error: Exception | None) -> None:
    if (complaint := compiler.cpp_complaint(error)) is not None:
        reason = f"Inductor's C++ does not compile ({complaint})"
        message = f"ragged_compile runs a graph op by op, which is right but slower: {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        raise Refusal(reason) from None


def _op_by_op(
    module: GraphModule, inputs: Sequence[Any], options: Options, rewrite: Rewrite
) -> Callable[..., Any]:
    rewrite.install()
    return module.forward


def _automatic(
    module: GraphModule, inputs: Sequence[Any], options: Options, rewrite: Rewrite
) -> Callable[..., Any]:
    try:
        _check_runnable(module, rewrite)
        compiled, reason = _with_runner(rewrite)
    except Refusal as refusal:
        options = usable(dataclasses.replace(options, codegen="inductor"), inputs)
        chosen = "under Inductor" if options.codegen == "inductor" else "op by op in Python"
        rewrite.choices.append(Remark("runner", False, f"{refusal.reason}, so it runs {chosen}"))
        return CODEGENS[options.codegen](module, inputs, options, rewrite)
    rewrite.choices.append(Remark("runner", True, f"runs the graph, since {reason}"))
    return compiled


def only_runner(module: GraphModule, rewrite: Rewrite, *, at_any_speed: bool) -> Runner:
    """For a graph that is of use only as a program. Raises `Refusal`."""
    _check_runnable(module, rewrite)
    compiled, _ = _with_runner(rewrite, has_choice=not at_any_speed)
    if not isinstance(compiled, Runner):
        raise Refusal("the graph holds a tensor of its own")
    rewrite.choices.append(Remark("runner", True, "runs the graph as one program"))
    return compiled


def _check_runnable(module: GraphModule, rewrite: Rewrite) -> None:
    """What shows without the passes, which a hit in Inductor's cache can then skip."""
    for given in tensors_in(list(rewrite.capture.inputs.values())):
        if type(given) not in _PLAIN_TENSORS:
            raise Refusal(f"an input is a {type(given).__name__}")
    if may_have_tangents():
        raise Refusal("the graph is differentiated in forward mode")
    if device := other_device(module):
        raise Refusal(f"the graph has a tensor on {device}")


def _values(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return tensors_in([node.meta.get("example_value") for node in nodes])


def other_device(module: GraphModule) -> str | None:
    """The type of any device in Dynamo's graph, other than the CPU."""
    return next((t.device.type for t in _values(module.graph.nodes) if not t.is_cpu), None)


def needs_gradients(module: GraphModule) -> bool:
    computed = _values(node for node in module.graph.nodes if node.op.startswith("call"))
    return torch.is_grad_enabled() and any(value.requires_grad for value in computed)


def _with_runner(rewrite: Rewrite, has_choice: bool = True) -> tuple[Callable[..., Any], str]:
    ops.start_build()
    has_backward = needs_gradients(rewrite.capture.module)
    graph = rewrite().graph
    if graph is None:
        raise Refusal("the graph could not be traced")
    try:
        prepared = lowering.prepare(graph, has_backward)
        estimate = cost.estimate(prepared, has_backward)
        reason = f"it is estimated at {estimate.runner / estimate.inductor:.2f}x Inductor's time"
        if has_choice and not (estimate.favours_runner and native.is_built()):
            if compiler.has_cpp_compiler():
                raise Refusal("it is not built" if estimate.favours_runner else reason)
            reason = "there is no C++ compiler for Inductor"
        program = lowering.encode(prepared, rewrite.capture.traced, has_backward)
        runner = Runner(program._replace(merges=rewrite.options.merge and not has_backward))
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"it {failure('runner', error).message}") from None
    held = [given for node, given in rewrite.capture.inputs.items() if node.op == "get_attr"]
    return (lambda *inputs: runner(*inputs, *held)) if held else runner, reason


CODEGENS = {"auto": _automatic, "inductor": _with_inductor, "aten": _op_by_op}


def cache_key(options: Options) -> str:
    """Everything of ours that decides a graph. Torch adds its own version and settings."""
    ours = dataclasses.replace(options, inductor={})
    devices = torch.backends.cpu.get_cpu_capability(), support.is_cuda_on()
    return f"ragged:{source_digest()}:{ours}:{devices}"


def usable(options: Options, inputs: Sequence[Any]) -> Options:
    """Inductor needs a C++ compiler for any graph on the CPU."""
    if options.codegen == "auto" and not options.may_use_runner:
        options = dataclasses.replace(options, codegen="inductor")
    on_cpu = all(given.is_cpu for given in inputs if isinstance(given, torch.Tensor))
    if options.codegen != "inductor" or not on_cpu or compiler.has_cpp_compiler():
        return options
    _warn_of_no_compiler()
    return dataclasses.replace(options, codegen="aten")


@functools.cache
def _warn_of_no_compiler() -> None:
    # Unless they were built earlier, the kernels give the same advice themselves.
    if ops.kernels_available():
        warnings.warn(
            "ragged_compile runs its graphs without Inductor, which is right but slower, because "
            f"no C++ compiler was found. {INSTALL_ADVICE}",
            RuntimeWarning,
            stacklevel=2,
        )
