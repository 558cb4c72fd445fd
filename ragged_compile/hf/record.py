"""All that decides what a model computes, apart from the values of its tensors."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig

from ragged_compile._torch.modules import BOOKKEEPING, FORWARD_HOOKS, GLOBAL_HOOKS, attribute_tables
from ragged_compile.cache.fingerprints import Fingerprints, is_plain, nested_code
from ragged_compile.cache.snapshot import COLLECTIONS, Snapshot

from .overrides import Override
from .quirks import REGISTRY

# A larger container counts by its identity, as a vocabulary does.
_MOST_ITEMS = 1024
_UNREAD = BOOKKEEPING - set(FORWARD_HOOKS)


class _Same:
    """Equal only for the same object, which it does not keep alive."""

    def __init__(self, value: Any) -> None:
        self._held = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    @property
    def value(self) -> Any:
        return self._held()

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and self.value is other.value is not None


class Record:
    """The modules and what they hold, and the methods and globals that each forward names."""

    def __init__(self, model: nn.Module) -> None:
        self.snapshot = Snapshot()
        self.contents: list[Any] = []
        self.tensors: list[Tensor] = []
        self._seen: dict[Any, int] = {}
        self._add(model)
        for hooks in GLOBAL_HOOKS:
            self._add(hooks)
        self.snapshot.finish()
        del self._seen

    def _add(self, value: Any, owner: type | None = None) -> None:
        """``owner`` is the class of ``self`` in a function."""
        snapshot, contents, kind = self.snapshot, self.contents, type(value)
        snapshot.hold(value)
        if is_plain(value):
            return contents.append(repr(value))
        contents.append(self._seen.get((id(value), owner)))
        if contents[-1] is not None or isinstance(value, Override | GenerationConfig):
            return
        self._seen[id(value), owner] = len(self._seen)
        if (kind in COLLECTIONS or isinstance(value, dict)) and len(value) <= _MOST_ITEMS:
            snapshot.watch(value)
            contents.append((kind.__name__, len(value)))
            for item in (
                [x for pair in value.items() for x in pair] if isinstance(value, dict) else value
            ):
                self._add(item)
            return
        contents.append(_Same(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
            contents.append((value.dtype, value.shape))
        elif kind is FunctionType:
            self._add_function(value, owner)
        elif isinstance(value, nn.Module | PreTrainedConfig) or _is_users(kind):
            snapshot.watch(value)
            contents.append(_Same(kind))
            for name, held in next(iter(attribute_tables(value)), {}).items():
                if name not in _UNREAD and (held is not None or name[0] != "_"):
                    contents.append(name)
                    self._add(held)
            self._add_members(kind, ("__call__", "forward"))

    def _add_members(self, kind: type, names: Sequence[str]) -> None:
        for members in map(vars, kind.__mro__):
            for name in names:
                if name in members:
                    member = members[name]
                    self._add(getattr(member, "fget", getattr(member, "__func__", member)), kind)

    def _add_function(self, function: FunctionType, owner: type | None) -> None:
        home = str(function.__globals__.get("__name__"))
        is_layer = home.startswith("torch.nn.modules.") and home != "torch.nn.modules.module"
        if not is_layer and home.partition(".")[0] in ("torch", *sys.stdlib_module_names):
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self.snapshot.attribute(function, name)
            self._add(getattr(function, name))
        for cell in function.__closure__ or ():
            if cell != type(cell)():
                self.snapshot.attribute(cell, "cell_contents")
                self._add(cell.cell_contents, owner if callable(cell.cell_contents) else None)
        named = {name for code in nested_code(function.__code__) for name in code.co_names}
        names = sorted(named - {REGISTRY})  # which grows with other models, and decides no value
        tables = [function.__globals__]
        for table in tables:
            for name in filter(table.__contains__, names):
                self.snapshot.entry(table, name)
                self._add(table[name])
                if isinstance(table[name], ModuleType) and all(
                    vars(table[name]) is not t for t in tables
                ):
                    tables.append(vars(table[name]))
        if owner is not None:
            self._add_members(owner, names)


def _is_users(kind: type) -> bool:
    """The other objects of a library, such as its loggers, change for reasons of their own."""
    library = kind.__module__.partition(".")[0]
    is_library = library in ("torch", "transformers", "ragged_compile", *sys.stdlib_module_names)
    return kind.__name__ == "SimpleNamespace" or not (is_library or issubclass(kind, type))


def described(contents: Sequence[Any]) -> list[Any]:
    """A record's contents, in a form that means the same in another process."""
    outline = Fingerprints({}).outline
    return [outline(x.value) if type(x) is _Same else x for x in contents]
