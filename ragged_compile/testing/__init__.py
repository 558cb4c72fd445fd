"""Regression tests for compiled code, under any backend.

The names load on first use, so that pytest can load the plugin without importing torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ragged_compile._text import read_lines

if TYPE_CHECKING:
    from ragged_compile.testing.eager import assert_matches_eager
    from ragged_compile.testing.graphs import (
        Compilation,
        GraphLog,
        assert_max_graphs,
        record_graphs,
    )

__all__ = [
    "Compilation",
    "GraphLog",
    "assert_matches_eager",
    "assert_max_graphs",
    "read_lines",
    "record_graphs",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "eager" if name == "assert_matches_eager" else "graphs"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
