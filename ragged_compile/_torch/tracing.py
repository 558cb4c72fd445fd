"""The private parts of Dynamo that say what a trace has done, and that give a function room."""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.source import (
    AttrSource,
    GenericAttrSource,
    NNModuleSource,
    is_from_global_source,
)
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.fx import GraphModule

from .frames import NotStorable, calls_only_known_ops
from .versions import read_source

CompileError = TorchDynamoException
TooManyGraphs = torch._dynamo.exc.FailOnRecompileLimitHit

_OWN_MODULES = ("torch", "_operator", "math", "builtins")


def is_being_traced() -> bool:
    """Whether Dynamo, export or TorchScript is recording this call."""
    compiler = torch.compiler
    return compiler.is_dynamo_compiling() or compiler.is_exporting() or torch.jit.is_tracing()


def without_function_mode() -> Any:
    """A context without the innermost `TorchFunctionMode`, which Dynamo would otherwise trace."""
    return torch.overrides._pop_mode_temporarily()


def with_own_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy on a new code object, which is where Dynamo keeps graphs and counts them.

    ``isolate_recompiles`` alone still shares one total between models, the dead ones included.
    """
    return types.FunctionType(function.__code__.replace(), function.__globals__)


@contextmanager
def with_room(graphs: int, symbolic: str | None, is_one_layer: bool) -> Iterator[None]:
    """With ``symbolic``, the ints of a module stay constants unless they have that name."""
    config: Any = torch._dynamo.config
    changes: dict[str, Any] = {"recompile_limit": max(graphs, config.recompile_limit)}
    # The cache of fake results pays only where the same ops come again.
    changes |= {"fake_tensor_cache_enabled": False} if is_one_layer else {}
    sources = [torch.compiler.config.dynamic_sources]
    if symbolic is not None:
        changes["allow_unspec_int_on_nn_module"] = False
        sources.append(rf".*\.{symbolic}$")
    listed = ",".join(filter(None, sources))
    with torch.compiler.config.patch(dynamic_sources=listed), config.patch(changes):  # type: ignore[attr-defined]
        yield


def _output() -> Any:
    return InstructionTranslator.current_tx().output


def traced_code() -> list[types.CodeType]:
    return _output().tracing_context.traced_code


def changes_python_state(apart_from: tuple[type, ...] = ()) -> bool:
    """Whether the function being compiled changes an object that it did not make itself."""
    effects = _output().side_effects

    def is_harmless(variable: Any) -> bool:
        if isinstance(variable.mutation_type, (AttributeMutationNew, ValueMutationNew)):
            return True
        if isinstance(getattr(variable, "value", None), apart_from):
            return True
        # A global that is set and then put back, as by a context manager.
        stored = effects.store_attr_mutations.get(variable)
        if not stored or variable.source is None or not is_from_global_source(variable.source):
            return False
        before = getattr(getattr(variable, "value", None), "__dict__", {})
        return all(
            name in before
            and last.is_python_constant()
            and last.as_python_constant() is before[name]
            for name, last in stored.items()
        )

    return not all(map(is_harmless, effects._get_modified_vars()))


def constants_assigned(name: str) -> Iterator[tuple[Any, Any]]:
    """Each object on which the function sets this attribute to a constant, and that constant."""
    for variable, stored in _output().side_effects.store_attr_mutations.items():
        if name in stored and stored[name].is_python_constant():
            yield getattr(variable, "value", None), stored[name].as_python_constant()


def owners_asked_for(names: Sequence[str]) -> Iterator[Any]:
    """The objects on the value of whose attribute, of one of these names, the trace depends."""
    output = _output()
    shape_env, graph = output.shape_env, output.graph
    used = {symbol for guard in shape_env.guards for symbol in guard.expr.free_symbols}
    for node in graph.find_nodes(op="placeholder"):
        if node.users and isinstance(number := node.meta.get("example_value"), torch.SymInt):
            used |= number.node._expr.free_symbols
    sources = [x for symbol in used for x in shape_env.var_to_sources.get(symbol, ())]
    sources += [g.originating_source for g in output.guards if g.create_fn_name() != "TYPE_MATCH"]
    for source in sources:
        while isinstance(source, NNModuleSource):
            source = source.base
        if isinstance(source, AttrSource | GenericAttrSource) and source.member in names:
            yield read_source(output, source.base)


def strings_read() -> Iterator[str]:
    """Those on whose value the trace depends."""
    output = _output()
    for guard in output.guards:
        is_constant = guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH")
        if is_constant and type(value := read_source(output, guard.originating_source)) is str:
            yield value


def known_of_sizes() -> tuple[list[str], list[str]]:
    """The conditions that the trace has put on its symbols, and their ranges."""
    shape_env = _output().shape_env
    ranges = sorted(f"{symbol} {bounds}" for symbol, bounds in shape_env.var_to_range.items())
    return [str(guard.expr) for guard in shape_env.guards], ranges


def describe_graph(module: GraphModule, inputs: Sequence[Any]) -> object:
    """All that decides what one of Dynamo's graphs computes. Raises `NotStorable`."""
    described, storages = [], []
    for node in module.graph.nodes:
        home = str(getattr(node.target, "__module__", "torch")).partition(".")[0]
        if node.op in ("get_attr", "call_module") or home not in _OWN_MODULES:
            raise NotStorable(f"it holds {node.target}, which is not one of torch's functions")
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and node.op == "placeholder":
            storages.append(example.untyped_storage()._cdata)
            layout = example.shape, example.stride(), example.storage_offset(), example.dtype
            example = layout, example.device, example.requires_grad, storages.index(storages[-1])
        described.append(repr(example) if node.op == "placeholder" else None)
    if not calls_only_known_ops(module):
        raise NotStorable("it calls an op of another library")
    kinds = [type(given).__name__ for given in inputs]
    return module.graph.python_code("self").src, described, kinds


def cause_of(error: Exception) -> str:
    """Dynamo's long message ends with the error that the model's code raised, and with its line."""
    message = str(error).strip()
    error = getattr(error, "inner_exception", error)
    inner = re.search(r"(?:raised exception|\): got) (\w+\(.*)", message)
    cause = inner[1] if inner else str(error).strip().partition("\n")[0] or type(error).__name__
    frames = re.findall(r'File ".*?([^/]+/[^/]+)", line (\d+)', message)
    place = ", at {}:{}".format(*frames[-1]) if frames else ""
    return f"{cause}{place}"
