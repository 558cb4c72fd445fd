"""What torch 2.11 and 2.12 lack. Each stand-in is used only where torch has none of its own."""

from __future__ import annotations

import contextvars
import copyreg
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.source import DefaultsSource
from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses import FakeTensorMode
from torch.fx import Graph

ISOLATES_RECOMPILES = "isolate_recompiles" in inspect.signature(eval_frame._optimize).parameters
# The keywords for ``torch.compile`` that give a model its own recompile limit, if there are any.
ISOLATION: dict[str, Any] = {"isolate_recompiles": True} if ISOLATES_RECOMPILES else {}

_setting: Any = torch._dynamo.config._config["specialize_float"]  # type: ignore[attr-defined]
SETTINGS_ARE_PER_THREAD = isinstance(_setting.user_override, contextvars.ContextVar)

# The attribute that names a tensor's sizes which Dynamo should not take for constants.
VARYING_DIMS = f"_dynamo_{'propagated' if torch.__version__ >= '2.13' else 'weak'}_dynamic_indices"

# Older versions take a graph pass's class, and its key, for a pass over the scheduler's nodes.
SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", CustomGraphPass)


def chained(own: Any, ours: CustomGraphPass) -> Any:
    """The value of an Inductor hook that runs the user's passes, if any, and then ours."""
    if hasattr(custom_graph_pass, "get_custom_graph_passes"):
        return [*custom_graph_pass.get_custom_graph_passes(own), ours]
    if own is None:
        return ours
    chain = _Chain(own, ours)
    # Inductor does not cache a graph under a bare callable, which has no key.
    return chain if isinstance(own, CustomGraphPass) and own.uuid() else chain.__call__


class _Chain(CustomGraphPass):
    def __init__(self, *passes: Any) -> None:
        self.passes = passes

    def __call__(self, graph: Graph) -> None:
        for run in self.passes:
            run(graph)

    def uuid(self) -> Any:
        return tuple(run.uuid() for run in self.passes)


def all_graphs(code: types.CodeType) -> list[Any]:
    """The entries of Dynamo's list for a function, over all backends."""
    return eval_frame._debug_get_cache_entry_list(code)


def earlier_graphs_now(arguments: Mapping[str, Any]) -> list[Any]:
    """The entries that a call could use, as they are now and not as they were at its lookup."""
    if not ISOLATES_RECOMPILES:
        return all_graphs(arguments["code"])
    region = torch._C._dynamo.eval_frame.get_eval_frame_isolate_recompiles_id()
    return eval_frame._get_cache_entries_for_region(arguments["code"], region)


def earlier_graphs(arguments: Mapping[str, Any]) -> Any:
    """Among the arguments with which Dynamo traces a frame, the graphs that it already has."""
    return arguments["cache_entries" if ISOLATES_RECOMPILES else "cache_entry"]


def graphs_tried(arguments: Mapping[str, Any]) -> list[Any]:
    """Those whose guards have just refused the call."""
    if ISOLATES_RECOMPILES:
        return arguments["cache_entries_for_reasons"]
    return all_graphs(arguments["code"])


def read_source(output: Any, source: Any) -> Any:
    """The object that Dynamo reaches this way, in the call that it is tracing."""
    return source.get_value({"G": output.root_tx.f_globals, "L": output.root_tx.f_locals}, {}, {})


def mend_old_faults() -> None:
    _outlive_threads()
    _allow_logging_functions()
    _trace_encoder_layers()
    # Torch 2.11 pickles more of its fields than its constructor takes.
    copyreg.pickle(DefaultsSource, lambda at: (DefaultsSource, (at.base, at.idx_key, at.is_kw)))


def _outlive_threads() -> None:
    """With no GPU, torch 2.11 for CUDA keeps a pointer into the first thread that traces.

    Any trace crashes once that thread has ended, so the main thread goes first.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not ISOLATES_RECOMPILES and is_main and not torch.cuda.device_count():
        with FakeTensorMode():
            pass


def _allow_logging_functions() -> None:
    """Torch 2.11 logs a traceback with each graph, unless its settings can be written as JSON."""
    describe = dynamo_utils._get_dynamo_config_for_logging
    if not ISOLATES_RECOMPILES:
        without = torch._dynamo.config.patch(ignore_logging_functions=set())
        dynamo_utils._get_dynamo_config_for_logging = without(describe)


def _trace_encoder_layers() -> None:
    """Torch 2.11 breaks the graph at the fused op of `nn.TransformerEncoderLayer`."""
    op = torch.ops.aten._transformer_encoder_layer_fwd.default
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        op.py_impl(torch.DispatchKey.Meta)(lambda source, *_, **__: source.new_empty(source.shape))


def run_body(function: Any, kinds: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run one of torch's Python functions past its own look for ``__torch_function__``."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, kinds, args, kwargs)
    return _without_overrides(function)(*args, **kwargs)


@functools.cache
def _without_overrides(function: Any) -> Callable[..., Any]:
    def has_none(*_: object) -> bool:
        return False

    checks = {f"has_torch_function{kind}": has_none for kind in ("", "_unary", "_variadic")}
    # The functions of `torch.nn.init` reach the checks through the module.
    overrides = types.SimpleNamespace(**vars(torch.overrides) | checks)
    names = function.__globals__ | checks | {"torch": _TorchWith(overrides)}
    # One such as `max_pool1d` chooses between two others, which name it as their owner.
    cells = tuple(
        types.CellType(_without_overrides(cell.cell_contents))
        if inspect.isfunction(cell.cell_contents) and cell.cell_contents is not function
        else cell
        for cell in function.__closure__ or ()
    )
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@dataclasses.dataclass
class _TorchWith:
    overrides: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)
