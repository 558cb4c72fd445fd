"""Let ``torch.load(weights_only=True)`` open our tensors, without importing torch for it."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Saved files hold this name, so it never changes.
STORED_NAME = "ragged_compile.tensors.rebuild_tensor"


def _rebuild_tensor(*stored: Any) -> Any:
    from ragged_compile.tensors import rebuild_tensor

    return rebuild_tensor(*stored)


def _allow(torch: ModuleType) -> None:
    torch.serialization.add_safe_globals([(_rebuild_tensor, STORED_NAME)])


class _TorchWatcher:
    """An import finder that finds nothing itself, and acts once torch has loaded."""

    def __init__(self) -> None:
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        # Libraries look torch up without loading it, so the watcher stays until a load.
        if spec is not None and spec.loader is not None:
            spec.loader = _LoaderWithHook(spec.loader, self)  # type: ignore[assignment]
        return spec


class _LoaderWithHook:
    def __init__(self, loader: Any, watcher: _TorchWatcher) -> None:
        self.loader, self.watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        if self.watcher in sys.meta_path:
            sys.meta_path.remove(self.watcher)
        _allow(module)


def register() -> None:
    """Allow our stored tensors now if torch is loaded, and otherwise as soon as it is."""
    torch = sys.modules.get("torch")
    if torch is not None:
        _allow(torch)
    elif not any(isinstance(finder, _TorchWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _TorchWatcher())
