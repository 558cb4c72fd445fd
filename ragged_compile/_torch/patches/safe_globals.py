"""Let ``torch.load(weights_only=True)`` open our tensors after a plain import of this package.

Torch loads only the functions on its list, and has no entry point for adding one. That is its
design, so there is no upstream issue.
"""

import pkgutil
from types import ModuleType
from typing import Any

# Saved files hold this name, so it never changes.
STORED_NAME = "ragged_compile.tensors.rebuild_tensor"


def _rebuild_tensor(*stored: Any) -> Any:
    return pkgutil.resolve_name(STORED_NAME)(*stored)


def allow_stored_tensors(torch: ModuleType) -> None:
    torch.serialization.add_safe_globals([(_rebuild_tensor, STORED_NAME)])
