"""The graphs of one function of one model. Dynamo is entered only when none of them fits."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from ragged_compile._torch import entries, tracing
from ragged_compile.cache import Bound, Shelf
from ragged_compile.options import Options, is_strict
from ragged_compile.rewrite import Refusal


class Graphs(Shelf):
    """The function takes its arguments by position, and has no defaults."""

    most: int  # graphs
    symbolic: str | None = None  # as for `tracing.with_room`
    is_one_layer = False

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(tracing.with_own_graphs(function))
        self.options = options
        self._names = function.__code__.co_varnames[: function.__code__.co_argcount]

    def compile(self) -> Callable[..., Any]:
        """The function under Dynamo, with a backend that puts its graphs on this shelf."""
        raise NotImplementedError

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return self.compile()

    @property
    def count(self) -> int:
        return entries.graphs_of(self.function.__code__)

    def bind(self, *arguments: Any) -> Bound | None:
        return self.find(dict(zip(self._names, arguments)))

    def trace(self, *arguments: Any) -> Any:
        """Run through Dynamo, which also serves the calls that have a graph break."""
        try:
            with tracing.with_room(self.most, self.symbolic, self.is_one_layer):
                return self._compiled(*arguments)
        finally:
            for bound in self.bounds:
                if bound.maker == threading.get_ident():
                    bound.maker = None

    def __call__(self, *arguments: Any) -> Any:
        bound = self.bind(*arguments)
        return self.trace(*arguments) if bound is None else bound.run(*arguments)


def why_not_traced(error: Exception) -> str:
    """For a trace that has a slower way to fall back on. When strict, a fault of ours is raised."""
    inner = getattr(error, "inner_exception", None)
    if is_strict() and inner is not None and not isinstance(inner, Refusal):
        raise error
    return tracing.cause_of(error)
