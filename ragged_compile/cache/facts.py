"""For each of Dynamo's guards, a fact that can be compared between processes.

A stored graph is used only if every fact is the same as when it was traced. Dynamo's own guards are
then built again, over the live objects, and watch every later call.
"""

from __future__ import annotations

import builtins
import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from .._torch import frames
from .._torch.frames import Frame, Guard, NotStorable, Scope, Trace
from .._torch.modules import attribute_tables
from .fingerprints import Fingerprints, digest, is_plain

# These have no source. `Frame.settings` and `Trace.size_conditions` stand in for them.
_GLOBAL_KINDS = frozenset(
    "AUTOGRAD_SAVED_TENSORS_HOOKS DEFAULT_DEVICE DETERMINISTIC_ALGORITHMS FX_ANNOTATION "
    "GLOBAL_STATE GRAD_MODE SHAPE_ENV TORCH_FUNCTION_STATE".split()
)
# Dynamo guards no global of the standard library. In these modules none holds a program's state.
_STATELESS = frozenset(
    "_collections_abc abc collections contextlib copy copyreg dataclasses enum functools inspect "
    "keyword operator types typing".split()
)
_TORCH_TRACER = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(inspect.__file__), "")


class Evidence(NamedTuple):
    words: frozenset[str]
    functions: list[tuple[str, str]]  # traced, but out of every guard's reach: module and name
    facts: list[Any]


class Reader:
    """Works out the facts of one frame, for any number of traces."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.scope = frame, Scope(frame.locals, frame.globals)
        self.fingerprints = Fingerprints(frame.globals)
        self.addresses: set[int] = set()  # of the objects whose identity is guarded

    def gather(self, trace: Trace, words: frozenset[str]) -> Evidence:
        """Raises `NotStorable` if something that the trace relied on has no fact."""
        inlined = self.frame.inlined
        for constant in trace.constants.values():
            if not is_plain(constant) and not any(constant is x for x in vars(builtins).values()):
                raise NotStorable(f"its bytecode holds a {type(constant).__name__} of this process")
        self.fingerprints.of(self.frame.code)
        facts = list(_Facts(self, trace, words))
        unseen = [code for code in inlined if id(code) not in self.fingerprints.code_seen]
        functions = sorted({found for code in unseen if (found := self._find(code))})
        for code in inlined:
            if id(code) in self.fingerprints.stray_code:
                raise NotStorable(f"{code.co_qualname} reads the globals of no imported module")
            if (module := _standard_module(code)) and not _is_stateless(module, code):
                raise NotStorable(f"Dynamo does not guard what {module}.{code.co_name} reads")
        return Evidence(words, functions, [*facts, *map(self._named, functions)])

    def confirms(self, trace: Trace, evidence: Evidence) -> bool:
        """Stops at the first difference."""
        expected = iter(evidence.facts)
        try:
            return all(fact == next(expected) for fact in _Facts(self, trace, evidence.words)) and (
                list(map(self._named, evidence.functions)) == list(expected)
            )
        except Exception:
            # Whatever was there is no longer there.
            return False

    def _named(self, name: tuple[str, str]) -> str:
        return self.fingerprints.of(_look_up(*name))

    def _find(self, code: CodeType) -> tuple[str, str] | None:
        """Skip standard-library and Dynamo code: the cache key includes their versions."""
        if _standard_module(code) or code.co_filename.startswith(_TORCH_TRACER):
            return None
        module = inspect.getmodule(code)
        name = (getattr(module, "__name__", ""), code.co_qualname.partition(".")[0])
        with contextlib.suppress(KeyError):
            self._named(name)
        if id(code) not in self.fingerprints.code_seen:
            raise NotStorable(f"no guard or name leads to the code of {code.co_qualname}")
        return name


def _look_up(module: str, name: str) -> Any:
    return vars(sys.modules[module])[name]


def _standard_module(code: CodeType) -> str | None:
    file = code.co_filename
    if not file.startswith(("<frozen ", _STANDARD_LIBRARY)):
        return None
    name = file.removeprefix("<frozen ").removeprefix(_STANDARD_LIBRARY).removesuffix(">")
    name = name.partition(os.sep)[0].partition(".")[0]
    return name if name in sys.stdlib_module_names else None


def _is_stateless(module: str, code: CodeType) -> bool:
    """The methods of ``os.environ`` reach it through ``self``, which is guarded."""
    on_environ = code.co_qualname.startswith(("_Environ.", "_createenviron."))
    return module in _STATELESS or (module == "os" and on_environ)


class _Facts:
    """The facts of one trace. Those that cost least, and differ most often, come first."""

    def __init__(self, reader: Reader, trace: Trace, words: frozenset[str]) -> None:
        self.scope, self.fingerprints = reader.scope, reader.fingerprints
        self.frame, self.addresses = reader.frame, reader.addresses
        self.trace, self.words = trace, words
        self.numbers: dict[int, int] = {}

    def __iter__(self) -> Iterator[Any]:
        trace, scope = self.trace, self.scope
        yield all(scope.holds(test) for test in trace.size_conditions if "G[" not in test)
        yield from self._of_guards([guard for guard in trace.guards if not guard.is_global])
        # Only now, so that the entry of another model imports nothing.
        if not self.frame.add_globals(trace):
            raise NotStorable("one of its modules was replaced")
        yield from self._of_guards([guard for guard in trace.guards if guard.is_global])
        yield [self.keys(scope.read(source)) for source in trace.ordered]

    def _of_guards(self, guards: Sequence[Guard]) -> Iterator[Any]:
        for guard in guards:
            if guard.kind in _GLOBAL_KINDS:
                continue
            if guard.kind not in _RULES:
                raise NotStorable(f"it has a guard of the kind {guard.kind}")
            guard = frames.in_newest_form(guard)
            value = self.scope.read(guard.source)
            yield _RULES[guard.kind](self, value, guard, **dict(guard.keywords))

    def identity(self, value: Any) -> Any:
        """Two objects may look alike, so each is also numbered in order of appearance."""
        if is_plain(value) or type(value) in (tuple, list, set, frozenset):
            return self.fingerprints.of(value)
        self.addresses.add(id(value))
        return self.fingerprints.of(value), self.numbers.setdefault(id(value), len(self.numbers))

    def keys(self, mapping: Any) -> str:
        found = dict.keys(mapping) if isinstance(mapping, dict) else mapping
        return digest([self.identity(key) for key in found])

    def same(self, value: Any, guard: Guard) -> Any:
        found = self.identity(value)
        if type(value) is ModuleType:
            return found, self.attributes(value)
        if callable(value) and frames.is_folded(value):
            with contextlib.suppress(TypeError):
                return found, repr(value())
        if callable(value) and frames.is_assumed_constant(value):
            return found, self._assumed_result(value)
        return found

    def attributes(self, owner: Any) -> list[str]:
        """Of those that the code names. A trace may import submodules, so they are left out."""
        return sorted(
            name
            for table in attribute_tables(owner)
            for name in self.words & table.keys()
            if not isinstance(table[name], ModuleType)
        )

    def _assumed_result(self, function: Callable[..., Any]) -> str | None:
        if function.__module__.startswith("ragged_compile."):
            return None
        if inspect.signature(function).parameters:
            raise NotStorable(f"{function.__name__} is assumed to give a constant")
        return self.fingerprints.of(function())

    def of_type(self, value: Any, guard: Guard) -> Any:
        """Dynamo does not always guard that a hook, an attribute or a key is missing."""
        hooks = frames.hook_counts(value) if isinstance(value, torch.nn.Module) else None
        keys = dict.keys(value) if isinstance(value, dict) else ()
        present = digest(sorted(repr(self.fingerprints.outline(key)) for key in keys))
        return self.identity(type(value)), hooks, self.attributes(value), present

    def tensor(self, value: Any, guard: Guard) -> Any:
        layout = self.trace.layouts[guard.source]
        fixed = [
            [size for size, traced in zip(found, layout[part]) if traced is not None]
            for part, found in (("size", value.shape), ("stride", value.stride()))
        ]
        kind = (str(value.dtype), str(value.device), value.requires_grad, value.dim())
        return self.identity(type(value)), kind, frames.dispatch_keys(value), fixed

    def length(self, value: Any, guard: Guard) -> Any:
        return self.identity(type(value)), len(value)

    def contains(self, value: Any, guard: Guard, key: Any) -> bool:
        if not is_plain(key):
            raise NotStorable(f"it looks up a {type(key).__name__} in a dict or a set")
        return dict.__contains__(value, key) if isinstance(value, dict) else key in value


# The kinds of guard that have an equivalent. A graph with any other kind is not stored.
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("ID_MATCH", "BUILTIN_MATCH", "CLASS_MATCH", "MODULE_MATCH"), _Facts.same),
    **dict.fromkeys(("FUNCTION_MATCH", "CLOSURE_MATCH"), _Facts.same),
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"), _Facts.same),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS"), _Facts.contains),
    **dict.fromkeys(("SET_CONTAINS", "SET_NOT_CONTAINS"), _Facts.contains),
    **dict.fromkeys(("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"), _Facts.length),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), lambda facts, x, _: facts.keys(x)),
    **dict.fromkeys(
        ("ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"),
        lambda facts, x, _: facts.keys(list(x)),
    ),
    "TYPE_MATCH": _Facts.of_type,
    "TENSOR_MATCH": _Facts.tensor,
    "NOT_NONE_MATCH": lambda facts, x, _: x is None,
    "HASATTR": lambda facts, x, _, attr: hasattr(x, attr),
    "NOT_PRESENT_IN_GENERIC_DICT": lambda facts, x, _, attr: attr in vars(x),
    "DUPLICATE_INPUT": lambda facts, x, _, source_b: x is facts.scope.read(source_b),
}
