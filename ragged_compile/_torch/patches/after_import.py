"""Act on a library once it has loaded, without importing it for that.

Importing torch takes seconds, and accelerate may not be installed. Python has no hook for this, so
a finder at the head of ``sys.meta_path`` wraps the library's loader, and then removes itself.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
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
