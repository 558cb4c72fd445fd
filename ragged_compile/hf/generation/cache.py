"""A transformers KV cache in which all layers share one page table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    EncoderDecoderCache,
)

from ragged_compile.ops.page_pool import PagePool, first_copies

from .checks import Unsupported
from .lazy_layers import LAZY_FORMS, LazyLayer, show_pages


class SharedTable:
    """The pages of the layers that keep the same tokens: all of them, or those in one window."""

    def __init__(self, window: int | None, device: torch.device) -> None:
        self.window = window
        self.pool = PagePool(device)
        self.table: Tensor | None = None  # [sequences, tokens kept]
        self.seen = 0
        # While a step runs: the pages of its tokens, and the table with those at its end.
        self.new: Tensor | None = None
        self.visible: Tensor | None = None
        self.last_visible: Tensor | None = None  # which a window needs in order to go back

    def begin_step(self, sequences: int, tokens: int) -> Tensor:
        self.new = self.visible = self.pool.allocate((sequences, tokens))
        if self.table is not None:
            self.visible = self.pool.hold(torch.cat([self.table, self.new], 1))
        return self.new

    def end_step(self) -> None:
        if self.new is not None and self.visible is not None:
            self.set(self.visible, self.seen + self.new.shape[1])
            self.last_visible = self.visible
        self.new = self.visible = None

    def drop_last(self, tokens: int) -> None:
        """Forget some tokens of the last step, such as a rejected draft."""
        if tokens and self.table is not None:
            assert self.window is None or self.last_visible is not None
            whole = self.table if self.last_visible is None else self.last_visible
            self.set(whole[:, :-tokens].contiguous(), self.seen - tokens)

    def set(self, table: Tensor | None, seen: int) -> None:
        if table is not None and self.window is not None:
            table = table[:, -self.window + 1 :].contiguous()
        self.table, self.seen = None if table is None else self.pool.hold(table), seen
        self.last_visible = None

    def reorder(self, beams: Tensor) -> None:
        if self.table is not None:
            self.table, self.last_visible = self.pool.hold(self.table.index_select(0, beams)), None

    def blank_page(self) -> Tensor:
        """A page for padding to point at. It is masked, but a masked NaN would still spread."""
        page = self.pool.allocate((1,))
        for plane in self.pool.planes:
            plane[page] = 0
        return page


class PagedLayer(DynamicLayer):
    """Answers the model's questions about sizes. The compiled layer reads and writes the pages."""

    def __init__(self, shared: SharedTable) -> None:
        super().__init__()
        self.shared = shared
        self.is_sliding = shared.window is not None
        self.is_initialized = True
        self.planes: list[int] = []

    @property
    def pages(self) -> list[Tensor]:
        """Those of the keys, and those of the values."""
        return list(map(self.shared.pool.planes.__getitem__, self.planes))

    def store(self, pages: Tensor, *states: Tensor) -> None:
        """Write keys and values of shape ``[*pages.shape, heads, width]``."""
        self.planes = self.planes or [self.shared.pool.add_plane(given) for given in states]
        for plane, given in zip(self.pages, states):
            plane.index_copy_(0, pages.flatten(), given.flatten(0, -3))

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported("the model writes to its cache from outside its layers")

    def get_seq_length(self) -> int:
        return self.shared.seen

    def get_max_length(self) -> int:
        return self.shared.window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        kept = 0 if self.shared.table is None else self.shared.table.shape[1]
        return kept + query_length, self.shared.seen - kept


class PagedLayers(Cache):
    """Stands in for a `DynamicCache` during one call of ``generate``."""

    def __init__(
        self, stock: Any, count: int, device: torch.device, is_drafted: bool = False
    ) -> None:
        """Under ``is_drafted``, no more than the tokens of the last step are ever cropped."""
        if type(stock) is not DynamicCache or stock.offloading:
            raise Unsupported(f"the cache is a {type(stock).__name__}, or is offloaded")
        given = stock.layers or [DynamicLayer() for _ in range(count)]
        for layer in given:
            known = type(layer) in (*LAZY_FORMS, *LAZY_FORMS.values())
            if not known or (getattr(layer, "record_past", False) and not is_drafted):
                raise Unsupported(f"the cache has a {type(layer).__name__}")
        if len(given) < count or any(layer.get_seq_length() for layer in given[count:]):
            raise Unsupported(f"the decoder has {count} layers, but its cache {len(given)}")
        windows = [getattr(layer, "sliding_window", None) for layer in given[:count]]
        tables = {window: SharedTable(window, device) for window in dict.fromkeys(windows)}
        super().__init__(layers=[PagedLayer(tables[window]) for window in windows])
        self.stock, self.tables = stock, list(tables.values())
        self._shown: list[Any] = []  # the states that `write_back` gave the stock cache's layers
        for shared in self.tables:
            pairs = [pair for pair in zip(self.layers, given) if pair[0].shared is shared]
            if not _take_over(shared, pairs):
                _page_in(shared, pairs)

    @property
    def was_touched(self) -> bool:
        """Whether anything has had the chance to change the stock cache since `write_back`."""
        layers = self.stock.layers
        return len(layers) < len(self._shown) or not all(
            getattr(layer, "states", None) is states and layer.is_paged
            for layer, states in zip(layers, self._shown)
        )

    def crop(self, tokens_to_remove: int) -> None:
        if self.was_touched:
            return self.stock.crop(tokens_to_remove)
        for shared in self.tables:
            shared.drop_last(-int(tokens_to_remove))
        if self._shown:
            self.write_back()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.was_touched:
            return self.stock.reorder_cache(beam_idx)
        for shared in self.tables:
            shared.reorder(beam_idx)
        if self._shown:
            self.write_back()

    def write_back(self, is_last: bool = False) -> None:
        """Show what these layers hold in the stock cache that they stand in for."""
        if self.was_touched or any(shared.table is None for shared in self.tables):
            return
        layers = self.stock.layers
        layers += [DynamicLayer() for _ in range(len(self.layers) - len(layers))]
        for own, layer in zip(self.layers, layers):
            shared = own.shared
            has_past = getattr(layer, "record_past", False) and shared.last_visible is not None
            table = shared.last_visible if has_past else shared.table
            show_pages(layer, own.pages, table, shared.seen, shared.pool if is_last else None)
        self._shown = [layer.states for layer in layers[: len(self.layers)]]


class PagedState:
    """The self-attention layers and, for an encoder-decoder model, the cross-attention ones."""

    def __init__(self, stock: Any, count: int, device: torch.device, is_drafted: bool) -> None:
        self.stock = stock
        self.cross: PagedLayers | None = None
        if type(stock) is EncoderDecoderCache:
            self.own = PagedLayers(stock.self_attention_cache, count, device, is_drafted)
            self.cross = PagedLayers(stock.cross_attention_cache, count, device)
            self.cache = EncoderDecoderCache(self.own, self.cross)
        else:
            self.cache = self.own = PagedLayers(stock, count, device, is_drafted)
        self.tables = self.own.tables + (self.cross.tables if self.cross is not None else [])

    @property
    def was_touched(self) -> bool:
        return self.own.was_touched or (self.cross is not None and self.cross.was_touched)

    def write_back(self, is_last: bool = False) -> None:
        self.own.write_back(is_last)
        if self.cross is not None:
            self.cross.write_back(is_last)
            for index, layer in enumerate(self.cross.layers):
                self.stock.is_updated[index] = layer.get_seq_length() > 0


def held_dtype(cache: Any) -> torch.dtype | None:
    """The dtype of the keys that a stock cache already holds."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    if layers and isinstance(layers[0], LazyLayer) and layers[0].is_paged:
        return layers[0].states[0][0].dtype
    return getattr(getattr(layers[0], "keys", None), "dtype", None) if layers else None


def _take_over(shared: SharedTable, layers: Sequence[tuple[PagedLayer, Any]]) -> bool:
    """Go on in the pool of an earlier call, if its pages are still all that the cache holds.

    Only one call gets a pool, since growing it would lose what another thread is writing.
    """
    if not all(isinstance(stock, LazyLayer) and stock.is_paged for _, stock in layers):
        return False
    states = [state for _, stock in layers for state in stock.states]
    if len({(table.data_ptr(), table.shape, table.stride()) for _, table in states}) > 1:
        return False
    pool = vars(layers[0][1]).pop("pool", None)
    places = {id(plane): at for at, plane in enumerate(pool.planes if pool else ())}
    table = states[0][1]
    if not table.numel() or not all(id(plane) in places for plane, _ in states):
        return False
    shared.pool = pool
    for layer, stock in layers:
        layer.planes = [places[id(plane)] for plane, _ in stock.states]
    shared.set(table.clone(memory_format=torch.contiguous_format), layers[0][1].get_seq_length())
    return True


def _page_in(shared: SharedTable, layers: Sequence[tuple[PagedLayer, Any]]) -> None:
    """Take over a cache that the caller supplied, and store what its beams share once."""
    lengths = {stock.get_seq_length() for _, stock in layers}
    if lengths == {0}:
        return
    if len(lengths) > 1 or any(stock.keys.dim() != 4 for _, stock in layers):
        raise Unsupported("the layers of the cache differ in length, or are not 4-D")
    states = [[s.transpose(1, 2) for s in (stock.keys, stock.values)] for _, stock in layers]
    index, entries = first_copies([state for pair in states for state in pair], length_dim=1)
    pages = shared.pool.allocate(index[0].shape)
    for (layer, _), pair in zip(layers, states):
        layer.store(pages, *(state[index] for state in pair))
    shared.set(pages[entries], lengths.pop())
