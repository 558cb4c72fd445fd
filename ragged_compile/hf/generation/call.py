"""The ``generate`` that an accelerated model has, and its way back to the stock one.

Pickles of accelerated models name this module and `PagedGenerate`.
"""

from __future__ import annotations

import functools
import threading
import warnings
from typing import Any

from ragged_compile import ops
from ragged_compile.options import Options

from .. import libraries
from ..methods import Compiling
from ..overrides import Override, routes
from .attempt import Attempt, Engine
from .checks import Unsupported
from .graphs import Compiled
from .search import HOOKS, Search

_installing = threading.Lock()


class PagedGenerate(Compiling):
    saved = (*Compiling.saved, "prefix_cache_tokens", "token_budget")
    token_budget: int | None = None
    notices: tuple[str, ...] = ()  # what has run the stock way, and why
    latest_notices: tuple[str, ...] = ()  # those of the last call that ended
    has_fallen_back = False  # whether that call's own search ran the stock way

    def __init__(
        self,
        model: Any,
        options: Options,
        prefix_cache_tokens: int,
        token_budget: int | None = None,
    ) -> None:
        super().__init__(model, "generate", options)
        self.prefix_cache_tokens, self.token_budget = prefix_cache_tokens, token_budget

    @functools.cached_property
    def engine(self) -> Engine:
        shelves = Compiled.of(self.options)._asdict().items()
        compiled = Compiled(*(self.shelve(name, graphs) for name, graphs in shelves))
        engine = Engine(self.options, compiled, self.prefix_cache_tokens, self.token_budget)
        return vars(self).setdefault("engine", engine)  # threads that race must get the same one

    def install(self) -> None:
        super().install()
        self._install_hooks()

    def _install_hooks(self) -> None:
        """The methods through which the search reaches us. At other times they are the class's."""
        wanted = [(self.owner, name) for name in ("forward", *HOOKS)]
        for owner, name in (*wanted, (libraries.encoder_of(self.owner), "forward")):
            if hasattr(type(owner), name) and name not in vars(owner):
                with _installing:
                    if name not in vars(owner):
                        Override(owner, name).install()

    def run(self, /, *args: Any, **keywords: Any) -> Any:
        self._install_hooks()
        attempt = Attempt(self.owner, self.engine)
        search, refusal = Search(attempt), attempt.state.refusal
        if self.replaced is not None:
            refusal = Unsupported("this model already had a generate of its own")
        ops.start_build()
        token = routes.set(attempt.routes() | ({} if refusal else search.routes()))
        try:
            result = self.stock()(*args, **keywords)
            search.end()
        finally:
            search.leave_budget()
            routes.reset(token)
        if refusal is None and not search.has_begun:
            refusal = Unsupported(f"{type(self.owner).__name__} has a search of its own")
        if refusal is not None:
            attempt.note_fallback("generate", refusal)
        self.latest_notices = tuple(attempt.notices)
        self.has_fallen_back = "generate" in attempt.fallbacks.values()
        # Only now, so that bad input gets the model's own error and nothing else.
        for notice in self.latest_notices:
            if notice not in self.notices:
                self.notices += (notice,)
                warnings.warn(attempt.warning_for(notice), stacklevel=3)
        return result
