"""The ``generate`` that an accelerated model has, and its way back to the stock one."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule
from transformers.modeling_outputs import BaseModelOutput

from ragged_compile import ops
from ragged_compile._torch.layers import compile_for_layers, tracing_layers
from ragged_compile.backend import compile_graph
from ragged_compile.options import Options

from .decoder import Compiled, PagedDecoder
from .layer import run_block, run_encoder
from .proxy import Unsupported, check_modules, path_of, shadow
from .replay import replayable

# Settings under which generate does more with the model than step it and reorder its beams.
_STOCK_ONLY = (
    "assistant_early_exit",
    "assistant_model",
    "custom_generate",
    "dola_layers",
    "is_assistant",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
# Checking every size again after the guards takes 2% of a step.
_INDUCTOR = {"size_asserts": False}
# A step's norms and additions are over before another thread could wake and take a share.
_INDUCTOR_FOR_STEPS = {**_INDUCTOR, "cpp.min_chunk_size": 16384}

_generating: ContextVar[frozenset[Any]] = ContextVar("generating", default=frozenset())


def is_generating(module: Any) -> bool:
    """Whether this thread is in ``generate``, and so wants the module's stock ``forward``."""
    return module in _generating.get()


class PagedGenerate:
    """An object, not a closure, so that a pickle or a deep copy of the model gets its own."""

    def __init__(self, model: Any, options: Options, replaced: Any = None) -> None:
        self.model, self.options, self.replaced = model, options, replaced
        self.warned: set[str] = set()
        # Why a graph could not be built, which would take as long to find out again.
        self.obstacle: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"model": self.model, "replaced": self.replaced}
        return PagedGenerate, (None, self.options), state

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).generate.__get__(self.model))

    @functools.cached_property
    def compiled(self) -> Compiled:
        return Compiled(
            first_block=self._compile(run_block, _INDUCTOR),
            later_block=self._compile(run_block, _INDUCTOR_FOR_STEPS),
            encoder=self._compile(run_encoder, _INDUCTOR),
        )

    def _compile(self, function: Callable[..., Any], inductor: Mapping[str, Any]) -> Any:
        # A layer's outputs feed the next layer, so every position of them counts.
        options = dataclasses.replace(
            self.options, padding="exact", inductor={**inductor, **self.options.inductor}
        )

        def ragged(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return replayable(module, compile_graph(module, inputs, options))

        return compile_for_layers(function, ragged)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        modules = dict(self.model.named_modules())
        token = _generating.set(frozenset(modules.values()))
        try:
            return self._generate(modules, args, keywords)
        finally:
            _generating.reset(token)

    def _generate(self, modules: Mapping[str, Any], args: Any, keywords: Any) -> Any:
        model = self.model
        generate = type(model).generate
        try:
            self._check_call(generate, args, keywords)
            check_modules(modules)
        except Unsupported as reason:
            self.warn(str(reason))
            if self.replaced is not None:
                return self.replaced(*args, **keywords)
            return generate(model, *args, **keywords)

        ops.start_build()
        call = _Call(self, modules)
        try:
            with tracing_layers():
                result = generate(call.front(), *args, **keywords)
        finally:
            call.finish()
        if call.paged_cache is not None and getattr(result, "cache", None) is call.paged_cache:
            result.cache = call.stock_cache
        return result

    def warn(self, reason: str) -> None:
        if reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(
                f"ragged_compile: generate runs the stock way, because {reason}.", stacklevel=4
            )

    def _check_call(self, generate: Any, args: Any, keywords: Mapping[str, Any]) -> None:
        model = self.model
        if self.obstacle is not None:
            raise Unsupported(self.obstacle)
        if self.replaced is not None:
            raise Unsupported("this model already had a generate of its own")
        if model.device.type != "cpu":
            raise Unsupported(f"there are no kernels for {model.device.type}")
        if hasattr(model, "_reorder_cache"):
            raise Unsupported("the model reorders its cache in its own way")
        names = list(inspect.signature(generate).parameters)[1:]
        given = {**dict(zip(names, args)), **keywords}
        configs = (given.get("generation_config"), model.generation_config, model.config)
        for name in _STOCK_ONLY:
            found = [given.get(name), *(getattr(config, name, None) for config in configs)]
            if next((setting for setting in found if setting is not None), None):
                raise Unsupported(f"{name} is set")
        if given.get("cache_implementation") == "paged":
            raise Unsupported("cache_implementation asks for continuous batching")


class _Call:
    """Takes the forward passes of one call of the stock ``generate``."""

    def __init__(self, owner: PagedGenerate, modules: Mapping[str, Any]) -> None:
        self.owner, self.modules = owner, modules
        self.stock = owner.model
        self.decoder: PagedDecoder | None = None
        self.stock_cache: Any = None
        self.paged_cache: Any = None
        self.has_begun = False

    def front(self) -> Any:
        """The model as ``generate`` is to see it."""
        model = self.owner.model
        forwards: dict[str, Any] = {"": self.forward}
        if model.config.is_encoder_decoder and (path := path_of(self.modules, model.get_encoder())):
            forwards[path] = self.encode
        return shadow(model, forwards)

    def finish(self) -> None:
        if self.decoder is not None:
            self.decoder.state.hand_back()
            self.decoder = None

    def forward(self, *args: Any, **inputs: Any) -> Any:
        is_first, self.has_begun = not self.has_begun, True
        cache = inputs.get("cache")
        # A logits processor may call the model too, with a cache of its own.
        if not is_first and (self.decoder is None or cache is not self.paged_cache):
            return self.stock(*args, **inputs)
        try:
            if self.decoder is not None:
                return self.decoder.step(inputs)
            if args or cache is None:
                raise Unsupported("the model is called without a cache")
            return self._begin(inputs)
        except Exception as error:
            if self.decoder is not None:
                inputs["cache"] = self.stock_cache
                self.finish()
            failure = error
        # Bad input fails here as well, with the model's own message.
        output = self.stock(*args, **inputs)
        self._report(failure)
        return output

    def encode(self, *args: Any, **inputs: Any) -> Any:
        encoder = self.stock.get_encoder()
        given = {name for name, found in inputs.items() if found is not None and found is not False}
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if args or ids is None or given - {"input_ids", "attention_mask", "return_dict"}:
            return encoder(*args, **inputs)
        # A row that is all padding attends to its padding.
        if mask is not None and not (mask.any(-1).all() and torch.equal(mask, mask.bool())):
            return encoder(**inputs)
        try:
            return BaseModelOutput(self.owner.compiled.encoder(encoder, ids, mask))
        except Exception as error:
            failure = error
        output = encoder(**inputs)
        self._report(failure)
        return output

    def _begin(self, inputs: Mapping[str, Any]) -> Any:
        owner = self.owner
        decoder = PagedDecoder(
            owner.model, self.modules, inputs["cache"], owner.compiled, owner.options
        )
        output = decoder.first_step(inputs)
        self.decoder, self.stock_cache = decoder, inputs["cache"]
        self.paged_cache = decoder.state.cache
        return output

    def _report(self, failure: Exception) -> None:
        if isinstance(failure, Unsupported):
            self.owner.warn(str(failure))
            return
        summary = " ".join(str(failure).strip().splitlines()[:2])
        self.owner.obstacle = f"a layer could not be compiled ({type(failure).__name__}: {summary})"
        self.owner.warn(self.owner.obstacle)
