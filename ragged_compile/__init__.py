"""A torch.compile backend for variable-length data."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._torch import names as _names
from ._torch import patches as _patches

if TYPE_CHECKING:
    from . import hf, testing
    from .api import compile, explain, refresh
    from .linalg import matprod, multi_dot
    from .tensors import CategoricalTensor, StringTensor, VarLenTensor
    from .tensors.paged import PagedCache

__all__ = [
    "CategoricalTensor",
    "PagedCache",
    "StringTensor",
    "VarLenTensor",
    "compile",
    "explain",
    "hf",
    "matprod",
    "multi_dot",
    "refresh",
    "testing",
]

# Loaded on first use, so that the command line can answer --help without importing torch.
_HOMES = {
    ".api": ("compile", "explain", "refresh"),
    ".linalg": ("matprod", "multi_dot"),
    ".tensors": ("CategoricalTensor", "StringTensor", "VarLenTensor"),
    ".tensors.paged": ("PagedCache",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            if home == ".api" and not _names.is_on(_names.ACCELERATION):
                home = "._stock"
            elif home != ".api" and (reason := _names.why_off(_names.TENSORS)):
                raise ImportError(reason)
            globals()[name] = getattr(importlib.import_module(home, __name__), name)
            return globals()[name]
    return importlib.import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_patches.install("import")
