"""The prefill: each distinct token of the prompts runs once, and without padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..independence import Obstacles
from . import prefill, schedule
from .cache import SharedTable
from .checks import Unsupported
from .decoder import PagedDecoder
from .reuse import Reuse
from .schedule import Run


class Prompts:
    def __init__(self, decoder: PagedDecoder, reuse: Reuse, obstacles: Obstacles) -> None:
        self.decoder, self.reuse, self.obstacles = decoder, reuse, obstacles
        self.tables = decoder.state.tables
        self.why_not_stored: Unsupported | None = None

    def run(self, inputs: Mapping[str, Any]) -> Any:
        decoder, obstacles = self.decoder, self.obstacles
        if obstacles.sequences:
            self.why_not_stored = Unsupported(obstacles.sequences)
            return decoder.step(inputs)
        if decoder.is_drafted and any(shared.window is not None for shared in self.tables):
            # Its draft may be rejected, and the window must then take back the tokens before it.
            return decoder.step(inputs)
        recurrent = decoder.state.recurrent
        if recurrent.has_past:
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
        paddings = None if cached or obstacles.padding else prefill.left_padding(inputs, tensors)
        if paddings is None:
            if not cached:
                self.why_not_stored = Unsupported(
                    obstacles.padding or "its positions are not given"
                )
            given = prefill.ENCODED | {name for name in inputs if inputs[name] is not None}
            tensors = {name: tensor for name, tensor in tensors.items() if name in given}
            output = decoder.step(prefill.select(inputs, tensors, slice(None), None))
        else:
            output = self._run_unpadded(inputs, tensors, paddings, needed)
        for part in decoder.state.with_rows:
            part.reorder(runs)
        output.logits = output.logits[:, -needed:][runs]
        return output

    def _shareable(self, tensors: Mapping[str, Tensor], paddings: Sequence[int]) -> Any:
        """The prompts' tokens, if a page depends on nothing but those up to its own."""
        prompts = prefill.plain_prompts(tensors, paddings)
        if prompts is None:
            self.why_not_stored = Unsupported(
                "the prompt is more than tokens in their usual places"
            )
        elif any(shared.window is not None for shared in self.tables):
            self.why_not_stored = Unsupported("a sliding window drops the first pages")
        elif self.obstacles.prefixes:
            self.why_not_stored = Unsupported(self.obstacles.prefixes)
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
        prompts = self._shareable(tensors, paddings) if may_share or self.reuse.store else None
        if prompts is not None:
            stored = {at: self.reuse.load(tokens[:-needed]) for at, tokens in enumerate(prompts)}
            runs = [Run(at, len(pages)) for at, pages in stored.items()]
            if may_share:
                runs = schedule.sharing_runs(prompts, [run.known for run in runs], needed)

        # The pool frees a page once no table refers to it, and each row here is a view of one.
        rows: dict[SharedTable, dict[int, Tensor]] = {shared: {} for shared in self.tables}
        logits: dict[int, Tensor] = {}
        decoder.padding_is_dropped = any(paddings)
        recurrent, states = decoder.state.recurrent, []
        for batch in schedule.batches(runs, paddings):
            empty = recurrent.copy()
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
            states.append(recurrent.copy())
            recurrent.set(empty)
        recurrent.join(states, list(logits), width)
        for shared, done in rows.items():
            blank = shared.blank_page()
            table = blank.expand(len(paddings), width).clone()
            for at, row in done.items():
                table[at, -len(row) :] = row
            shared.set(table, width)
        if prompts is not None:
            self.reuse.start_labels(tensors)
        output.logits = torch.stack([logits[at] for at in range(len(paddings))])
        return output
