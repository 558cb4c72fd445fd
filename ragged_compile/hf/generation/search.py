"""Takes over the forward passes of transformers' search, which a call may run several times."""

from __future__ import annotations

import functools
import inspect
import math
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from transformers import DynamicCache, GenerationMixin

from ..independence import Obstacles
from ..libraries import encoder_of
from ..merging import NotBatched, lanes
from ..versions import CACHE
from . import checks, finished, joining, prefill
from .attempt import Attempt
from .budget import Ticket
from .cache import held_dtype
from .checks import Unsupported
from .decoder import PagedDecoder
from .processors import quicker
from .prompts import Prompts
from .reuse import Reuse
from .saved_state import SavedState

# A search calls the first three once each, in this order, and the last before each of its steps.
HOOKS = (
    "_extract_generation_mode_kwargs",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_has_unfinished_sequences",
)
# The search hands these on to the model, for which they are not meant.
_STRAY_INPUTS = ("tokenizer", "assistant_tokenizer")
_BETWEEN = ("ragged_compile.hf.", "torch.nn.modules.module")


class Search:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.model = attempt, attempt.model
        self.has_begun = False
        self.settings: dict[str, Any] = {}
        self.is_paged = False  # from the last hook until a fallback
        self.prompts: Prompts | None = None  # once the prefill has run
        self.sequences: finished.LiveSequences | None = None
        self.criteria: finished.Watching | None = None
        self.kind: Hashable = None  # of the decoder's first inputs
        self.stray: set[str] = set()
        # Whether to save the model's state before a pass: until a step has left it as it was.
        self.may_change = True
        self.ticket = Ticket(0)
        self.may_join = False  # a running batch

    def routes(self) -> dict[tuple[int, str], Callable[..., Any]]:
        own: list[Any] = [
            self._forward,
            self._begin,
            self._choose_processors,
            self._choose_criteria,
            self._goes_on,
        ]
        found = {(id(self.model), name): route for name, route in zip(("forward", *HOOKS), own)}
        if (encoder := encoder_of(self.model)) is not None:
            found[id(encoder), "forward"] = self.attempt.encode
        return found

    def end(self) -> None:
        if self.prompts is not None:
            self.attempt.engine.failures.forget(self.kind)
            self.prompts.reuse.keep()
        self.prompts = self.sequences = self.criteria = None
        self.is_paged = self.may_join = False
        self.leave_budget()

    def leave_budget(self) -> None:
        self.attempt.engine.budget.release(self.ticket)

    def _begin(self, stock: Any, custom_generate: Any, given: Any, *others: Any) -> Any:
        self.end()
        self.has_begun = True
        self.settings = {"custom_generate": custom_generate, **given}
        found = stock(custom_generate, given, *others)
        self.settings |= found
        self._check(checks.settings_of(self.model, self.settings))
        return found

    def _choose_processors(self, stock: Any, /, **given: Any) -> Any:
        self.settings = vars(given["generation_config"]) | self.settings
        self.settings["logits_processor"] = given["logits_processor"]
        config, prompts = given["generation_config"], given["encoder_input_ids"]
        length = given["input_ids_seq_length"]
        answers = max(config.num_beams or 1, config.num_return_sequences or 1)
        new = answers * max(config.max_length - length, 0)
        is_audio = self.model.config.is_encoder_decoder and prompts.is_floating_point()
        length = length if is_audio else max(length, prompts.shape[1])
        self.ticket.tokens = len(prompts) * (length + new)
        self.attempt.engine.budget.admit(self.ticket, length)
        return quicker(stock(**given))

    def _choose_criteria(self, stock: Any, /, **given: Any) -> Any:
        self.settings["stopping_criteria"] = given["stopping_criteria"]
        self.settings = settings = checks.settings_of(self.model, self.settings)
        self.is_paged, criteria = self._check(settings), stock(**given)
        if stray := settings.keys() & _STRAY_INPUTS:
            self.stray = stray - inspect.signature(self.model.forward).parameters.keys()
        # The search pads an ended sequence only if some criterion has an end token.
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        if self.is_paged and not self._is_drafted and settings.get("num_beams", 1) == 1:
            criteria, self.may_join = finished.Watching(criteria), self.attempt.options.merge
            self.criteria = criteria if pads and finished.are_results_unread(settings) else None
        return criteria

    def _goes_on(self, stock: Any, has_ended: Any, /, *args: Any, **keywords: Any) -> Any:
        """With more searches than the cores can run, it takes its steps in a running batch."""
        is_due = self.may_join and not (has_ended or self.may_change)
        if is_due and self.prompts is not None and self.attempt.engine.budget.searches > lanes():
            loop = _calling_frame()
            try:
                if self.attempt.state.holds() and self.prompts.decoder.state.follow():
                    has_ended = joining.stay(self.prompts, self.ticket, self.settings, loop)
                    self.may_join, has_ended = has_ended is None, bool(has_ended)
            except NotBatched as reason:
                self.may_join = False
                reason.log("generate")
        return stock(has_ended, *args, **keywords)

    def _check(self, settings: Mapping[str, Any]) -> bool:
        try:
            checks.check_settings(self.model, settings)
        except Unsupported as reason:
            self.attempt.note_fallback("generate", reason)
            return False
        return True

    @property
    def _is_drafted(self) -> bool:
        return bool(self.settings.keys() & {"assistant_model", "prompt_lookup_num_tokens"})

    def _forward(self, stock: Any, /, *args: Any, **inputs: Any) -> Any:
        self.ticket.idle_since = math.inf
        try:
            return self._run_pass(stock, args, inputs)
        finally:
            self.ticket.idle_since = time.monotonic()

    def _run_pass(self, stock: Any, args: Sequence[Any], inputs: Mapping[str, Any]) -> Any:
        stock = functools.partial(self.attempt.run_eagerly, stock)
        if not self.is_paged:
            return stock(*args, **inputs)
        # A logits processor may call the model too, and gets the stock result.
        if _calling_frame().f_globals.get("__name__") != GenerationMixin.__module__:
            if self.settings.get("guidance_scale", 1) != 1:
                reason = Unsupported("it has a cache of its own")
                self.attempt.note_fallback("the second pass of guidance_scale", reason)
            return stock(*args, **inputs)
        state, saved = self.prompts.decoder.state if self.prompts is not None else None, None
        # If a callback has got at the keys and values, they are taken in again.
        is_step = state is not None and inputs.get(CACHE) is state.stock and state.follow()
        try:
            if self.attempt.follow_changes() and self.prompts is not None:
                self._forget_proofs()
            saved = SavedState(self.attempt.state.modules.values()) if self.may_change else None
            checks.check_step(inputs)
            used = {name: given for name, given in inputs.items() if name not in self.stray}
            output = self._step(used) if is_step else self._prefill(args, used)
            if is_step and saved is not None:
                self.may_change = saved.has_changed
            assert self.prompts is not None
            state = self.prompts.decoder.state
            state.show()
            output[CACHE] = state.stock
            return output
        except Exception as error:
            if self.prompts is not None and self.prompts.decoder.state.recurrent.is_spoiled:
                raise
            failure = error
        if saved is not None:
            saved.restore()
        self._forget_proofs()
        self.prompts, self.is_paged = None, False
        return self.attempt.fall_back(
            "generate", self.kind, failure, lambda: stock(*args, **inputs)
        )

    def _forget_proofs(self) -> None:
        """Run every sequence again, and keep nothing for later calls."""
        if self.prompts is not None:
            self.prompts.reuse.store = None
            if self.sequences is not None and self.sequences.restore():
                self.prompts.decoder.state.show()
        self.sequences = None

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
        self._forget_proofs()
        attempt, model, cache = self.attempt, self.model, inputs.get(CACHE)
        self.prompts = None
        if cache is None and inputs.get("use_cache") and _makes_dynamic_cache(model):
            cache = DynamicCache(config=model.config.get_text_config(decoder=True))
        if args or cache is None:
            raise Unsupported("the model is called without a cache")
        self.kind = (attempt.kind_of(inputs), held_dtype(cache))
        attempt.engine.failures.check(self.kind)
        decoder, store = PagedDecoder(attempt, cache, self._is_drafted), attempt.engine.prefix_cache
        if prefill.has_other_modalities(inputs, model.config):
            # Such a model may also keep state of its own for each sequence.
            obstacles = Obstacles(*["the model reads more than text"] * 3)
        elif (unknown := prefill.unknown_input(inputs)) is not None:
            obstacles = Obstacles(*[unknown] * 3)
        elif store is None and len(prefill.new_tokens(inputs)) == 1 and not _is_padded(inputs):
            obstacles = Obstacles(*["there is nothing to save"] * 3)
        else:
            obstacles = attempt.obstacles(inputs)
        prompts = Prompts(
            decoder, Reuse(decoder, store, store and attempt.state.identity), obstacles
        )
        with (
            checks.refusing_randomness(attempt.state.is_training),
            decoder.state.recurrent.kept_on_failure(),
        ):
            output = prompts.run(inputs)
        if store is not None and prompts.why_not_stored is not None:
            attempt.note("the prefix cache is not used", prompts.why_not_stored)
        self.prompts = prompts
        attempt.engine.budget.token_bytes = decoder.state.token_bytes
        if not obstacles.sequences:
            self.sequences = finished.LiveSequences(decoder.state.with_rows, prompts.reuse.keep)
        return output


def _calling_frame() -> Any:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    return frame


def _is_padded(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("attention_mask") is not None and not inputs["attention_mask"].all()


def _makes_dynamic_cache(model: Any) -> bool:
    """Whether the model, when it is given no cache, starts a `DynamicCache`."""
    return not model.config.is_encoder_decoder and model._supports_default_dynamic_cache()
