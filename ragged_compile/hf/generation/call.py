"""The ``generate`` that an accelerated model has, and its way back to the stock one.

Pickles of accelerated models name this module and `PagedGenerate`.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import DynamicCache, GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from ragged_compile import ops
from ragged_compile._torch.compiler import inductor_defaults
from ragged_compile._torch.layers import compile_for_layers, tracing_layers
from ragged_compile._torch.modules import proxy_of
from ragged_compile.backend import attend_frames, compile_graph
from ragged_compile.hf.methods import generating
from ragged_compile.hf.overrides import Override
from ragged_compile.options import Options, is_strict

from . import checks
from .cache import held_dtype
from .checks import Unsupported
from .decoder import Compiled, PagedDecoder
from .failures import Failures, reason_for
from .layer import run_encoder, run_layer
from .proxy import path_of, with_forwards
from .replay import replayable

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
    def __init__(self, model: Any, options: Options) -> None:
        super().__init__(model, "generate")
        self.options = options
        self.notices: list[str] = []  # what has run the stock way, and why
        self.failures = Failures()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"model": self.owner, "replaced": self.replaced, "is_active": self.is_active}
        return PagedGenerate, (None, self.options), state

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

        def ragged(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            # Among the options, these settings would select Inductor.
            with inductor_defaults(inductor):
                return replayable(module, compile_graph(module, inputs, options))

        attend_frames(ragged, options)
        return compile_for_layers(function, ragged)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not self.is_active:
            return self.stock()(*args, **keywords)
        modules = dict(self.owner.named_modules())
        token = generating.set(frozenset(modules.values()))
        notices: list[str] = []
        try:
            result = self._generate(modules, notices, args, keywords)
        finally:
            generating.reset(token)
        # Only now, so that bad input gets the model's own error and nothing else.
        for notice in notices:
            if notice not in self.notices:
                self.notices.append(notice)
                warnings.warn(f"ragged_compile: {notice}.", stacklevel=2)
        return result

    def _generate(
        self, modules: Mapping[str, nn.Module], notices: list[str], args: Any, keywords: Any
    ) -> Any:
        try:
            if self.replaced is not None:
                raise Unsupported("this model already had a generate of its own")
            checks.check_model(self.owner, modules)
        except Unsupported as reason:
            notices.append(_notice("generate", reason))
            return self.stock()(*args, **keywords)

        has_searched = False

        def search(*args: Any, **keywords: Any) -> Any:
            nonlocal has_searched
            has_searched = True
            return _Search(self, modules, notices).run(args, keywords)

        proxy = proxy_of(self.owner, _Searching)
        proxy.paged_search = search
        result = type(proxy).generate(proxy, *args, **keywords)
        if not has_searched:
            own_search = Unsupported(f"{type(self.owner).__name__} has a search of its own")
            notices.append(_notice("generate", own_search))
        return result


class _Search:
    """Takes over the forward passes of one run of transformers' search loop."""

    def __init__(
        self, generate: PagedGenerate, modules: Mapping[str, nn.Module], notices: list[str]
    ) -> None:
        self.generate, self.model = generate, generate.owner
        self.modules, self.notices = modules, notices
        self.is_training = any(module.training for module in modules.values())
        self.decoder: PagedDecoder | None = None
        self.kind: Hashable = None  # of the decoder's first inputs
        self.is_guided = self.has_fallen_back = False

    def run(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        settings = checks.settings_of(self.model, args, keywords)
        try:
            checks.check_settings(self.model, settings)
        except Unsupported as reason:
            self.notices.append(_notice("generate", reason))
            return GenerationMixin.generate(self.model, *args, **keywords)

        self.is_guided = settings.get("guidance_scale", 1) != 1
        ops.start_build()
        try:
            with tracing_layers():
                result = GenerationMixin.generate(self._proxy_model(), *args, **keywords)
            if self.decoder is not None:
                self.generate.failures.forget(self.kind)
                if getattr(result, "cache", None) is self.decoder.state.cache:
                    result.cache = self.decoder.state.stock
            return result
        finally:
            self._write_back()

    def _proxy_model(self) -> Any:
        forwards: dict[str, Callable[..., Any]] = {"": self._forward}
        encoder = self.model.get_encoder() if self.model.config.is_encoder_decoder else None
        if path := path_of(self.modules, encoder):
            forwards[path] = self._encode
        return with_forwards(self.model, forwards)

    def _write_back(self) -> None:
        if self.decoder is not None:
            self.decoder.state.write_back()
            self.decoder = None

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        decoder = self.decoder
        is_step = decoder is not None and inputs.get("cache") is decoder.state.cache
        if self.has_fallen_back:
            return self.model(*args, **inputs)
        if self.is_guided and decoder is not None and not is_step:
            reason = Unsupported("it has a cache of its own")
            self.notices.append(_notice("the second pass of guidance_scale", reason))
            return self.model(*args, **inputs)
        try:
            if decoder is not None and is_step:
                return decoder.step(inputs)
            return self._prefill(args, inputs)
        except Exception as error:
            failure = error
        if decoder is not None and is_step:
            inputs["cache"] = decoder.state.stock
        self._write_back()
        self.has_fallen_back = True
        return self._fall_back("generate", self.kind, failure, lambda: self.model(*args, **inputs))

    def _prefill(self, args: Sequence[Any], inputs: Mapping[str, Any]) -> Any:
        """It can come twice: Phi-3 drops its cache when the text outgrows its short RoPE."""
        self._write_back()
        model, cache = self.model, inputs.get("cache")
        if cache is None and inputs.get("use_cache") and _makes_dynamic_cache(model):
            cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        if args or cache is None:
            raise Unsupported("the model is called without a cache")
        self.kind = (self._kind_of(inputs), held_dtype(cache))
        self.generate.failures.check(self.kind)
        compiled, options = self.generate.compiled, self.generate.options
        decoder = PagedDecoder(model, self.modules, cache, compiled, options)
        with checks.refusing_randomness(self.is_training):
            output = decoder.prefill(inputs)
        self.decoder = decoder
        return output

    def _encode(self, *args: Any, **inputs: Any) -> Any:
        encoder, kind = self.model.get_encoder(), self._kind_of(inputs)
        try:
            ids, mask = _encoder_inputs(args, inputs)
            self.generate.failures.check(kind)
            with checks.refusing_randomness(self.is_training):
                hidden = self.generate.compiled.encoder(encoder, ids, mask)
            self.generate.failures.forget(kind)
            return BaseModelOutput(hidden)
        except Exception as error:
            failure = error
        return self._fall_back("the encoder", kind, failure, lambda: encoder(*args, **inputs))

    def _fall_back(
        self, part: str, kind: Hashable, failure: Exception, run_stock: Callable[[], Any]
    ) -> Any:
        # Bad input fails here as well, with the model's own message.
        output = run_stock()
        if is_strict() and not isinstance(failure, Unsupported):
            raise failure
        self.generate.failures.add(kind, failure)
        self.notices.append(_notice(part, failure))
        return output

    def _kind_of(self, inputs: Mapping[str, Any]) -> Hashable:
        """Calls of one kind are likely to need the same graphs."""
        tensors = tuple(
            (name, given.dtype, tuple(size == 1 for size in given.shape))
            for name, given in inputs.items()
            if isinstance(given, Tensor)
        )
        classes = tuple(map(type, self.modules.values()))
        autocast = torch.is_autocast_enabled(self.model.device.type)
        return tensors, classes, self.model.dtype, autocast, self.is_training


def _makes_dynamic_cache(model: Any) -> bool:
    """Whether the model, when it is given no cache, starts a `DynamicCache`."""
    return not model.config.is_encoder_decoder and model._supports_default_dynamic_cache()


def _encoder_inputs(args: Sequence[Any], inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
    for name, given in inputs.items():
        is_known = name in ("input_ids", "attention_mask", "return_dict")
        if not is_known and given is not None and given is not False:
            raise Unsupported(f"it is given {name}")
    if args or inputs.get("input_ids") is None:
        raise Unsupported("it is not given input_ids")
    mask = inputs.get("attention_mask")
    # A sequence that is all padding attends to its padding.
    if mask is not None and not (mask.any(-1).all() and torch.equal(mask, mask.bool())):
        raise Unsupported("attention_mask has an empty sequence, or values other than 0 and 1")
    return inputs["input_ids"], mask


def _notice(part: str, failure: Exception) -> str:
    return f"{part} runs the stock way, because {reason_for(failure)}"
