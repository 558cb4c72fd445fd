"""The KV cache of one search, in pages. The layers that keep the same tokens share a page table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    EncoderDecoderCache,
    LinearAttentionLayer,
)

from ragged_compile.ops.page_pool import PagePool, first_copies

from ..recurrent import RecurrentState, is_recurrent
from ..versions import is_stateless
from .checks import Unsupported
from .layer import Layout, Reach
from .shown import LAZY_FORMS, Held, LazyLayer, show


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

    @property
    def reach(self) -> Reach | None:
        if self.table is None:
            return None
        dropped = None if self.window is None else self.seen - self.table.shape[1]
        return Reach(self.table if self.visible is None else self.visible, self.new, dropped)

    def end_step(self) -> None:
        if self.new is not None and self.visible is not None:
            self.set(self.visible, self.seen + self.new.shape[1])
            self.last_visible = self.visible
        self.new = self.visible = None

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
        for buffer in self.pool.buffers:
            buffer[page] = 0
        return page


class PagedLayer:
    """One that does not attend, or that reads another's keys and values, has no table."""

    def __init__(self, shared: Any, stock: Any) -> None:
        self.shared, self.stock = shared, stock
        self.buffer_ids: list[int] = []
        # The stock layer, for a traced layer to use, if it holds anything else or nothing.
        self.other = stock if shared is None or is_recurrent(stock) else None

    @property
    def pages(self) -> list[Tensor]:
        """Those of the keys, and those of the values."""
        return [self.shared.pool.buffers[at] for at in self.buffer_ids]

    def store(self, pages: Tensor, *states: Tensor) -> None:
        """Write keys and values of shape ``[*pages.shape, heads, width]``."""
        if not self.buffer_ids:
            self.buffer_ids = [self.shared.pool.add_buffer(given) for given in states]
        for buffer, given in zip(self.pages, states):
            buffer.index_copy_(0, pages.flatten(), given.flatten(0, -3))


class PagedState:
    """The search and its callbacks see only the stock cache, whose layers show these pages."""

    def __init__(self, stock: Any, count: int, device: torch.device, is_drafted: bool) -> None:
        """Under ``is_drafted``, no more than the tokens of the last step are ever cropped."""
        self.stock, self._halves = stock, [stock]
        if type(stock) is EncoderDecoderCache:
            self._halves = [stock.self_attention_cache, stock.cross_attention_cache]
        # The self-attention layers and, for an encoder-decoder model, the cross-attention ones.
        self.sides = [_paged_layers(half, count, device, is_drafted) for half in self._halves]
        self._layers: dict[SharedTable, list[PagedLayer]] = {}
        for layer in (layer for side in self.sides for layer in side if layer.shared):
            self._layers.setdefault(layer.shared, []).append(layer)
        self.tables = list(self._layers)
        self.own_tables = [t for t in self.tables if any(x.shared is t for x in self.sides[0])]
        self.recurrent = RecurrentState([layer.stock for layer in self.sides[0]])
        # All that has a row for each sequence.
        self.with_rows: list[SharedTable | RecurrentState] = [*self.tables, self.recurrent]
        places = [[x.shared and self.tables.index(x.shared) for x in side] for side in self.sides]
        windows = tuple(shared.window for shared in self.tables)
        self.layout = Layout(tuple(map(tuple, places)), windows)
        for shared, layers in self._layers.items():
            if (held := _common(layers)) is None:
                _page_in(shared, layers)
            else:
                shared.pool = held.pool
                shared.set(held.table, held.seen)
                for layer in layers:
                    layer.buffer_ids = layer.stock.buffer_ids

    @property
    def token_bytes(self) -> int:
        buffers = [buffer for layer in self.sides[0] for buffer in layer.pages]
        return sum(buffer.shape[1:].numel() * buffer.itemsize for buffer in buffers)

    def follow(self) -> bool:
        """Take on any reordering or cropping of the stock cache. False after any other use."""
        for half, side in zip(self._halves, self.sides):
            if half.layers[: len(side)] != [layer.stock for layer in side]:
                return False
        for shared, layers in self._layers.items():
            if (held := _common(layers)) is None or held.pool is not shared.pool:
                return False
            if held.table is not shared.table:
                shared.set(held.table, held.seen)
        return True

    def show(self) -> None:
        """Bring the stock cache up to date."""
        for half, side in zip(self._halves, self.sides):
            half.layers += [layer.stock for layer in side[len(half.layers) :]]
        for shared, layers in self._layers.items():
            has_past = getattr(layers[0].stock, "record_past", False)
            table = shared.last_visible if has_past else None
            table = shared.table if table is None else table
            assert table is not None
            held = Held(shared.pool, table, shared.seen)
            for layer in layers:
                show(layer.stock, held, layer.buffer_ids)
        if len(self.sides) > 1:
            self.stock.is_updated.update(dict.fromkeys(range(len(self.sides[1])), True))


def _paged_layers(
    stock: Any, count: int, device: torch.device, is_drafted: bool
) -> list[PagedLayer]:
    if type(stock) is not DynamicCache or stock.offloading:
        raise Unsupported(
            f"the cache is a {type(stock).__name__}, or is offloaded", "Use the default cache."
        )
    given = stock.layers or [DynamicLayer() for _ in range(count)]
    for layer in given:
        known = type(layer) in (*LAZY_FORMS, *LAZY_FORMS.values(), LinearAttentionLayer)
        if is_drafted and is_recurrent(layer):
            raise Unsupported("a rejected draft would have to be taken out of recurrent state")
        is_recording = getattr(layer, "record_past", False) and not is_drafted
        if is_recording or not (known or is_stateless(layer)):
            raise Unsupported(f"the cache has a {type(layer).__name__}")
    if len(given) < count or any(layer.get_seq_length() for layer in given[count:]):
        raise Unsupported(f"the decoder has {count} layers, but its cache {len(given)}")
    windows = [getattr(layer, "sliding_window", None) for layer in given[:count]]
    tables = {window: SharedTable(window, device) for window in dict.fromkeys(windows)}
    return [
        PagedLayer(tables[window] if isinstance(layer, DynamicLayer) else None, layer)
        for window, layer in zip(windows, given)
    ]


def held_dtype(cache: Any) -> torch.dtype | None:
    """The dtype of the keys that a stock cache already holds."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    if layers and isinstance(layers[0], LazyLayer) and layers[0].held and layers[0].is_paged:
        return layers[0].held.pool.buffers[layers[0].buffer_ids[0]].dtype
    return getattr(getattr(layers[0], "keys", None), "dtype", None) if layers else None


def _common(layers: Sequence[PagedLayer]) -> Held | None:
    """What these stock layers hold, if it is all in pages and under one table."""
    held = getattr(layers[0].stock, "held", None)
    is_common = held is not None and all(
        getattr(layer.stock, "held", None) is held and layer.stock.is_paged for layer in layers
    )
    return held if is_common else None


def _page_in(shared: SharedTable, layers: Sequence[PagedLayer]) -> None:
    """Take over a cache that the caller supplied, and store what its beams share once."""
    given = [layer.stock for layer in layers]
    lengths = {stock.get_seq_length() for stock in given}
    if lengths == {0}:
        return
    if len(lengths) > 1 or any(stock.keys.dim() != 4 for stock in given):
        raise Unsupported("the layers of the cache differ in length, or are not 4-D")
    states = [[s.transpose(1, 2) for s in (stock.keys, stock.values)] for stock in given]
    index, entries = first_copies([state for pair in states for state in pair], length_dim=1)
    pages = shared.pool.allocate(index[0].shape)
    for layer, pair in zip(layers, states):
        layer.store(pages, *(state[index] for state in pair))
    shared.set(pages[entries], lengths.pop())
