"""Give one object a method in place of its class's, and take it away again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import CodeType
from typing import Any, TypeVar

from ragged_compile._torch.modules import REPLICATE
from ragged_compile._torch.tracing import is_being_traced
from ragged_compile.cache.fingerprints import TracedThrough

from . import pickles

# Where an object lists its overrides. Another library may wrap one, and so hide it from ``vars``.
_LIST = "_ragged_methods"

Kind = TypeVar("Kind", bound="Override")
# While a library's call runs: by an object's id and a method's name, who gets that method's calls.
routes: ContextVar[Mapping[tuple[int, str], Callable[..., Any]]] = ContextVar("routes", default={})  # noqa: B039


class Override(TracedThrough):
    """An object and not a closure, so that a pickle or a deep copy of the owner gets its own."""

    saved: tuple[str, ...] = ("owner", "name", "replaced", "is_active")  # what those get

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.replaced: Callable[..., Any] | None = None  # what the instance had under this name
        self.is_active = True

    def __getstate__(self) -> dict[str, Any]:
        return {"format": pickles.FORMAT, **{name: getattr(self, name) for name in self.saved}}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(pickles.override_state(state, self.saved))
        _follow_copies(self.owner)

    def install(self) -> None:
        state = vars(self.owner)
        state[_LIST] = (*overrides_of(self.owner, Override), self)
        self.replaced = state.get(self.name)
        state[self.name] = self
        _follow_copies(self.owner)

    def stock(self) -> Callable[..., Any]:
        if self.replaced is not None:
            return self.replaced
        return getattr(type(self.owner), self.name).__get__(self.owner)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # Torch 2.11 cannot trace `stock`.
        if not self.is_active or is_being_traced():
            if self.replaced is not None:
                return self.replaced(*args, **keywords)
            return getattr(type(self.owner), self.name)(self.owner, *args, **keywords)
        if route := routes.get().get((id(self.owner), self.name)):
            return route(self.stock(), *args, **keywords)
        return self.run(*args, **keywords)

    def run(self, /, *args: Any, **keywords: Any) -> Any:
        return self.stock()(*args, **keywords)

    @property
    def __signature__(self) -> inspect.Signature:
        """The libraries read it to decide which inputs to pass."""
        return inspect.signature(self.stock())

    @property
    def __code__(self) -> CodeType:
        """``torch.export`` reads it from every ``forward``."""
        return getattr(type(self.owner), self.name).__code__


def overrides_of(owner: Any, kind: type[Kind]) -> list[Kind]:
    return [override for override in vars(owner).get(_LIST, ()) if isinstance(override, kind)]


def remove_overrides(owner: Any, kind: type[Override] = Override) -> None:
    """An override that another library has wrapped cannot be removed, so it passes its calls on."""
    state = vars(owner)
    removed = overrides_of(owner, kind)
    for override in removed:
        override.is_active = override.is_active and override.owner is not owner
    for name in {override.name for override in removed}:
        while state.get(name) in removed:
            if (replaced := state.pop(name).replaced) is not None:
                state[name] = replaced
    state[_LIST] = tuple(other for other in overrides_of(owner, Override) if other not in removed)
    if not state[_LIST]:
        for name in (_LIST, *(("__reduce_ex__", REPLICATE) if removed else ())):
            state.pop(name, None)


def _follow_copies(owner: Any) -> None:
    """A shallow copy would otherwise keep overrides that run the original."""
    vars(owner)["__reduce_ex__"] = functools.partial(_reduce, owner)
    if hasattr(type(owner), REPLICATE):
        vars(owner)[REPLICATE] = functools.partial(_replicate, owner)


def _reduce(owner: Any, protocol: int) -> tuple[Any, ...]:
    kind: Any = type(owner)
    make, arguments, state, *rest = kind.__reduce_ex__(owner, protocol)
    state = {name: held for name, held in state.items() if name not in ("__reduce_ex__", REPLICATE)}
    return rebuild, (make, arguments), state, *rest


def _replicate(owner: Any) -> Any:
    return _adopt(getattr(type(owner), REPLICATE)(owner))


def rebuild(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Pickles name this function."""
    copy = make(*arguments)

    def set_state(state: dict[str, Any]) -> None:
        del vars(copy)["__setstate__"]
        getattr(copy, "__setstate__", vars(copy).update)(state)
        _adopt(copy)

    vars(copy)["__setstate__"] = set_state
    return copy


def _adopt(copy: Any) -> Any:
    """Its overrides share their graphs with the original's, since the guards tell them apart."""
    state, own = vars(copy), {}
    for override in overrides_of(copy, Override):
        # In a deep copy that began at an override, that one is not yet filled in.
        if getattr(override, "owner", copy) is not copy:
            twin = own[id(override)] = object.__new__(type(override))
            replaced = own.get(id(override.replaced), override.replaced)
            vars(twin).update(vars(override), owner=copy, replaced=replaced)
    state.update({name: own[id(held)] for name, held in state.items() if id(held) in own})
    state[_LIST] = tuple(own.get(id(override), override) for override in state[_LIST])
    _follow_copies(copy)
    return copy
