"""The ``generate`` that an accelerated model has, and its way back to the stock one.

Pickles of accelerated models name this module and `PagedGenerate`.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule
from transformers import GenerationMixin

from ragged_compile import ops
from ragged_compile._torch.compiler import inductor_defaults
from ragged_compile._torch.layers import compile_for_layers, tracing_layers
from ragged_compile.backend import attend_frames, compile_graph
from ragged_compile.frontend.dynamic_scalars import ScalarTracker
from ragged_compile.hf.methods import generating
from ragged_compile.hf.overrides import Override
from ragged_compile.options import Options

from . import checks
from .attempt import Attempt
from .checks import Unsupported
from .decoder import Compiled
from .failures import Failures
from .layer import run_encoder, run_layer
from .prefix_cache import PrefixCache
from .proxy import with_forwards
from .search import Search
from .stack import replayable

# The guards have already checked every size.
_INDUCTOR = {"size_asserts": False}
# A step's norms and additions are over before another thread could wake and take a share.
_INDUCTOR_FOR_STEPS = {**_INDUCTOR, "cpp.min_chunk_size": 16384}


class _Searching(GenerationMixin):
    """The last base of a proxy. A model's own ``generate`` arrives here through ``super()``."""

    __slots__ = ("paged_search",)

    def generate(self, *args: Any, **keywords: Any) -> Any:
        return self.paged_search(*args, **keywords)


class PagedGenerate(Override):
    def __init__(self, model: Any, options: Options, prefix_cache_tokens: int = 0) -> None:
        super().__init__(model, "generate")
        self.options, self.prefix_cache_tokens = options, prefix_cache_tokens
        self.prefix_cache = PrefixCache(prefix_cache_tokens) if prefix_cache_tokens else None
        self.notices: list[str] = []  # what has run the stock way, and why
        self.latest_notices: tuple[str, ...] = ()  # those of the last call that ended
        self.failures = Failures()
        self.proofs: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"model": self.owner, "replaced": self.replaced, "is_active": self.is_active}
        return PagedGenerate, (None, self.options, self.prefix_cache_tokens), state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.owner, self.replaced = state["model"], state["replaced"]
        self.is_active = state.get("is_active", True)

    @functools.cached_property
    def compiled(self) -> Compiled:
        return Compiled(
            prefill_layer=self._compile(run_layer, _INDUCTOR),
            decode_layer=self._compile(run_layer, _INDUCTOR_FOR_STEPS),
            encoder=self._compile(run_encoder, _INDUCTOR),
        )

    def _compile(self, function: Callable[..., Any], inductor: Mapping[str, Any]) -> Any:
        # A layer's outputs feed the next layer, so every position of them counts.
        options = dataclasses.replace(self.options, padding="exact")

        scalars = ScalarTracker(floats_only=True)

        def ragged(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            scalars.restart_if_varying()
            # Among the options, these settings would select Inductor.
            with inductor_defaults(inductor):
                return replayable(module, compile_graph(module, inputs, options))

        attend_frames(ragged, options, scalars)
        return compile_for_layers(function, ragged)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not self.is_active:
            return self.stock()(*args, **keywords)
        modules = dict(self.owner.named_modules())
        token = generating.set(frozenset(modules.values()))
        attempt = Attempt(
            self.owner,
            modules,
            self.options,
            self.compiled,
            self.failures,
            self.prefix_cache,
            self.proofs,
        )
        try:
            result = self._generate(attempt, args, keywords)
        finally:
            generating.reset(token)
        self.latest_notices = tuple(dict.fromkeys(attempt.notices))
        # Only now, so that bad input gets the model's own error and nothing else.
        for notice in attempt.notices:
            if notice not in self.notices:
                self.notices.append(notice)
                warnings.warn(f"ragged_compile: {notice}.", stacklevel=2)
        return result

    def _generate(self, attempt: Attempt, args: Any, keywords: Any) -> Any:
        try:
            if self.replaced is not None:
                raise Unsupported("this model already had a generate of its own")
            checks.check_model(self.owner, attempt.modules)
        except Unsupported as reason:
            attempt.note("generate runs the stock way", reason)
            return self.stock()(*args, **keywords)

        has_searched = False

        def search(*args: Any, **keywords: Any) -> Any:
            nonlocal has_searched
            has_searched = True
            return Search(attempt).run(args, keywords)

        proxy = with_forwards(self.owner, attempt.forwards, _Searching)
        proxy.paged_search = search
        ops.start_build()
        with tracing_layers():
            result = type(proxy).generate(proxy, *args, **keywords)
        if not has_searched:
            own_search = Unsupported(f"{type(self.owner).__name__} has a search of its own")
            attempt.note("generate runs the stock way", own_search)
        return result
