"""Driving Dynamo and Inductor."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.exc import RestartAnalysis, TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.exc import CppCompileError
from torch._inductor.exc import InductorError as InductorError
from torch.fx import Graph, GraphModule

from .graphs import current_autocast
from .patches import install
from .versions import ISOLATION, chained

AnyRestart = RestartAnalysis
# The one restart that a backend may ask for.
Retrace = TensorifyScalarRestartAnalysis


def optimize(
    model: Any, backend: Any, *, fullgraph: bool, dynamic: bool | None, isolated: bool
) -> Any:
    """``torch.compile``, but honouring the backend's ``backend_ctx_ctor``."""
    isolation = ISOLATION if isolated else {}
    return torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic, **isolation)(model)


def without_total_limit() -> AbstractContextManager[Any]:
    """Dynamo also limits the graphs of one function over all backends, isolated ones included."""
    return torch._dynamo.config.patch(accumulated_recompile_limit=sys.maxsize)


def uncompiled(model: Any) -> Any:
    if isinstance(model, torch._dynamo.OptimizedModule):
        return model._orig_mod
    return torch._dynamo.eval_frame.innermost_fn(model)


def is_whole_program() -> bool:
    """Whether the outputs of the graph being compiled go to the caller, not to another graph."""
    split_for_ddp = TracingContext.get().ddp_optimizer_ctx is not None
    return InstructionTranslator.current_tx().one_graph and not split_for_ddp


def current_compile() -> object:
    """Stays the same object when the frame is traced again, as after a `Retrace`."""
    return CompileContext.get()


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


def cpp_complaint(error: Exception | None) -> str | None:
    """The C++ compiler's first error, if that is why Inductor failed."""
    cause = getattr(error, "inner_exception", error)
    if not isinstance(cause, CppCompileError):
        return None
    found = re.search(r"error: (.*)", str(cause))
    return found[1] if found else "the compiler gave no reason"


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return torch._TorchCompileInductorWrapper(mode, dict(options), None).config
    except RuntimeError as error:
        raise ValueError(f"In the option inductor: {error}") from None


def inductor_defaults(settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Settings for whatever goes to Inductor meanwhile. The user's options override them."""
    return inductor_config.patch(dict(settings))


class _Hook(CustomGraphPass):
    def __init__(self, module: GraphModule | None, rewrite: Callable[[], None], key: str) -> None:
        self.module, self.rewrite, self.key = module, rewrite, key

    def __call__(self, graph: Graph) -> None:
        # Inductor also calls this on the body of each higher-order op.
        if self.module is not None and graph is self.module.graph:
            self.rewrite()

    def uuid(self) -> str:
        return self.key

    def __deepcopy__(self, memo: object) -> _Hook:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Inductor pickles its config. The hook has done its work by then.
        return _Hook, (None, None, self.key)


def compile_with_inductor(
    module: GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    rewrite: Callable[[], None],
    key: str,
) -> tuple[Any, Exception | None]:
    """Compile, calling ``rewrite`` first unless the cache has this graph under ``key``.

    Also returns the backward graph's failure, which torch would put off until that graph is called.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    from .patches.fusion import safe_fusion
    from .patches.lowering import safe_lowering

    failures: list[Exception] = []

    def lower(*args: Any, **keywords: Any) -> Any:
        # A backward graph that reuses the saved tensors' memory cannot run twice.
        if metadata := getattr(TracingContext.try_get(), "fw_metadata", None):
            metadata.bw_donated_idxs = []
        try:
            return compile_fx_inner(*args, **keywords)
        except Exception as error:
            failures.append(error)
            raise

    install("Inductor")
    install("scatters")
    own = settings.get("pre_grad_custom_pass", inductor_config.pre_grad_custom_pass)
    # With random numbers of its own, Inductor would not repeat what the runner drew.
    patches = {
        "fallback_random": True,
        **settings,
        **safe_fusion(settings),
        **safe_lowering(settings),
    }
    hook = _Hook(module, rewrite, key)
    patches["pre_grad_custom_pass"] = chained(own, hook)
    # The tag reaches the caches further down, whose graphs name our ops but not their code.
    # Before torch 2.13, their own keys lack the autocast dtype and the number of threads.
    tag = f"{torch.compiler.config.cache_key_tag}{key}{current_autocast()}{torch.get_num_threads()}"
    with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
        compiled = compile_fx(module, inputs, lower, config_patches=patches)
    # Torch 2.11 keeps the settings for as long as the graph, and the hook leads to the weights.
    hook.module = None
    del hook.rewrite
    return compiled, next(iter(failures), None)
