"""The prefill: each distinct token of the prompts runs once, and without padding."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import prefill, schedule
from .cache import SharedTable
from .checks import Unsupported
from .decoder import PagedDecoder
from .prefix_cache import PrefixCache, state_of
from .schedule import Run


class Prompts:
    """Also gives the prefix cache what the call has computed."""

    def __init__(self, decoder: PagedDecoder, store: PrefixCache | None) -> None:
        self.decoder, self.store = decoder, store
        self.tables = decoder.state.tables
        self.why_not_stored: Unsupported | None = None
        # The plane that has each page's token and position, for as long as those decide the page.
        self._labels: int | None = None

    @functools.cached_property
    def _state(self) -> object:
        return state_of(self.decoder.modules.values(), self.tables[0].pool.device)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        decoder, config = self.decoder, self.decoder.model.config
        if prefill.has_other_modalities(inputs, config):
            self.why_not_stored = Unsupported("the model reads more than text")
            return decoder.step(inputs)
        if decoder.is_drafted and any(shared.window is not None for shared in self.tables):
            # Its draft may be rejected, and the window must then take back the tokens before it.
            return decoder.step(inputs)
        # Beams of one prompt point at the same pages.
        tensors = prefill.per_sequence(inputs)
        cached = [shared.table for shared in self.tables if shared.table is not None]
        firsts, runs = prefill.distinct_sequences([*tensors.values(), *cached])
        tensors = {name: tensor[firsts] for name, tensor in tensors.items()}
        for shared in self.tables:
            shared.reorder(firsts)
        needed = 1
        if decoder.is_drafted:
            needed = inputs.get("logits_to_keep") or prefill.new_tokens(inputs).shape[1]
        if not cached and "position_ids" in tensors and "encoder_outputs" not in tensors:
            # generate leaves out a mask that hides nothing.
            tensors.setdefault("attention_mask", torch.ones_like(tensors["position_ids"]))
        paddings = None if cached else prefill.left_padding(inputs, tensors, config)
        if paddings is None:
            if not cached:
                self.why_not_stored = Unsupported("its positions are not known to be fixed")
            tensors = {name: t for name, t in tensors.items() if inputs.get(name) is not None}
            output = decoder.step(prefill.select(inputs, tensors, slice(None), None))
        else:
            output = self._run_unpadded(inputs, tensors, paddings, needed)
        for shared in self.tables:
            shared.reorder(runs)
        output.logits = output.logits[:, -needed:][runs]
        return output

    def _shareable(self, tensors: Mapping[str, Tensor], paddings: Sequence[int]) -> Any:
        """The prompts' tokens, if a page depends on nothing but those up to its own."""
        prompts, decoder = prefill.plain_prompts(tensors, paddings), self.decoder
        if prompts is None:
            self.why_not_stored = Unsupported(
                "the prompt is more than tokens in their usual places"
            )
        elif any(shared.window is not None for shared in self.tables):
            self.why_not_stored = Unsupported("a sliding window drops the first pages")
        elif not prefill.is_causal(decoder.model, decoder.modules.values()):
            self.why_not_stored = Unsupported("its attention is not known to be causal")
        return None if self.why_not_stored else prompts

    def _run_unpadded(
        self,
        inputs: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        paddings: Sequence[int],
        needed: int,
    ) -> Any:
        decoder, width = self.decoder, tensors["attention_mask"].shape[1]
        for shared in self.tables:
            shared.pool.reserve(width * len(paddings) - sum(paddings) + 1)
        runs, stored = [Run(at) for at in range(len(paddings))], {}
        may_share = len(paddings) > 1 and "sharing" not in decoder.options.skip_passes
        prompts = self._shareable(tensors, paddings) if may_share or self.store else None
        if prompts is not None:
            stored = {at: self._load(tokens[:-needed]) for at, tokens in enumerate(prompts)}
            runs = [Run(at, len(pages)) for at, pages in stored.items()]
            if may_share:
                runs = schedule.sharing_runs(prompts, [run.known for run in runs], needed)

        # The pool frees a page once no table refers to it, and each row here is a view of one.
        rows: dict[SharedTable, dict[int, Tensor]] = {shared: {} for shared in self.tables}
        logits: dict[int, Tensor] = {}
        decoder.padding_is_dropped = any(paddings)
        for batch in schedule.batches(runs, paddings):
            chosen, known = [run.sequence for run in batch], batch[0].known
            if known:
                ((shared, done),) = rows.items()
                pages = [stored[r.sequence] if r.source is None else done[r.source] for r in batch]
                shared.set(torch.stack([row[:known] for row in pages]), known)
            start = paddings[chosen[0]] + known
            output = decoder.step(prefill.select(inputs, tensors, chosen, start))
            logits.update(zip(chosen, output.logits[:, -needed:]))
            for shared, done in rows.items():
                assert shared.table is not None
                done.update(zip(chosen, shared.table))
                shared.set(None, 0)
        for shared, done in rows.items():
            blank = shared.blank_page()
            table = blank.expand(len(paddings), width).clone()
            for at, row in done.items():
                table[at, -len(row) :] = row
            shared.set(table, width)
        if prompts is not None and self.store is not None and not decoder.counts_positions:
            self._start_labels(tensors)
        output.logits = torch.stack([logits[at] for at in range(len(paddings))])
        return output

    def _load(self, tokens: list[int]) -> Tensor:
        """Copy the known beginning into this call's pool."""
        found = self.store.find(self._state, tokens) if self.store is not None else []
        pages = self.tables[0].pool.allocate((len(found[0]) if found else 0,))
        for layer, keys, values in zip(self.decoder.state.own.layers, found[::2], found[1::2]):
            layer.store(pages, keys, values)
        return pages

    def _start_labels(self, tensors: Mapping[str, Tensor]) -> None:
        pool, table = self.tables[0].pool, self.tables[0].table
        labels = torch.stack([tensors["input_ids"], tensors["position_ids"]], -1).long()
        labels = labels.masked_fill(tensors["attention_mask"][..., None] == 0, -1)[..., None, :]
        self._labels = pool.add_plane(labels)
        pool.planes[self._labels][table] = labels

    def label_step(self, inputs: Mapping[str, Any]) -> None:
        """For a step that has just run. One that is more than new tokens ends the labels."""
        shared = self.tables[0]
        if self._labels is None or shared.table is None:
            return
        tensors = {name: given for name, given in inputs.items() if isinstance(given, Tensor)}
        mask, places = tensors.pop("attention_mask", None), tensors.get("position_ids")
        if tensors.keys() != {"input_ids", "position_ids"} or places is None:
            self._labels = None
            return
        seen = shared.seen if mask is None else (mask != 0).flatten(1).sum(1)
        labels = torch.stack(torch.broadcast_tensors(tensors["input_ids"], places), -1).long()
        shared.pool.planes[self._labels][shared.table[:, -labels.shape[1] :]] = labels[..., None, :]
        if not (places[:, -1] + 1 == seen).all():
            self._labels = None

    def keep(self, sequences: Tensor | slice = slice(None)) -> None:
        """Hand these rows of the table to the prefix cache."""
        shared = self.tables[0]
        if self._labels is None or self.store is None or shared.table is None:
            return
        planes = [plane for layer in self.decoder.state.own.layers for plane in layer.pages]
        for row in shared.table[sequences]:
            tokens, places = shared.pool.planes[self._labels][row, 0].unbind(1)
            real = places >= 0
            if torch.equal(places[real], torch.arange(int(real.sum()))):
                self.store.keep(self._state, tokens[real].tolist(), planes, row[real])
