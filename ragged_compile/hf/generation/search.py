"""Takes over the forward passes of one run of transformers' search loop."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from transformers import DynamicCache, GenerationMixin

from ..independence import Obstacles
from ..versions import CACHE
from . import checks, finished, prefill
from .attempt import Attempt
from .cache import held_dtype
from .checks import Unsupported
from .decoder import PagedDecoder
from .processors import quicker
from .prompts import Prompts
from .proxy import with_forwards
from .reuse import Reuse
from .saved_state import SavedState

# The prefill and the first step. Later steps run the same code as the first.
_PASSES_TO_WATCH = 2
# The search hands these on to the model, for which they are not meant.
_STRAY_INPUTS = ("tokenizer", "assistant_tokenizer")


class _Hooks(GenerationMixin):
    """The last base of the proxy that searches."""

    __slots__ = ("paged_search",)

    def _get_logits_processor(self, *args: Any, **keywords: Any) -> Any:
        found = super()._get_logits_processor(*args, **keywords)
        return type(found)(map(quicker, found))

    def _get_stopping_criteria(self, *args: Any, **keywords: Any) -> Any:
        return self.paged_search.watch(super()._get_stopping_criteria(*args, **keywords))


class Search:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.model = attempt, attempt.model
        self.settings: Mapping[str, Any] = {}
        self.prompts: Prompts | None = None  # once the prefill has run
        self.sequences: finished.LiveSequences | None = None
        self.criteria: finished.Watching | None = None
        self.kind: Hashable = None  # of the decoder's first inputs
        self.has_fallen_back = False
        # How many more passes to save the model's state for, unless one of them changes it.
        self.passes_to_watch = _PASSES_TO_WATCH

    def run(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        self.settings = checks.settings_of(self.model, args, keywords)
        try:
            checks.check_settings(self.model, self.settings)
        except Unsupported as reason:
            self.attempt.note("generate runs the stock way", reason)
            return GenerationMixin.generate(self.model, *args, **keywords)

        proxy = with_forwards(self.model, {"": self._forward, **self.attempt.forwards}, _Hooks)
        proxy.paged_search = self
        try:
            result = GenerationMixin.generate(proxy, *args, **keywords)
            if self.prompts is not None:
                self.attempt.failures.forget(self.kind)
                self.prompts.reuse.keep()
                state = self.prompts.decoder.state
                if getattr(result, CACHE, None) is state.cache:
                    setattr(result, CACHE, state.stock)
            return result
        finally:
            self._write_back()

    def watch(self, criteria: Any) -> Any:
        """The search pads an ended sequence only if some criterion has an end token."""
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        if not pads or self._is_drafted or not finished.are_results_unread(self.settings):
            return criteria
        self.criteria = finished.Watching(criteria)
        return self.criteria

    @property
    def _is_drafted(self) -> bool:
        return bool(self.settings.keys() & {"assistant_model", "prompt_lookup_num_tokens"})

    @functools.cached_property
    def _stray(self) -> set[str]:
        given = self.settings.keys() & _STRAY_INPUTS
        return given and given - inspect.signature(self.model.forward).parameters.keys()

    def _write_back(self) -> None:
        if self.sequences is not None:
            self.sequences.restore()
        if self.prompts is not None:
            self.prompts.decoder.state.write_back(is_last=True)
        self.prompts = self.sequences = None

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        if self.has_fallen_back:
            return self.model(*args, **inputs)
        state = self.prompts.decoder.state if self.prompts is not None else None
        is_step = state is not None and inputs.get(CACHE) is state.cache
        if state is not None and not is_step and self.settings.get("guidance_scale", 1) != 1:
            reason = Unsupported("it has a cache of its own")
            self.attempt.note("the second pass of guidance_scale runs the stock way", reason)
            return self.model(*args, **inputs)
        if state is not None and is_step and state.was_touched:
            # A callback has got at the keys and values, so they are taken in again.
            inputs[CACHE], is_step = state.stock, False
        saved = SavedState(self.attempt.modules.values()) if self.passes_to_watch else None
        try:
            checks.check_step(inputs)
            used = {name: given for name, given in inputs.items() if name not in self._stray}
            output = self._step(used) if is_step else self._prefill(args, used)
            if saved is not None and not saved.has_changed:
                self.passes_to_watch -= 1
            if self.prompts is not None and self.settings.keys() & {"cache", "past_key_values"}:
                self.prompts.decoder.state.write_back()
            return output
        except Exception as error:
            failure = error
        if saved is not None:
            saved.restore()
        if state is not None and is_step:
            inputs[CACHE] = state.stock
        self._write_back()
        self.has_fallen_back = True
        return self.attempt.fall_back(
            "generate", self.kind, failure, lambda: self.model(*args, **inputs)
        )

    def _step(self, inputs: Mapping[str, Any]) -> Any:
        assert self.prompts is not None
        if self.sequences is not None and self.criteria is not None:
            inputs = self.sequences.select(inputs, self.criteria.ended)
        output = self.prompts.decoder.step(inputs)
        self.prompts.reuse.label_step(inputs)
        if self.sequences is not None:
            output.logits = self.sequences.spread(output.logits)
        return output

    def _prefill(self, args: Sequence[Any], inputs: Mapping[str, Any]) -> Any:
        """It can come twice: Phi-3 drops its cache when the text outgrows its short RoPE."""
        self._write_back()
        attempt, model, cache = self.attempt, self.model, inputs.get(CACHE)
        if cache is None and inputs.get("use_cache") and _makes_dynamic_cache(model):
            cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        if args or cache is None:
            raise Unsupported("the model is called without a cache")
        self.kind = (attempt.kind_of(inputs), held_dtype(cache))
        attempt.failures.check(self.kind)
        decoder = PagedDecoder(
            model, attempt.modules, cache, attempt.compiled, attempt.options, self._is_drafted
        )
        store = attempt.prefix_cache
        if prefill.has_other_modalities(inputs, model.config):
            # Such a model may also keep state of its own for each sequence.
            obstacles = Obstacles(*["the model reads more than text"] * 3)
        elif store is None and len(prefill.new_tokens(inputs)) == 1 and not _is_padded(inputs):
            obstacles = Obstacles(*["there is nothing to save"] * 3)
        else:
            obstacles = attempt.obstacles(inputs)
        prompts = Prompts(decoder, Reuse(decoder, store, store and attempt.state), obstacles)
        with checks.refusing_randomness(attempt.is_training):
            output = prompts.run(inputs)
        if attempt.prefix_cache is not None and prompts.why_not_stored is not None:
            attempt.note("the prefix cache is not used", prompts.why_not_stored)
        self.prompts = prompts
        if not obstacles.sequences:
            self.sequences = finished.LiveSequences(decoder.state.tables, prompts.reuse.keep)
        return output


def _is_padded(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("attention_mask") is not None and not inputs["attention_mask"].all()


def _makes_dynamic_cache(model: Any) -> bool:
    """Whether the model, when it is given no cache, starts a `DynamicCache`."""
    return not model.config.is_encoder_decoder and model._supports_default_dynamic_cache()
