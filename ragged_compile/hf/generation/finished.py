"""Leave the sequences that have ended out of the later steps of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ..recurrent import RecurrentState
from . import prefill
from .cache import SharedTable

# A single sequence would need a graph of its own.
_FEWEST = 2


def are_results_unread(settings: Mapping[str, Any]) -> bool:
    """Whether the search only replaces an ended sequence's tokens with padding."""
    given = [*settings.get("logits_processor", ()), *settings.get("stopping_criteria", ())]
    is_stock = all(type(item).__module__.startswith("transformers.") for item in given)
    is_kept = any(settings.get(name) is not None for name in ("cache", "past_key_values"))
    is_plain = settings.get("num_beams", 1) == 1 and not settings.get("return_dict_in_generate")
    return is_stock and is_plain and not is_kept and settings.get("guidance_scale", 1) == 1


class Watching(StoppingCriteriaList):
    """The search's own criteria, which also remember the sequences that they have ended."""

    ended: Tensor | None = None

    def __call__(self, input_ids: Tensor, *args: Any, **keywords: Any) -> Tensor:
        # A criterion may keep what it is given, and joining.py makes the loop's own tensor grow.
        found = super().__call__(input_ids.detach(), *args, **keywords)
        self.ended = found if self.ended is None else self.ended | found
        return found


class LiveSequences:
    """Which of the search's sequences the page tables still hold."""

    def __init__(
        self, tables: Sequence[SharedTable | RecurrentState], on_end: Callable[[Tensor], None]
    ) -> None:
        self.tables, self.on_end = tables, on_end
        self.live: Tensor | None = None
        self.count = 0
        self.encoded: dict[str, Any] = {}  # too large to select again for each step

    def select(self, inputs: Mapping[str, Any], ended: Tensor | None) -> Mapping[str, Any]:
        if ended is None or len(ended) <= _FEWEST or not ended.any():
            return inputs
        live = torch.arange(len(ended)) if self.live is None else self.live
        tensors, is_over = prefill.per_sequence(inputs), ended[live]
        kept = max(_FEWEST, len(live) - int(is_over.sum()))
        if kept < len(live):
            order = is_over.argsort(stable=True)
            self.on_end(order[kept:])
            for shared in self.tables:
                shared.reorder(order[:kept])
            self.live, self.count = live[order[:kept]], len(ended)
            encoded = {name: tensors[name] for name in tensors.keys() & prefill.ENCODED}
            given = {name: inputs[name] for name in inputs.keys() & encoded}
            self.encoded = prefill.select(given, encoded, self.live, None)
        if self.live is None:
            return inputs
        tensors = {name: tensors[name] for name in tensors.keys() - prefill.ENCODED}
        return prefill.select(inputs, tensors, self.live, None) | self.encoded

    def spread(self, logits: Tensor) -> Tensor:
        if self.live is None:
            return logits
        return logits.new_zeros(self.count, *logits.shape[1:]).index_copy_(0, self.live, logits)

    def restore(self) -> bool:
        """Give the tables a row for every sequence, if they lack any. Ended ones get row 0."""
        if self.live is None:
            return False
        rows = self.live.new_zeros(self.count)
        rows[self.live] = torch.arange(len(self.live))
        for shared in self.tables:
            shared.reorder(rows)
        self.live = None
        return True
