"""One call of ``generate``: its encoder, its way back to the stock code, and its notices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ragged_compile.options import Options, is_strict

from . import checks
from .checks import Unsupported
from .decoder import Compiled
from .failures import Failures, reason_for
from .prefix_cache import PrefixCache
from .proxy import path_of


@dataclass
class Attempt:
    model: Any
    modules: Mapping[str, nn.Module]
    options: Options
    compiled: Compiled
    failures: Failures
    prefix_cache: PrefixCache | None
    notices: list[str] = field(default_factory=list)
    # Whisper encodes its audio again after it has told the language, and at each temperature.
    _last_audio: tuple[Tensor, Tensor] | None = None

    @property
    def is_training(self) -> bool:
        return any(module.training for module in self.modules.values())

    @property
    def forwards(self) -> dict[str, Callable[..., Any]]:
        """For a proxy of the model, so that it runs the compiled encoder."""
        encoder = self.model.get_encoder() if self.model.config.is_encoder_decoder else None
        return {path: self._encode} if (path := path_of(self.modules, encoder)) else {}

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
        try:
            name = self.model.main_input_name
            given, mask = _encoder_inputs(name, args, inputs)
            if mask is None and self._last_audio and torch.equal(self._last_audio[0], given):
                return BaseModelOutput(self._last_audio[1])
            self.failures.check(kind)
            with checks.refusing_randomness(self.is_training):
                hidden = self.compiled.encoder(encoder, name, given, mask)
            self.failures.forget(kind)
            self._last_audio = (given.clone(), hidden) if mask is None else None
            return BaseModelOutput(hidden)
        except Exception as error:
            failure = error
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
