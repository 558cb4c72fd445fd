"""What Dynamo makes of a frame, taken out of one process and put into another.

That is new bytecode, which calls the compiled graph, and the guards. A guard names a place and a
kind of check. What it expects there is read from the live objects when the guards are built, so
whoever installs a `Trace` must first make sure that those objects are what they were.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import marshal
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.fx.experimental._config as shape_config
from torch._dynamo import convert_frame
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.cache_size import exceeds_recompile_limit
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.source import AttrSource, GlobalSource, get_global_source_name
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import (
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
    GuardedCode,
    wrap_guarded_code,
)
from torch._dynamo.utils import (
    CleanupHook,
    CleanupManager,
    ExactWeakKeyDictionary,
    counters,
    orig_code_map,
)
from torch._dynamo.variables.torch import constant_fold_functions
from torch._guards import ChainedSource, Source
from torch._guards import Guard as DynamoGuard
from torch._guards import GuardsSet as DynamoGuards
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, _ShapeGuardsHelper

from .versions import earlier_graphs

# Dynamo names what it adds to a frame's globals by a counter or an address, which another process
# may use for something else.
_BUILTINS, _GRAPH, _MODULE = "__stored_builtins", "__stored_graph", "__stored_module_"
_GLOBAL_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")

_dynamo_config: Any = torch._dynamo.config


class NotStorable(Exception):
    """Another process could not tell whether this graph holds for it."""


class Guard(NamedTuple):
    kind: str  # such as "TYPE_MATCH"
    source: Source
    keywords: tuple[tuple[str, Any], ...] = ()
    is_global: bool = False  # whether it reaches anything through the frame's globals


def in_newest_form(guard: Guard) -> Guard:
    """Torch 2.11 puts the attribute of ``HASATTR`` in the source, and has a keyword for "not"."""
    keywords = {name: given for name, given in guard.keywords if name != "invert"}
    if guard.kind == "HASATTR" and not keywords:
        place: Any = guard.source
        attribute = getattr(place, "member", "__code__")
        return guard._replace(source=place.base, keywords=(("attr", attribute),))
    return guard._replace(keywords=tuple(keywords.items()))


class Trace(NamedTuple):
    bytecode: bytes
    constants: dict[int, Any]  # those that Dynamo added to it, which marshal may not take
    modules: dict[str, str]  # the globals that the bytecode and the guards expect
    guards: list[Guard]
    ordered: list[Source]  # the dicts whose order of keys is guarded
    layouts: dict[Source, Any]  # each tensor's "size" and "stride", with None for a symbol
    size_conditions: list[str]


class Built(NamedTuple):
    """What a graph's guards were built from, whether it was traced or loaded."""

    guards: list[DynamoGuard]
    ordered: list[Source]
    layouts: dict[Source, Any]
    size_conditions: list[str]
    builtins: str  # the global that holds them
    words: frozenset[str]  # the traced functions' names, and the names and strings in them
    is_whole: bool = True  # whether no graph break follows
    can_be_rebuilt: bool = True


_current: ContextVar[Frame | None] = ContextVar("frame", default=None)
_never_eager = ExactWeakKeyDictionary()  # by code


def current() -> Frame | None:
    return _current.get()


def note_graph(storable: Callable[..., Any] | None, **notes: bool) -> None:
    """For a backend to call with its result, or with None if that is not fit to be stored."""
    if (frame := _current.get()) is not None:
        frame.output, frame.storable = InstructionTranslator.current_tx().output, storable
        frame.notes = notes


def never_run_eagerly() -> None:
    """For a backend whose graph differs from eager by more than rounding, as dropout's masks do.

    Past the recompile limit, some calls of the function would give eager's results, and some ours.
    """
    if (frame := _current.get()) is not None:
        _never_eager[frame.code] = True


class Frame:
    """A call that none of Dynamo's graphs serves."""

    def __init__(self, trace: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._trace, self.arguments = trace, arguments
        self.code: CodeType = arguments["code"]
        self.locals: dict[str, Any] = arguments["locals"]
        self.globals: dict[str, Any] = arguments["globals"]
        self.output: Any = None  # Dynamo's record of the trace
        self.storable: Callable[..., Any] | None = None
        self.notes: dict[str, bool] = {}  # what is known of the graph
        self.inlined: list[CodeType] = []
        self.built: Built | None = None
        self._is_in_a_mode, self._state = _is_in_a_mode(), _global_state()

    @property
    def subject(self) -> str:
        """The model that the function runs, or else the function."""
        for given in self.locals.values():
            owner = given.__self__ if isinstance(given, MethodType) else given
            if isinstance(owner, torch.nn.Module):
                return type(owner).__name__
        return self.code.co_qualname

    @property
    def is_ordinary(self) -> bool:
        """Whether this is a whole function, with room for a graph, in no mode that changes ops."""
        arguments = self.arguments
        return not (
            self.code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
            or exceeds_recompile_limit(arguments["cache_size"], arguments["compile_id"])[0]
            or arguments.get("package") is not None
            or not self.may_be_stored
        )

    @property
    def may_be_stored(self) -> bool:
        return not (self._is_in_a_mode or torch.compiler.config.force_disable_caches)

    def settings(self) -> list[Any]:
        """The state of torch that a trace takes for granted, but for the number of threads."""
        switches = [
            (name, getattr(config, name))
            for config in (_dynamo_config, shape_config)
            for name, entry in config._config.items()
            if entry.value_type is bool and not getattr(entry, "deprecated", False)
        ]
        return [
            self._state,
            switches,
            torch.compiler.config.cache_key_tag,
            # These choose kernels, and with them the strides of results.
            (torch._C._get_flash_sdp_enabled(), torch._C._get_mkldnn_enabled()),
            self.arguments["one_graph"],
            [len(getattr(torch.nn.modules.module, f"_global_{name}")) for name in _GLOBAL_HOOKS],
        ]

    def trace(self) -> Any:
        """Let Dynamo do its work."""
        token, hooks = _current.set(self), self.arguments["hooks"]

        # Dynamo calls this last, and then clears what it has recorded.
        def keep(guards: DynamoGuards) -> None:
            if self.output is not None:
                self._keep(list(guards), self._is_in_a_mode or hooks.guard_filter_fn is not None)

        try:
            with _guard_settings(), _unseen_by_other_threads(), self._limit():
                watched = dataclasses.replace(hooks, guard_export_fn=keep)
                return self._trace(**{**self.arguments, "hooks": watched})
        finally:
            _current.reset(token)

    def _keep(self, guards: list[DynamoGuard], is_unusual: bool) -> None:
        output, concrete = self.output, dynamo_guards.convert_to_concrete_values
        context = output.tracing_context
        self.inlined = [*context.traced_code, *context.previously_inlined_functions]
        words = (
            w for code in self.inlined for w in (code.co_name, *code.co_consts, *code.co_names)
        )
        on_sizes = [guard for guard in guards if guard.create_fn_name() == "SHAPE_ENV"]
        self.built = Built(
            [DynamoGuard(guard.originating_source, guard.create_fn) for guard in guards],
            list(output.guard_on_key_order),
            {
                source: {part: concrete(layout[part]) for part in ("size", "stride")}
                for source, layout in output.input_source_to_sizes_strides.items()
            },
            [condition for guard in on_sizes for condition in guard.code_list or ()],
            output.name_of_builtins_dict_key_in_fglobals,
            frozenset(word for word in words if type(word) is str and word.isidentifier())
            | {code.co_qualname for code in self.inlined},
            not output.compile_subgraph_reason.graph_break,
            not (is_unusual or output.aotautograd_guards),
        )

    def _limit(self) -> AbstractContextManager[Any]:
        if self.code not in _never_eager:
            return contextlib.nullcontext()
        most = _dynamo_config.accumulated_recompile_limit
        return _dynamo_config.patch(recompile_limit=most, fail_on_recompile_limit_hit=True)

    @property
    def may_run_eagerly(self) -> bool:
        return not self.arguments["one_graph"]

    def run_eagerly(self) -> Any:
        """In place of `trace`, for this call and all that it calls. Other models share the code."""
        skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        return ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)

    def extract(self, result: Any) -> Trace:
        """From what `trace` returned. Raises `NotStorable`."""
        built, code = self.built, result.guarded_code.code
        if built is None or self.storable is None:
            raise NotStorable("the runner does not execute it")
        if not built.is_whole:
            raise NotStorable("a graph break follows it")
        if not built.can_be_rebuilt:
            raise NotStorable("it depends on which inputs share memory, or its guards are filtered")
        names, modules = self._name_globals(self.output)
        rename = functools.partial(_renamed, names=names)
        found: dict[Guard, None] = {}
        for guard in built.guards:
            kind, keywords = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
            builder = getattr(dynamo_guards.GuardBuilder, kind, None)
            if guard.inner_create_fn() is not builder or getattr(guard.create_fn, "args", None):
                raise NotStorable(f"it has a guard of the kind {kind}")
            # A tensor's value is that of its source.
            given = {
                n: rename(x) for n, x in keywords.items() if n not in ("value", "recompile_hint")
            }
            source = rename(guard.originating_source)
            sources = [source, *(x for x in given.values() if isinstance(x, Source))]
            is_global = any(get_global_source_name(x) is not None for x in sources)
            found[Guard(kind, source, tuple(given.items()), is_global)] = None
        if any(name in condition for name in names for condition in built.size_conditions):
            raise NotStorable("a condition on its sizes names an object by its address")
        renamed = tuple(names.get(name, name) for name in code.co_names)
        written = set(map(id, self.code.co_consts))
        added = {at: x for at, x in enumerate(code.co_consts) if id(x) not in written}
        own = tuple(None if at in added else x for at, x in enumerate(code.co_consts))
        return Trace(
            marshal.dumps(code.replace(co_consts=own, co_names=renamed)),
            added,
            modules,
            list(found),
            list(map(rename, built.ordered)),
            {rename(source): layout for source, layout in built.layouts.items()},
            built.size_conditions,
        )

    def _name_globals(self, output: Any) -> tuple[dict[str, str], dict[str, str]]:
        """New names for what Dynamo added to the globals, and the modules among all it added."""
        names = {output.name_of_builtins_dict_key_in_fglobals: _BUILTINS}
        modules = {alias: self.globals[alias] for alias in output.import_sources}
        for name in output.installed_globals - names.keys():
            added = self.globals.get(name)
            if name.startswith("__compiled_fn") and _GRAPH not in names.values():
                names[name] = _GRAPH
            elif isinstance(added, ModuleType):
                names[name] = _MODULE + added.__name__.replace(".", "_dot_")
                modules[names[name]] = added
            else:
                raise NotStorable(f"it holds on to a {type(added).__name__} of this process")
        for module in modules.values():
            if sys.modules.get(module.__name__) is not module:
                raise NotStorable(f"importing {module.__name__} gives another module")
        return names, {alias: module.__name__ for alias, module in modules.items()}

    def add_globals(self, trace: Trace) -> bool:
        """Import what the trace did. False if one of the names stands for something else."""
        added = {alias: importlib.import_module(name) for alias, name in trace.modules.items()}
        added[_BUILTINS] = self.arguments["builtins"]
        return all(self.globals.setdefault(name, x) is x for name, x in added.items())

    def install(self, trace: Trace, words: frozenset[str], compiled: Callable[..., Any]) -> Any:
        """In place of `trace`. Returns None if the guards, once built, refuse this call."""
        live = []
        for kind, source, keywords, _ in trace.guards:
            build = getattr(dynamo_guards.GuardBuilder, kind)
            build = functools.partial(build, **dict(keywords)) if keywords else build
            live.append(DynamoGuard(source, build))
        built = Built(live, trace.ordered, trace.layouts, trace.size_conditions, _BUILTINS, words)
        guards = self.build_guards(built, earlier_graphs(self.arguments))
        if not guards.check(self.locals):
            return None
        self.built = built
        name = f"{_GRAPH}_{uuid.uuid4().hex}"
        code = marshal.loads(trace.bytecode)
        code = code.replace(
            co_consts=tuple(trace.constants.get(at, x) for at, x in enumerate(code.co_consts)),
            co_names=tuple(name if found == _GRAPH else found for found in code.co_names),
            co_filename=self.code.co_filename,
            co_firstlineno=self.code.co_firstlineno,
        )
        untraced = torch._dynamo.disable(compiled)
        CleanupManager.instance[code] = [CleanupHook.create(self.globals, name, untraced)]
        orig_code_map[code] = self.code
        convert_frame.output_codes.add(code)
        counters["stats"]["unique_graphs"] += 1
        compile_id = self.arguments["compile_id"]
        label = f"Torch-Compiled Region: {compile_id}"
        return wrap_guarded_code(GuardedCode(code, guards, compile_id, label))

    def build_guards(self, built: Built, entries: Any = None) -> Any:
        guards = DynamoGuards()
        for guard in built.guards:
            guards.inner.add(DynamoGuard(guard.originating_source, guard.create_fn))
        state = OutputGraphGuardsState(
            local_scope=self.locals,
            global_scope=self.globals,
            torch_function_mode_stack=[],
            guard_on_key_order=set(built.ordered),
            input_source_to_sizes_strides=built.layouts,
            dual_level=-1,
            functorch_layers=[],
            current_device=None,
            global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
            _guards=guards,
            _aotautograd_guards=[],
            skip_guards_check=True,
            name_of_builtins_dict_key_in_fglobals=built.builtins,
        )
        conditions = _ShapeGuardsHelper(built.size_conditions)
        parts = dynamo_guards.ShapeCodeParts(conditions, conditions, None, True, [])
        with _guard_settings():
            return dynamo_guards.CheckFunctionManager(
                self.code, OutputGraphCommon(state), entries, shape_code_parts=parts
            ).guard_manager


def _global_state() -> object:
    """Dynamo changes some of it while it traces."""
    state = json.loads(str(torch._C._dynamo.guards.GlobalStateGuard().__getstate__()))
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return state | {"num_threads": None}, [each.raw_repr() for each in keys]


def _is_in_a_mode() -> bool:
    return bool(
        torch._C._len_torch_function_stack()
        or not torch._C._is_torch_function_enabled()
        or torch._C._functorch.get_dynamic_layer_stack_depth()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _guard_settings() -> AbstractContextManager[Any]:
    """By default Dynamo does not notice a hook that is added to a module that had none.

    And in C++, a test that two places hold one object is quicker to build and to run.
    """
    return _dynamo_config.patch(
        skip_nnmodule_hook_guards=False, use_lamba_guard_for_object_aliasing=False
    )


def guard_hooks(has_backward: bool) -> None:
    """For a backend to call. Dynamo has no guard on the hooks that serve every module.

    It has idle ones too: a table of flags is filled only together with its table of hooks.
    """
    frame = InstructionTranslator.current_tx()
    idle = ("_with_kwargs", *(() if has_backward else ("_backward_hooks", "_backward_pre_hooks")))
    guards = frame.output.guards
    on_hooks = [guard for guard in guards if guard.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT"]
    for guard in on_hooks:
        if guard.name.endswith(idle):
            guards.inner.discard(guard)
    for name in _GLOBAL_HOOKS if on_hooks else ():
        source = AttrSource(
            frame.import_source(torch.nn.modules.module.__name__), f"_global_{name}"
        )
        guards.add(source.make_guard(dynamo_guards.GuardBuilder.SEQUENCE_LENGTH))


@contextlib.contextmanager
def _unseen_by_other_threads() -> Iterator[None]:
    """Torch 2.13 makes ``is_compiling()`` true in every thread while it compiles.

    transformers then keeps all threads' hidden states in one list. Traced code still finds it true.
    """
    name = "_compile_session_context"
    with contextlib.ExitStack() as stack:
        if stock := getattr(torch.compiler, name, None):
            stack.callback(setattr, torch.compiler, name, stock)
            setattr(torch.compiler, name, contextlib.nullcontext)
        yield


def _renamed(source: Any, names: Mapping[str, str]) -> Any:
    if not isinstance(source, Source) or get_global_source_name(source) not in names:
        return source
    if not isinstance(source, ChainedSource):
        return GlobalSource(names[source.global_name])  # type: ignore[attr-defined]
    return with_parts(source, functools.partial(_renamed, names=names))


def with_parts(source: ChainedSource, change: Callable[[Any], Any]) -> Source:
    names = [field.name for field in dataclasses.fields(source) if field.init]
    return type(source)(**{name: change(getattr(source, name)) for name in names})


class Scope:
    """Reads, in this process, the places that a trace's guards name."""

    def __init__(self, given: Mapping[str, Any], names: dict[str, Any]) -> None:
        self._names: dict[str, Any] = {"L": given, "G": names}
        self._helpers = {**SYMPY_INTERP, **dynamo_guards._get_closure_vars()}
        self._values: dict[Source, Any] = {}

    def reader(self, sources: list[Source]) -> Callable[[Mapping[str, Any]], list[Any]]:
        """A quick function that reads these for another call's locals."""
        text = f"lambda L: [{', '.join(source.name for source in sources)}]"
        return eval(text, {**self._helpers, "G": self._names["G"]})

    def read(self, source: Source) -> Any:
        return source.get_value(self._names, self._helpers, self._values)

    def holds(self, condition: str) -> bool:
        return bool(eval(condition, self._names, self._helpers))


def dispatch_keys(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def hook_counts(module: torch.nn.Module) -> list[int]:
    state = vars(module)
    counts = [len(state.get(f"_{name}", ())) for name in _GLOBAL_HOOKS]
    return [*counts, state.get("_compiled_call_impl") is not None]


def graph_name(code: CodeType) -> str:
    """The global through which a whole function's new bytecode calls its graph."""
    return next(name for name in code.co_names if name.startswith(("__compiled_fn", _GRAPH)))


def graph_of(function: FunctionType) -> Any:
    """What the backend returned."""
    return inspect.unwrap(function.__globals__[graph_name(function.__code__)])


def is_folded(function: object) -> bool:
    """Whether it is one of torch's whose result Dynamo takes for a constant, as with the rank."""
    return any(function is folded for folded in (*constant_fold_functions, torch.get_num_threads))


def is_assumed_constant(function: object) -> bool:
    """Whether Dynamo calls it while tracing, and guards neither its result nor what it reads."""
    return getattr(function, "_dynamo_marked_constant", False) is True


def calls_only_known_ops(module: GraphModule) -> bool:
    """Whether no other library's op is in Dynamo's graph. Its code would be traced unguarded."""
    ops = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
    return all(
        str(node.target).partition(".")[0] in ("aten", "prims", "ragged")
        for part in module.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
        if isinstance(node.target, ops)
    )
