"""Which of Dynamo's guards keep their verdict for as long as a snapshot holds.

Those are the guards on what the globals and the modules among the arguments lead to, by steps that
only look into a dict, a list or a function. Any other guard runs on each call.
"""

from __future__ import annotations

import enum
import inspect
import os
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch._dynamo import source as sources
from torch._guards import ChainedSource, Guard, Source

from .modules import attribute_tables

_BY_IDENTITY = frozenset(
    """BOOL_MATCH BUILTIN_MATCH CLASS_MATCH CLOSURE_MATCH DUPLICATE_INPUT FUNCTION_MATCH HASATTR
    ID_MATCH MODULE_MATCH NONE_MATCH NOT_NONE_MATCH NOT_PRESENT_IN_GENERIC_DICT
    TYPE_MATCH""".split()
)
_BY_CONTENTS = frozenset(
    """CONSTANT_MATCH DICT_CONTAINS DICT_KEYS_MATCH DICT_NOT_CONTAINS DICT_VERSION
    EMPTY_NN_MODULE_HOOKS_DICT EQUALS_MATCH MAPPING_KEYS_CHECK ORDERED_DICT_KEYS_MATCH
    ORDERED_DICT_ORDER_MATCH SEQUENCE_LENGTH SET_CONTAINS SET_NOT_CONTAINS""".split()
)
_MAPPINGS = (dict, types.MappingProxyType)
_COLLECTIONS = (list, tuple, set, frozenset)
_CONSTANTS = (type(None), bool, int, float, str, bytes, types.CodeType, torch.Size, torch.dtype)
_NATIVE_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_ITEMS = [
    f"{name}Source"
    for name in "ConstDictKey DictGetItem DictSubclassGetItem GetItem ListGetItem".split()
]
_FIELDS = {
    "ClosureSource": "__closure__",
    "CodeSource": "__code__",
    "TypeMROSource": "__mro__",
    "TypeSource": "__class__",
}
_MANY_ENTRIES = 64


def _is_namespace(table: Any) -> bool:
    """Such as a module's globals or the environment, whose other entries come and go."""
    is_large = type(table) is dict and ("__spec__" in table or len(table) > _MANY_ENTRIES)
    return is_large or table is getattr(os.environ, "_data", ...)


class Coverage:
    def __init__(self, snapshot: Any, read: Callable[[Source], Any], names: dict[str, Any]) -> None:
        self.snapshot, self._read, self.globals = snapshot, read, names
        self.roots: list[Source] = []  # the modules that another call may pass others for
        self.classes: dict[type, None] = {}  # of all that is guarded
        self._is_fixed: dict[Source, bool] = {}
        self._fresh: set[int] = set()  # what each read makes again, such as a bound method

    def read(self, source: Any) -> Any:
        if type(source).__name__ == "TypeDictSource":  # which gives a copy
            return vars(self._read(source.base))
        return self._read(source)

    def covers(self, guard: Guard) -> bool:
        """Adds to the snapshot what the guard reads."""
        kind, source = guard.create_fn_name(), guard.originating_source
        keywords = getattr(guard.create_fn, "keywords", {})
        if kind not in _BY_IDENTITY and kind not in _BY_CONTENTS and kind != "TENSOR_MATCH":
            return False
        if not all([self._reaches(source), self._reaches(keywords.get("source_b", source))]):
            return False
        value, key = self.read(source), keywords.get("key", keywords.get("attr"))
        if kind == "TENSOR_MATCH":
            # Another guard, which runs on each call, keeps any other tensor apart from the inputs.
            is_weight = type(value) is torch.nn.Parameter
            return is_weight or sources.is_from_unspecialized_builtin_nn_module_source(source)
        if kind == "CLOSURE_MATCH":
            return type(value) is not types.FunctionType or self._follow_field(value, "__code__")
        if kind == "HASATTR":
            value = value.__func__ if inspect.ismethod(value) else value
            if inspect.isdatadescriptor(inspect.getattr_static(value, key or "", None)):
                return False
        if key is not None:
            return self._watch_for(vars(value) if inspect.ismodule(value) else value, key)
        if kind in _BY_IDENTITY:
            if isinstance(value, type) or not (_is_namespace(value) or inspect.ismodule(value)):
                self._watch(value)
            return True
        return self._watch_contents(value, deeply=kind in ("CONSTANT_MATCH", "EQUALS_MATCH"))

    def _watch(self, value: Any) -> bool:
        if not (isinstance(value, torch.Tensor) or inspect.ismethod(value)):
            self.snapshot.watch(value)
        return True

    def _watch_for(self, table: Any, key: Any) -> bool:
        if type(key) in (str, bytes) and _is_namespace(table):
            self.snapshot.entry(table, key)
        else:
            self.snapshot.watch(table)
        return not isinstance(table, set | frozenset) or self._watch_contents(table, deeply=True)

    def _watch_contents(self, value: Any, *, deeply: bool) -> bool:
        if type(value) in _CONSTANTS or isinstance(value, enum.Enum | torch.device):
            self.snapshot.hold(value)
            return True
        if type(value) not in _COLLECTIONS and (deeply or not isinstance(value, _MAPPINGS)):
            return False
        self.snapshot.watch(value)
        return not deeply or all(self._watch_contents(item, deeply=True) for item in value)

    def _reaches(self, source: Source) -> bool:
        """Whether the source gives the same object for as long as the snapshot holds."""
        if source not in self._is_fixed:
            try:
                value = self.read(source)
                is_fixed = self._follow(source, value)
            except Exception:
                value, is_fixed = None, False
            if not is_fixed and isinstance(value, torch.nn.Module):
                self.roots.append(source)
                is_fixed = True
            self.classes[value if isinstance(value, type) else type(value)] = None
            is_fresh = id(value) in self._fresh or type(source).__name__ == "TypeDictSource"
            if is_fixed and not is_fresh:
                self.snapshot.hold(value)
            self._is_fixed[source] = is_fixed
        return self._is_fixed[source]

    def _follow(self, source: Any, value: Any) -> bool:
        name = type(source).__name__
        if name == "GlobalSource":
            self.snapshot.entry(self.globals, source.global_name)
            return True
        if not isinstance(source, ChainedSource):
            return name in ("ImportSource", "TorchSource")
        if not self._reaches(source.base):
            return False
        base, step = self.read(source.base), cast(Any, source)
        if isinstance(source, sources.NNModuleSource):
            return value is base
        if name == "TypeDictSource":
            return self._watch(base)
        if name in _ITEMS:
            is_plain = type(base) in _COLLECTIONS or isinstance(base, _MAPPINGS)
            is_plain = is_plain and (name != "GetItemSource" or _has_builtin_items(base))
            return is_plain and _is_in(value, base) and self._watch_for(base, step.index)
        if name == "DefaultsSource":
            field = "__kwdefaults__" if step.is_kw else "__defaults__"
            return self._follow_field(base, field) and self._watch(getattr(base, field))
        if name in _FIELDS:
            return self._follow_attribute(base, _FIELDS[name], value)
        is_attribute = isinstance(source, sources.AttrSource | sources.GenericAttrSource)
        return is_attribute and self._follow_attribute(base, step.member, value)

    def _follow_attribute(self, base: Any, name: str, value: Any) -> bool:
        if inspect.ismodule(base):
            self.snapshot.entry(vars(base), name)
            return vars(base) is value or vars(base).get(name, self) is value
        if type(base) is types.CodeType:
            return type(value) in (str, int, tuple)
        if inspect.ismethod(base):
            is_own = name in ("__self__", "__func__")
            return is_own or self._follow_attribute(base.__func__, name, value)
        self.snapshot.watch(base)
        tables = attribute_tables(base)
        if name == "__class__":
            return value is type(base)
        if name == "__dict__" and isinstance(base, type):
            self._fresh.add(id(value))
            return type(value) is types.MappingProxyType
        if any(table is value or table.get(name, self) is value for table in tables):
            return True
        found = inspect.getattr_static(base, name, None)
        if found is value or (type(found) is staticmethod and found.__func__ is value):
            return True
        if inspect.ismethod(value):
            self._fresh.add(id(value))
            return getattr(found, "__func__", found) is value.__func__
        is_field = isinstance(found, _NATIVE_FIELDS) and not isinstance(base, torch.Tensor)
        return is_field and self._follow_field(base, name)

    def _follow_field(self, base: Any, name: str) -> bool:
        base = base.__func__ if inspect.ismethod(base) else base
        value = getattr(base, name)
        if value is not getattr(base, name):
            return False
        self.snapshot.hold(base)
        self.snapshot.attribute(base, name)
        self.snapshot.hold(value)
        return True


def _is_in(value: Any, container: Any) -> bool:
    """The very object, and not a copy or a slice, whose address would soon be free."""
    if not isinstance(value, dict | list | tuple):
        return True
    items = (*container, *container.values()) if isinstance(container, _MAPPINGS) else container
    return any(item is value for item in items)


def _has_builtin_items(base: Any) -> bool:
    return not inspect.isfunction(type(base).__getitem__)
