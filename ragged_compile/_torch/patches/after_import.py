"""Make our names known to other libraries as they load, without importing those for it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Saved files hold this name, so it never changes.
STORED_NAME = "ragged_compile.tensors.rebuild_tensor"

Action = Callable[[ModuleType], None]


def register() -> None:
    _after_import("torch", _allow_stored_tensors)
    _after_import("accelerate.utils.dataclasses", _allow_backend_name)


def _rebuild_tensor(*stored: Any) -> Any:
    from ragged_compile.tensors import rebuild_tensor

    return rebuild_tensor(*stored)


def _allow_stored_tensors(torch: ModuleType) -> None:
    """For ``torch.load(weights_only=True)``."""
    torch.serialization.add_safe_globals([(_rebuild_tensor, STORED_NAME)])


def _allow_backend_name(accelerate: ModuleType) -> None:
    """The Trainer checks ``torch_compile_backend`` against this enum, not torch's registry."""
    backends, name = getattr(accelerate, "DynamoBackend", None), "RAGGED"
    if backends is None or name in backends.__members__:
        return
    member = str.__new__(backends, name)
    vars(member).update(_name_=name, _value_=name, __objclass__=backends)
    type.__setattr__(backends, name, member)
    backends._member_map_[name] = backends._value2member_map_[name] = member


def _after_import(name: str, action: Action) -> None:
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """An import finder that finds nothing itself, and acts once its module has loaded."""

    def __init__(self, name: str, action: Action) -> None:
        self.name, self.action = name, action
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        # Libraries look a module up without loading it, so the watcher stays until a load.
        if spec is not None and spec.loader is not None:
            spec.loader = _LoaderWithHook(spec.loader, self)  # type: ignore[assignment]
        return spec


class _LoaderWithHook:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        if self.watcher in sys.meta_path:
            sys.meta_path.remove(self.watcher)
        self.watcher.action(module)
