"""Describe Python objects so that two processes can tell whether theirs would act the same.

Dynamo knows a function or a class by its address, which means nothing after a restart, and it never
looks at the methods of a class. Here a function is its bytecode, defaults and closure, and a class
is everything that it and its bases define.
"""

from __future__ import annotations

import builtins
import enum
import functools
import hashlib
import logging
import re
import sys
import types
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .. import _quirks
from .._torch.frames import NotStorable, is_assumed_constant
from .._torch.retrace import OPS

_PLAIN = frozenset(
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
    | {torch.finfo, torch.iinfo}
)
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
# Where a descriptor or a decorator keeps the functions that it calls.
_WRAPPED = ("__func__", "fget", "fset", "func", "__wrapped__")
# Python adds these to a class on first use, or they change with no effect on what it does.
_INCIDENTAL = frozenset({"__annotations__", "__doc__", "__firstlineno__", "__slotnames__"})
IMMUTABLE_TYPE = 1 << 8


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def is_plain(value: object) -> bool:
    """Whether its ``repr`` says all that there is to it."""
    if type(value) is slice:
        value = (value.start, value.stop, value.step)
    return all(map(is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _version_of(module: object) -> str:
    package = sys.modules.get(str(module).partition(".")[0])
    return str(getattr(package, "__version__", None))


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class TracedThrough:
    """An object of ours whose code Dynamo enters, with a guard on each attribute that it reads."""


class Fingerprints:
    """Remembers what it has described, so it serves only while none of that can change."""

    def __init__(self, frame_globals: Mapping[str, Any]) -> None:
        self._frame_globals = frame_globals
        self._known: dict[int, tuple[object, str]] = {}
        # The ids of the code described so far, and of any whose globals no guard can name.
        self.code_seen: set[int] = set()
        self.stray_code: set[int] = set()

    def of(self, value: Any) -> str:
        """Raises `NotStorable` for an object that may hold more than can be described."""
        if is_plain(value):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, digest(self._describe(value))
        return self._known[id(value)][1]

    def of_code(self, code: CodeType, scope: Mapping[str, Any]) -> list[str]:
        # Dynamo guards a builtin, but not that no global has come to hide it.
        names = {name for part in nested_code(code) for name in part.co_names}
        return [self.of(code), *sorted(n for n in names if n in scope and n in vars(builtins))]

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, type):
            return [self._own_part(base) for base in (*value.__mro__, *kind.__mro__)]
        if kind is CodeType:
            return self._code(value)
        if kind is FunctionType:
            return self._function(value, ())
        if isinstance(value, ModuleType):
            return value.__name__, _version_of(value.__name__)
        if isinstance(value, _NATIVE):
            owner = getattr(value, "__objclass__", getattr(value, "__self__", None))
            if type(owner).__module__ == "pybind11_builtins":
                owner = type(owner)  # its record of the function, which the name stands for
            home = _name_of(owner) if isinstance(owner, type) else self.of(owner)
            return home, getattr(value, "__module__", None), value.__qualname__
        if kind in (tuple, list):
            return kind.__name__, [self.of(item) for item in value]
        if kind in (set, frozenset):
            return kind.__name__, sorted(map(self.of, value))
        if isinstance(value, enum.Enum):
            return self.of(kind), value.name, self.of(value.value)
        if isinstance(value, OPS):
            return "op", str(value)
        if isinstance(value, functools._lru_cache_wrapper):
            return "cached", self.of(value.__wrapped__)
        if isinstance(value, logging.Logger):
            return self.of(kind), value.name
        if kind is re.Pattern:
            return value.pattern, value.flags
        # Dynamo guards what it reads from a module, whether or not it guards the module's identity.
        if kind is object or isinstance(value, torch.nn.Module | TracedThrough):
            return "instance", self.of(kind)
        raise NotStorable(f"it depends on the identity of a {kind.__qualname__}")

    def _code(self, code: CodeType) -> object:
        """Without its file and lines, which differ between a build machine and an image."""
        self.code_seen.add(id(code))
        return (
            (code.co_qualname, code.co_code, code.co_exceptiontable, code.co_flags),
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
            (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
            [self.of(constant) for constant in code.co_consts],
        )

    def _function(self, function: FunctionType, path: tuple[int, ...]) -> object:
        scope, code = function.__globals__, function.__code__
        home = scope.get("__name__")
        if scope is self._frame_globals:
            home = "the frame's"
        elif getattr(sys.modules.get(str(home)), "__dict__", None) is not scope:
            home = "stray"
            reading = [part for part in nested_code(code) if scope.keys() & set(part.co_names)]
            self.stray_code.update(map(id, reading))
        held: list[Any] = [function.__defaults__, tuple((function.__kwdefaults__ or {}).items())]
        for cell in function.__closure__ or ():
            try:
                held.append(cell.cell_contents)
            except ValueError:
                held.append(cell)
        marks = sorted(name for name in vars(function) if "dynamo" in name)
        inner = [self.outline(item, (*path, id(function))) for item in held]
        return home, _version_of(home), self.of_code(code, scope), marks, inner

    def _own_part(self, kind: type) -> str:
        key = -id(kind)
        if key not in self._known:
            members = {} if kind.__flags__ & IMMUTABLE_TYPE else vars(kind)
            names = sorted(members.keys() - _INCIDENTAL - _quirks.idle_members)
            if any(is_assumed_constant(getattr(m, "__func__", m)) for m in _methods(members)):
                raise NotStorable(f"a method of {kind.__name__} is assumed to give a constant")
            outlines = [(name, self.outline(members[name])) for name in names]
            self._known[key] = kind, digest(_name_of(kind), _version_of(kind.__module__), outlines)
        return self._known[key][1]

    def outline(self, value: Any, path: tuple[int, ...] = ()) -> object:
        """Code and constants. Whatever else a trace reads from such a value, Dynamo guards."""
        kind = type(value)
        if kind in _PLAIN:
            return repr(value)
        if id(value) in path:
            return path.index(id(value))
        if kind is FunctionType and value.__code__ in _quirks.idle_wrappers:
            return self.outline(value.__wrapped__, path)
        if kind is FunctionType:
            return self._function(value, path)
        if kind in (tuple, list, dict, set, frozenset):
            items = list(value.items() if kind is dict else value)
            found = [self.outline(item, (*path, id(value))) for item in items]
            return kind.__name__, sorted(map(repr, found)) if kind in (set, frozenset) else found
        if issubclass(kind, type):
            return _name_of(value)
        if issubclass(kind, _NATIVE):
            return value.__qualname__
        if issubclass(kind, enum.Enum):
            return _name_of(kind), value._name_, self.outline(value._value_, path)
        is_wrapper = hasattr(kind, "__get__") or issubclass(kind, functools.partial)
        parts = [getattr(value, name, None) for name in _WRAPPED] if is_wrapper else []
        return _name_of(kind), [self.outline(part, (*path, id(value))) for part in parts]


def _methods(members: Mapping[str, Any]) -> list[Any]:
    return [m for m in members.values() if type(m) in (FunctionType, staticmethod, classmethod)]
