"""Runs a rewritten graph with no code generation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .program import Program
from .runner import Runner

if TYPE_CHECKING:
    from torch.fx import GraphModule

__all__ = ["Program", "Runner", "lower"]


def lower(module: GraphModule) -> Program:
    """A normalized graph as a program. Raises `Refusal` if it holds what no program can."""
    # Loading a stored program must not pay for importing the compiler.
    from . import lowering

    return lowering.encode(lowering.prepare(module.graph), module)
