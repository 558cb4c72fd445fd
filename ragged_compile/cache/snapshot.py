"""The one check that a model is unchanged: a flat record of objects, compared in native code.

It records which objects lie in which dicts, lists and attributes, so it holds again once an edit is
undone. It keeps no module or tensor alive.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import operator
import sys
import weakref
from array import array
from collections.abc import Callable
from types import CellType, MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .._torch.modules import attribute_tables, tensor_check
from ..kernels.build import ready_core
from .fingerprints import IMMUTABLE_TYPE, is_plain

_FUNCTIONS = """PyObject_Type Py_DecRef PyErr_Clear PyDict_Size PyDict_Next PyDict_GetItem
    PyObject_GenericGetDict PyObject_GetAttr PyObject_GetIter PyIter_Next""".split()
_TYPE, _DICT, _ENTRIES, _ENTRY, _ITEMS, _ATTRIBUTE = range(6)
COLLECTIONS = (list, tuple, set, frozenset, collections.deque)


@functools.cache
def _python() -> array[int]:
    found = (getattr(ctypes.pythonapi, name) for name in _FUNCTIONS)
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found]
    has_versions = sys.version_info < (3, 13) and not hasattr(sys, "getobjects")  # as in PEP 509
    return array("q", [*addresses, has_versions])


class Snapshot:
    """Record an object only after the one that leads to it, or else hold it for as long as this."""

    def __init__(self) -> None:
        self._records, self._contents = array("q"), array("q")
        self._seen: dict[int, Any] = {}  # until `finish`, so that no address is used twice
        self._held: list[Any] = []
        self._tensors: list[Callable[[], Any]] = []
        # An object that has died may have left its address to another.
        self.dead: list[Any] = []
        self._record(_ITEMS, id(self.dead), id(list), 0)

    def watch(self, value: Any) -> None:
        """Its type, what its classes define, its attributes, and its items. Not what they hold."""
        kind = type(value)
        if kind is MappingProxyType:
            return self.watch(gc.get_referents(value)[0])
        if not self._is_new(value):
            return
        if isinstance(value, type):
            if not value.__flags__ & IMMUTABLE_TYPE:
                self.attribute(value, "__mro__")
                self.watch(gc.get_referents(vars(value))[0])
            return self._watch_all(*value.__mro__, kind)
        if isinstance(value, dict):
            self._record(_ENTRIES, id(value), id(kind), dict.__len__(value))
            self._contents.extend(map(id, itertools.chain.from_iterable(dict.items(value))))
            for key in dict.keys(value):
                self._held.append(key) if type(key) is str else self._hold(key)
        # An OrderedDict keeps its order apart from its entries.
        if kind in COLLECTIONS or (kind is collections.OrderedDict and len(value) > 1):
            self._record(_ITEMS, id(value), id(kind), len(value))
            self._contents.extend(map(id, value))
        if not kind.__flags__ & IMMUTABLE_TYPE:
            self._record(_TYPE, id(value), id(kind), 0)
            self.watch(kind)
        if kind is not collections.OrderedDict and (tables := attribute_tables(value)):
            self._record(_DICT, id(value), id(tables[0]), 0)
            self._watch_all(*tables)

    def entry(self, table: dict[Any, Any], key: Any) -> None:
        """One entry, or its absence, in a dict whose others may change."""
        self._held.append(key)
        self._record(_ENTRY, id(table), id(key), id(table[key]) if key in table else 0)

    def attribute(self, owner: Any, name: str) -> None:
        """One that the interpreter keeps outside any dict, such as a function's code."""
        self._held.append(name)
        self._record(_ATTRIBUTE, id(owner), id(name), id(getattr(owner, name)))

    def hold(self, value: Any) -> None:
        """For a value that counts by its identity alone."""
        is_dense = isinstance(value, Tensor) and value.layout is torch.strided
        if self._is_new(value, -id(value)) and is_dense and not value.is_nested:
            self._tensors.append(weakref.ref(value))

    def finish(self) -> Snapshot:
        del self._seen
        self._tensors_hold = tensor_check(*map(operator.call, self._tensors))
        self._arguments = [
            ctypes.c_int64(word)
            for word in (
                _python().buffer_info()[0],
                self._records.buffer_info()[0],
                len(self._records) // 5,
                self._contents.buffer_info()[0],
            )
        ]
        return self

    def holds(self) -> bool:
        """Also compares each tensor's dtype, device and layout. False while no kernel is loaded."""
        core = ready_core()
        if core is None or not core.ragged_snapshot_holds(*self._arguments):
            return False
        return self._tensors_hold(*map(operator.call, self._tensors))

    def _record(self, *words: int) -> None:
        self._records.extend((*words, 0))

    def _watch_all(self, *values: Any) -> None:
        for value in values:
            self.watch(value)

    def _is_new(self, value: Any, key: int = 0) -> bool:
        if (key := key or id(value)) in self._seen:
            return False
        self._seen[key] = value
        self._hold(value)
        return True

    def _hold(self, value: Any) -> None:
        if is_plain(value):
            self._held.append(value)
        # Another container at the same address is harmless, since its contents are compared.
        elif type(value) not in (dict, list, tuple, CellType, collections.OrderedDict):
            with contextlib.suppress(TypeError):
                value = weakref.ref(value, self.dead.append)
            self._held.append(value)
