"""A call that the passes cannot see into. It is a barrier, and the rest is still rewritten."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Graph


class FunctionBodies(NamedTuple):
    """A custom ``autograd.Function`` as ATen graphs, which depend on no size that is passed in."""

    forward: Graph  # gives the results, and then what it saves
    backward: Graph  # takes a gradient for each result, and then what was saved
    result_count: int


@dataclass(eq=False)
class Opaque:
    """The target of such a node. It is proven to write to none of its operands."""

    name: str
    run: Callable[..., Any]
    shares_memory: bool  # whether a result may be a view of an operand
    is_pure: bool  # whether it may go when nothing reads its results
    function: FunctionBodies | None = None

    def __post_init__(self) -> None:
        self.__name__ = self.name

    def __call__(self, *operands: Any) -> Any:
        return self.run(*operands)
