"""Hugging Face models, sped up in place."""

from __future__ import annotations

from typing import Any

from ragged_compile.hf import generation
from ragged_compile.options import Options

__all__ = ["accelerate", "restore"]


def accelerate(model: Any, **options: Any) -> Any:
    generation.install(model, Options.parse(options))
    return model


def restore(model: Any) -> Any:
    generation.uninstall(model)
    return model
