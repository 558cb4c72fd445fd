"""One call's traffic with the prefix cache: the pages that it takes, and those that it leaves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .decoder import PagedDecoder
from .prefix_cache import PrefixCache


class Reuse:
    """Without a prefix cache, it finds nothing and keeps nothing."""

    def __init__(self, decoder: PagedDecoder, store: PrefixCache | None, state: object) -> None:
        self.decoder, self.store, self._state = decoder, store, state
        self.tables = decoder.state.tables
        # The buffer that has each page's token and position, for as long as those decide the page.
        self._labels: int | None = None

    def load(self, tokens: list[int]) -> Tensor:
        """Copy the known beginning into this call's pool."""
        found = self.store.find(self._state, tokens) if self.store is not None else []
        pages = self.tables[0].pool.allocate((len(found[0]) if found else 0,))
        layers = [layer for layer in self.decoder.state.sides[0] if layer.shared]
        for layer, keys, values in zip(layers, found[::2], found[1::2]):
            layer.store(pages, keys, values)
        return pages

    def start_labels(self, tensors: Mapping[str, Tensor]) -> None:
        """For prompts that have just run."""
        if self.store is None or self.decoder.counts_positions:
            return
        pool, table = self.tables[0].pool, self.tables[0].table
        labels = torch.stack([tensors["input_ids"], tensors["position_ids"]], -1).long()
        labels = labels.masked_fill(tensors["attention_mask"][..., None] == 0, -1)[..., None, :]
        self._labels = pool.add_buffer(labels)
        pool.buffers[self._labels][table] = labels

    def label_step(self, inputs: Mapping[str, Any]) -> None:
        """For a step that has just run. If it has other inputs, nothing is kept of this call."""
        if self._labels is None or (shared := self.tables[0]).table is None:
            return
        tensors = {name: given for name, given in inputs.items() if isinstance(given, Tensor)}
        mask, places = tensors.pop("attention_mask", None), tensors.get("position_ids")
        if tensors.keys() != {"input_ids", "position_ids"} or places is None:
            self._labels = None
            return
        seen = shared.seen if mask is None else (mask != 0).flatten(1).sum(1)
        labels = torch.stack(torch.broadcast_tensors(tensors["input_ids"], places), -1).long()
        new = shared.table[:, -labels.shape[1] :]
        shared.pool.buffers[self._labels][new] = labels[..., None, :]
        if not (places[:, -1] + 1 == seen).all():
            self._labels = None

    def keep(self, sequences: Tensor | slice = slice(None)) -> None:
        """Hand these rows of the table to the prefix cache."""
        if self._labels is None or self.store is None or (shared := self.tables[0]).table is None:
            return
        buffers = [buffer for layer in self.decoder.state.sides[0] for buffer in layer.pages]
        for row in shared.table[sequences]:
            tokens, places = shared.pool.buffers[self._labels][row, 0].unbind(1)
            real = places >= 0
            if torch.equal(places[real], torch.arange(int(real.sum()))):
                self.store.keep(self._state, tokens[real].tolist(), buffers, row[real])
