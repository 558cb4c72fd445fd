"""One decoder layer as a function of its pages, so that a single graph serves every layer.

Dynamo traces everything here. Each view ignores the layer number that it is given, since reading
that would make a graph for each layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, EncoderDecoderCache

from ragged_compile.ops.paged import READ

from .proxy import Unsupported


@dataclass
class NoPast:
    """A record, so that only a layer that asks for its length gets a graph for each answer."""

    knows_length: bool


class _FirstTokens(Cache):
    """With no past, the new keys and values are their own pages. The caller stores them."""

    def __init__(self, start: NoPast) -> None:
        self.start = start
        self.updates: list[tuple[Tensor, ...]] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if keys.dim() != 4 or values.dim() != 4:
            raise Unsupported("a layer's keys and values are not [batch, heads, length, width]")
        states = keys.transpose(1, 2), values.transpose(1, 2)
        self.updates.append(states)
        sequences, tokens = states[0].shape[:2]
        table = torch.arange(sequences * tokens, device=keys.device).view(sequences, tokens)
        return tuple([READ(state.flatten(0, 1), None, table).transpose(1, 2) for state in states])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if not self.start.knows_length:
            raise Unsupported("a layer counts positions itself, so the padding cannot be dropped")
        return 0


class _LaterTokens(Cache):
    """Writes to pages that were reserved for this step. The paging pass removes the reads."""

    def __init__(self, keys: Tensor, values: Tensor, table: Tensor, new: Any, dropped: Any) -> None:
        self.key_pages, self.value_pages = keys, values
        self.table, self.new, self.dropped = table, new, dropped
        self.updates: list[tuple[Tensor, ...]] = []

    @property
    def layers(self) -> _LaterTokens:
        return self

    def __getitem__(self, layer_idx: int) -> _LaterTokens:
        return self

    @property
    def keys(self) -> Tensor:
        return READ(self.key_pages, None, self.table).transpose(1, 2)

    @property
    def values(self) -> Tensor:
        return READ(self.value_pages, None, self.table).transpose(1, 2)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        torch.index_put_(self.key_pages, (self.new,), keys.transpose(1, 2))
        torch.index_put_(self.value_pages, (self.new,), values.transpose(1, 2))
        self.updates.append(())
        return self.keys, self.values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        kept = self.table.shape[1] - self.new.shape[1]
        return kept if self.dropped is None else kept + self.dropped


class _SameForEveryLayer:
    def __init__(self, answer: bool) -> None:
        self.answer = answer

    def get(self, layer_idx: int, default: Any = None) -> bool:
        return self.answer

    def __getitem__(self, layer_idx: int) -> bool:
        return self.answer

    def __setitem__(self, layer_idx: int, answer: bool) -> None:
        self.answer = answer


class _WithCrossAttention(EncoderDecoderCache):
    def __init__(self, own: Any, cross: Any) -> None:
        self.self_attention_cache, self.cross_attention_cache = own, cross
        self.is_updated = _SameForEveryLayer(isinstance(cross, _LaterTokens))


def _view(given: Any) -> Any:
    return _FirstTokens(given) if isinstance(given, NoPast) else _LaterTokens(*given)


def run_block(
    block: Any, before: Any, after: Any, keywords: Any, name: str | None, own: Any, cross: Any
) -> Any:
    """Call a layer with a cache as its keyword ``name``, or else between its other arguments.

    ``own`` and ``cross`` are the arguments of a view. Returns the layer's result, and the updates
    that each view was given.
    """
    views = [_view(own)] if cross is None else [_view(own), _view(cross)]
    cache = views[0] if cross is None else _WithCrossAttention(*views)
    if name is None:
        result = block(*before, cache, *after, **keywords)
    else:
        result = block(*before, **keywords, **{name: cache})
    return result, [view.updates for view in views]


def run_encoder(encoder: Any, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Nothing reads the padded positions of the result, so the padding pass leaves them out."""
    hidden = encoder(input_ids=input_ids, attention_mask=attention_mask, return_dict=True)[0]
    return hidden if attention_mask is None else hidden * attention_mask[..., None].to(hidden.dtype)
