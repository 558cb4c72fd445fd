"""One call of ``generate``: its encoder, its way back to the stock code, and its notices."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_compile.hf.independence import Obstacles, of_generator
from ragged_compile.hf.libraries import encoder_of
from ragged_compile.options import Options, is_strict

from . import checks
from .budget import Budget
from .checks import Unsupported
from .eager import EagerKernels
from .failures import Failures, reason_for
from .graphs import Compiled
from .prefix_cache import PrefixCache
from .saved_state import SavedState
from .state import Known, ModelState

_MOST_KNOWN = 8
# A model that changes more often in one call changes itself, and is not recorded at each step.
_MOST_CHANGES = 2


class Engine:
    """What the calls of one model share."""

    def __init__(
        self, options: Options, compiled: Compiled, prefix_cache_tokens: int, budget: int | None
    ) -> None:
        self.options, self.compiled, self.failures = options, compiled, Failures()
        self.prefix_cache = PrefixCache(prefix_cache_tokens) if prefix_cache_tokens else None
        self.unlinked: dict[Hashable, str] = {}  # the kinds of step that are not one program
        self.known: list[Known] = []
        self._latest: ModelState | None = None
        self.budget = Budget(budget)
        self.forget_batches()
        _engines.add(self)

    def forget_batches(self) -> None:
        self.admitting = threading.Lock()
        # Each `RunningBatch` lives for as long as it has a member.
        self.batches: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def state_of(self, model: Any) -> ModelState:
        state = self._latest
        if state is None or state.model is not model or not state.holds():
            state = self._latest = ModelState(model, self.known)
            others = [known for known in self.known if known is not state.known]
            self.known = [state.known, *others][:_MOST_KNOWN]
        return state


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _forget_threads() -> None:
    """In a forked child, the other threads' calls will never end."""
    for engine in _engines:
        engine.budget.forget_threads()
        engine.forget_batches()
        if (store := engine.prefix_cache) is not None and store.is_in_use:
            engine.prefix_cache = PrefixCache(store.limit)


os.register_at_fork(after_in_child=_forget_threads)


class Attempt:
    def __init__(self, model: Any, engine: Engine) -> None:
        self.model, self.engine, self.state = model, engine, engine.state_of(model)
        self.options, self.compiled = engine.options, engine.compiled
        self.notices: dict[str, str] = {}  # each with any advice
        self.fallbacks: dict[str, str] = {}  # the part that runs the stock way, by its notice
        self._changes = 0
        self.kernels = EagerKernels(self.state.addresses, self.options)
        # Whisper encodes its audio again after it has told the language, and at each temperature.
        self._last_audio: tuple[Tensor, Any] | None = None

    def routes(self) -> dict[tuple[int, str], Callable[..., Any]]:
        """A module that was accelerated by itself runs its stock code meanwhile."""
        modules = self.state.modules.values()
        found = {(id(module), "forward"): _call for module in modules if "forward" in vars(module)}
        outer = self.model, encoder_of(self.model)
        return found | {(id(module), "forward"): self.run_eagerly for module in outer}

    def run_eagerly(self, stock: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        with self.kernels:
            return stock(*args, **keywords)

    def follow_changes(self) -> bool:
        """Whether the model is not what it was. Raises `Unsupported` if it now has to run stock."""
        before = self.state
        if not before.holds():
            self._changes += 1
            if self._changes <= _MOST_CHANGES:
                self.state = self.engine.state_of(self.model)
            else:
                self.state = ModelState(self.model, None)
        if self.state.refusal is not None:
            raise copy.copy(self.state.refusal)
        if self.state.known is not before.known:
            self._last_audio = None
        if self.state is not before:
            self.kernels.addresses = self.state.addresses
        return self.state.known is not before.known

    @functools.cached_property
    def takes_a_mask(self) -> bool:
        """Whether ``attention_mask`` is the decoder's."""
        takes = inspect.signature(self.model.forward).parameters
        return "attention_mask" in takes and not self.model.config.is_encoder_decoder

    def obstacles(self, inputs: Mapping[str, Any]) -> Obstacles:
        """To what may be done with a batch."""
        is_text = self.model.main_input_name == "input_ids" or "encoder_outputs" not in inputs
        outputs = None if is_text else inputs["encoder_outputs"]
        return self.state.known.prove(lambda: of_generator(self.model, outputs))

    def note(self, what: str, failure: Exception) -> str:
        notice = f"{what}, because {reason_for(failure)}"
        self.notices[notice] = getattr(failure, "advice", "")
        return notice

    def note_fallback(self, part: str, failure: Exception) -> None:
        self.fallbacks[self.note(f"{part} runs the stock way", failure)] = part

    def warning_for(self, notice: str) -> str:
        """With what is lost, and what to do."""
        precision, lost = self.options.precision, ""
        if notice in self.fallbacks:
            kept = "Its linear layers still run on our kernels"
            kept += f", in {precision}" * (precision != "full")
            if not self.kernels.calls:
                kept = "It runs at stock speed"
                kept += f', and precision="{precision}" is not applied' * (precision != "full")
            lost = f"{kept}. It pays for padding and for copies of the KV cache."
        return " ".join(filter(None, (f"ragged_compile: {notice}.", lost, self.notices[notice])))

    def fall_back(
        self, part: str, kind: Hashable, failure: Exception, run_stock: Callable[[], Any]
    ) -> Any:
        # Bad input fails here as well, with the model's own message.
        output = run_stock()
        if is_strict() and not isinstance(failure, Unsupported):
            raise failure
        self.engine.failures.add(kind, failure)
        self.note_fallback(part, failure)
        return output

    def kind_of(self, inputs: Mapping[str, Any]) -> Hashable:
        """Calls of one kind are likely to need the same graphs."""
        tensors = tuple(
            (name, given.dtype, tuple(size == 1 for size in given.shape))
            for name, given in inputs.items()
            if isinstance(given, Tensor)
        )
        autocast = torch.is_autocast_enabled(self.model.device.type)
        return tensors, self.state.classes, self.model.dtype, autocast, self.state.is_training

    def encode(self, stock: Callable[..., Any], /, *args: Any, **inputs: Any) -> Any:
        encoder, kind = self.model.get_encoder(), self.kind_of(inputs)
        saved = SavedState(encoder.modules())
        try:
            self.follow_changes()
            name = self.model.main_input_name
            given, mask = _encoder_inputs(name, args, inputs)
            # The search edits the outputs that it is given.
            if mask is None and self._last_audio and torch.equal(self._last_audio[0], given):
                return copy.copy(self._last_audio[1])
            self.engine.failures.check(kind)
            is_padded = name == "input_ids" and mask is not None
            pads_are_unread = is_padded and self.obstacles({}).padding is None
            with checks.refusing_randomness(self.state.is_training):
                outputs = self.compiled.encoder(encoder, name, given, mask, pads_are_unread)
            self.engine.failures.forget(kind)
            self._last_audio = (given.clone(), copy.copy(outputs)) if mask is None else None
            return outputs
        except Exception as error:
            failure = error
        saved.restore()
        return self.fall_back(
            "the encoder", kind, failure, lambda: self.run_eagerly(stock, *args, **inputs)
        )


def _call(stock: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    return stock(*args, **keywords)


def _encoder_inputs(
    name: str, args: Sequence[Any], inputs: Mapping[str, Any]
) -> tuple[Tensor, Tensor | None]:
    for other, given in inputs.items():
        is_known = other in (name, "attention_mask", "return_dict")
        if not is_known and given is not None and given is not False:
            raise Unsupported(f"it is given {other}")
    given = args[0] if len(args) == 1 and name not in inputs else inputs.get(name)
    if len(args) > 1 or not isinstance(given, Tensor):
        raise Unsupported(f"it is not given {name}")
    mask = inputs.get("attention_mask")
    if name != "input_ids":
        return given.contiguous(), mask
    # A sequence that is all padding attends to its padding.
    if mask is not None and not (mask.any(-1).all() and torch.equal(mask, mask.bool())):
        raise Unsupported("attention_mask has an empty sequence, or values other than 0 and 1")
    return given, mask
