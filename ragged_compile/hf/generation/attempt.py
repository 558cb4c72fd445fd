"""One call of ``generate``: its encoder, its way back to the stock code, and its notices."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ragged_compile.hf.independence import Obstacles, of_generator
from ragged_compile.options import Options, is_strict

from . import checks
from .checks import Unsupported
from .decoder import Compiled
from .failures import Failures, reason_for
from .prefix_cache import PrefixCache, state_of
from .proxy import path_of
from .saved_state import SavedState


@dataclass
class Attempt:
    model: Any
    modules: Mapping[str, nn.Module]
    options: Options
    compiled: Compiled
    failures: Failures
    prefix_cache: PrefixCache | None
    proofs: list[tuple[object, Obstacles]]  # the latest, for the model in that state
    notices: list[str] = field(default_factory=list)
    # Whisper encodes its audio again after it has told the language, and at each temperature.
    _last_audio: tuple[Tensor, Any] | None = None

    @property
    def is_training(self) -> bool:
        return any(module.training for module in self.modules.values())

    @property
    def forwards(self) -> dict[str, Callable[..., Any]]:
        """For a proxy of the model, so that it runs the compiled encoder."""
        encoder = self.model.get_encoder() if self.model.config.is_encoder_decoder else None
        return {path: self._encode} if (path := path_of(self.modules, encoder)) else {}

    @functools.cached_property
    def state(self) -> object:
        return state_of(self.modules.values(), self.model.device)

    def obstacles(self, inputs: Mapping[str, Any]) -> Obstacles:
        """To what may be done with a batch."""
        for state, found in self.proofs:
            if state == self.state:
                return found
        is_text = self.model.main_input_name == "input_ids" or "encoder_outputs" not in inputs
        found = of_generator(self.model, None if is_text else inputs["encoder_outputs"])
        self.proofs[:] = [(self.state, found)]
        return found

    def note(self, what: str, failure: Exception) -> None:
        self.notices.append(f"{what}, because {reason_for(failure)}")

    def fall_back(
        self, part: str, kind: Hashable, failure: Exception, run_stock: Callable[[], Any]
    ) -> Any:
        # Bad input fails here as well, with the model's own message.
        output = run_stock()
        if is_strict() and not isinstance(failure, Unsupported):
            raise failure
        self.failures.add(kind, failure)
        self.note(f"{part} runs the stock way", failure)
        return output

    def kind_of(self, inputs: Mapping[str, Any]) -> Hashable:
        """Calls of one kind are likely to need the same graphs."""
        tensors = tuple(
            (name, given.dtype, tuple(size == 1 for size in given.shape))
            for name, given in inputs.items()
            if isinstance(given, Tensor)
        )
        classes = tuple(map(type, self.modules.values()))
        autocast = torch.is_autocast_enabled(self.model.device.type)
        return tensors, classes, self.model.dtype, autocast, self.is_training

    def _encode(self, *args: Any, **inputs: Any) -> Any:
        encoder, kind = self.model.get_encoder(), self.kind_of(inputs)
        saved = SavedState(encoder.modules())
        try:
            name = self.model.main_input_name
            given, mask = _encoder_inputs(name, args, inputs)
            # The search edits the outputs that it is given.
            if mask is None and self._last_audio and torch.equal(self._last_audio[0], given):
                return copy.copy(self._last_audio[1])
            self.failures.check(kind)
            is_padded = name == "input_ids" and mask is not None
            pads_are_unread = is_padded and self.obstacles({}).padding is None
            with checks.refusing_randomness(self.is_training):
                outputs = self.compiled.encoder(encoder, name, given, mask, pads_are_unread)
            self.failures.forget(kind)
            self._last_audio = (given.clone(), copy.copy(outputs)) if mask is None else None
            return outputs
        except Exception as error:
            failure = error
        saved.restore()
        return self.fall_back("the encoder", kind, failure, lambda: encoder(*args, **inputs))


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
