"""One decoder layer as a function of its pages, so that a single graph serves every layer.

Dynamo traces everything here. Each cache below belongs to one layer, and ignores the layer number
that it is given, since reading that would make a graph for each layer.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache

from ragged_compile.ops.paged import READ

from .checks import Unsupported


class Layout(NamedTuple):
    # Each layer's table, if it has one: in self-attention, and in any cross-attention.
    places: tuple[tuple[int | None, ...], ...]
    windows: tuple[int | None, ...]  # of each table


class Reach(NamedTuple):
    """A page table during a step."""

    table: Tensor  # [sequences, tokens]: the pages to attend to, the new ones included
    new: Any  # [sequences, new tokens]: the pages to write. None for cross-attention.
    dropped: int | None  # how many tokens have left the sliding window, if there is one

    @property
    def kept(self) -> int:
        return self.table.shape[1] - (0 if self.new is None else self.new.shape[1])

    @property
    def seen(self) -> int:
        return self.kept if self.dropped is None else self.kept + self.dropped

    def mask_sizes(self, query_length: int) -> tuple[int, int]:
        """The number of keys, and the position of the first."""
        return self.kept + query_length, 0 if self.dropped is None else self.dropped


# One layer's KV cache during a step: its keys and its values, each [pages, heads, width].
Pages = tuple[Tensor, Tensor, Reach]


class _LayerCache(Cache):
    other: Any = None  # the stock layer, if it is more than keys and values

    def __bool__(self) -> bool:
        """A cache has a length, which is its number of layers."""
        return True

    @property
    def layers(self) -> _LayerCache:
        return self

    def __getitem__(self, layer_idx: int) -> Any:
        return self if self.other is None else self.other

    def has_previous_state(self, layer_idx: int | None = None, **keywords: Any) -> bool:
        return Cache(layers=[self.other]).has_previous_state(0, **keywords)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.get_seq_length()


class _EmptyCache(_LayerCache):
    """In the prefill, the new keys and values are their own pages. The caller stores them."""

    def __init__(self) -> None:
        self.updates: list[tuple[Tensor, ...]] = []
        self.length_reads: list[None] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        states = keys.transpose(1, 2), values.transpose(1, 2)
        self.updates.append(states)
        if keys.dim() != 4 or values.dim() != 4:
            return keys, values
        sequences, tokens = states[0].shape[:2]
        table = torch.arange(sequences * tokens, device=keys.device).view(sequences, tokens)
        pages = [READ(state.flatten(0, 1), None, table) for state in states]
        return tuple([each.transpose(1, 2).contiguous() for each in pages])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.length_reads.append(None)
        return 0 if self.other is None else self.other.get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


class _PagedCache(_LayerCache):
    """Writes to pages that were reserved for this step. The paging pass removes the reads."""

    def __init__(self, pages: Pages) -> None:
        self.key_pages, self.value_pages, self.reach = pages
        self.updates: list[tuple[Tensor, ...]] = []

    @property
    def keys(self) -> Tensor:
        return READ(self.key_pages, None, self.reach.table).transpose(1, 2)

    @property
    def values(self) -> Tensor:
        return READ(self.value_pages, None, self.reach.table).transpose(1, 2)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (keys.shape[0], keys.shape[2]) != tuple(self.reach.new.shape):
            raise Unsupported("a layer stores another number of tokens than the model is given")
        torch.index_put_(self.key_pages, (self.reach.new,), keys.transpose(1, 2))
        torch.index_put_(self.value_pages, (self.reach.new,), values.transpose(1, 2))
        self.updates.append(())
        # As stock's are, since a model may view them. The paging pass removes the copies.
        return self.keys.contiguous(), self.values.contiguous()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.reach.seen

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.reach.mask_sizes(query_length)


class _SameForEveryLayer:
    def __init__(self, answer: bool) -> None:
        self.answer = answer

    def get(self, layer_idx: int, default: Any = None) -> bool:
        return self.answer

    def __getitem__(self, layer_idx: int) -> bool:
        return self.answer

    def __setitem__(self, layer_idx: int, answer: bool) -> None:
        self.answer = answer


class WithCrossAttention(EncoderDecoderCache):
    def __init__(self, own: Cache, cross: Cache) -> None:
        self.self_attention_cache, self.cross_attention_cache = own, cross
        self.is_updated = _SameForEveryLayer(isinstance(cross, _PagedCache))


def run_layer(
    layer: nn.Module,
    before: tuple[Any, ...],
    after: tuple[Any, ...],
    keywords: dict[str, Any],
    name: str | None,
    pages: list[Pages | None],
    other: Any,
) -> tuple[Any, list[list[tuple[Tensor, ...]]], list[None] | None]:
    """Call a layer, with a cache as its keyword ``name``, or else between its other arguments.

    ``pages`` are those of self-attention and then of any cross-attention, or None while empty.
    ``other`` is the layer of the stock cache, if it is more than keys and values.
    Returns the layer's result, the updates that each cache was given, and an entry for each time
    that the layer asked an empty cache for its length.
    """
    caches = [_EmptyCache() if given is None else _PagedCache(given) for given in pages]
    caches[0].other = other
    cache = caches[0] if len(caches) == 1 else WithCrossAttention(*caches)
    if name is None:
        result = layer.forward(*before, cache, *after, **keywords)
    else:
        result = layer.forward(*before, **keywords, **{name: cache})
    length_reads = caches[0].length_reads if isinstance(caches[0], _EmptyCache) else None
    return result, [each.updates for each in caches], length_reads


def run_encoder(
    encoder: nn.Module, name: str, given: Tensor, mask: Tensor | None, pads_are_unread: bool
) -> Any:
    """With zeros at the padded positions, if nothing reads them, so that they are not computed."""
    outputs = type(encoder).forward(encoder, **{name: given}, attention_mask=mask, return_dict=True)
    if pads_are_unread and mask is not None:
        outputs.last_hidden_state = outputs[0] * mask[..., None].to(outputs[0].dtype)
    return outputs
