"""``generate`` over a paged cache, with transformers' own search loops and model code."""

from __future__ import annotations

from typing import Any

from ragged_compile.options import Options

from .call import PagedGenerate, is_generating

__all__ = ["install", "is_generating", "uninstall"]


def install(model: Any, options: Options) -> None:
    """Give this instance a ``generate`` of its own. Nothing else about the model changes."""
    if not callable(getattr(type(model), "generate", None)):
        raise TypeError(f"Expected a model that can generate, but got {type(model).__name__}.")
    current = vars(model).get("generate")
    if isinstance(current, PagedGenerate):
        if current.options == options:
            return
        current = current.replaced
    vars(model)["generate"] = PagedGenerate(model, options, replaced=current)


def uninstall(model: Any) -> None:
    current = vars(model).get("generate")
    if isinstance(current, PagedGenerate):
        del vars(model)["generate"]
        if current.replaced is not None:
            vars(model)["generate"] = current.replaced
