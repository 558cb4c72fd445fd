"""The forward passes of one ``generate`` call, over paged layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ragged_compile import ops
from ragged_compile.options import Options

from . import prefill
from .cache import PagedLayer, PagedState
from .layer import NoPast
from .proxy import Unsupported, find_blocks, path_of, shadow
from .replay import LayerRunner


class Compiled(NamedTuple):
    """Apart, so that each has a recompile limit of its own."""

    first_block: Callable[..., Any]
    later_block: Callable[..., Any]
    encoder: Callable[..., Any]


class PagedDecoder:
    def __init__(
        self,
        model: Any,
        modules: Mapping[str, nn.Module],
        stock_cache: Any,
        compiled: Compiled,
        options: Options,
    ) -> None:
        paths = find_blocks(modules, model.get_decoder())
        self.state = PagedState(stock_cache, len(paths), model.device)
        self.run_first, self.run_later = compiled.first_block, LayerRunner(compiled.later_block)
        self.padding_is_dropped = False
        self.blocks_run: list[int] = []
        forwards: dict[str, Any] = {
            path: functools.partial(self._run_block, index, modules[path])
            for index, path in enumerate(paths)
        }
        head = model.get_output_embeddings()
        if _is_plain_linear(head) and "linear" not in options.skip_passes:
            forwards[path_of(modules, head) or ""] = lambda x: ops.linear(
                x, [head.weight], [head.bias], frozen=options.freeze
            )
        self.model = shadow(model, forwards)

    def first_step(self, inputs: Mapping[str, Any]) -> Any:
        """Run each distinct prompt once, and point all its beams at the same pages."""
        tensors, tables = prefill.per_sequence(inputs), self.state.tables
        pasts = [shared.table for shared in tables if shared.table is not None]
        firsts, runs = prefill.distinct_rows([*tensors.values(), *pasts])
        tensors = {name: tensor[firsts] for name, tensor in tensors.items()}
        for shared in tables:
            shared.reorder(firsts)
        paddings = None if pasts else prefill.left_padding(tensors, self.model.config)
        if paddings is None:
            output = self.step(prefill.select(inputs, tensors, slice(None), None))
        else:
            output = self._unpadded_step(inputs, tensors, paddings)
        for shared in tables:
            shared.reorder(runs)
        output.logits = output.logits[:, -1:][runs]
        return output

    def step(self, inputs: Mapping[str, Any]) -> Any:
        """The tables move on only once every layer has run, so a failure leaves them whole."""
        for shared in self.state.own.tables:
            if shared.table is not None:
                shared.begin_step(*prefill.new_tokens(inputs).shape[:2])
        self.blocks_run.clear()
        output = self.model(**{**inputs, "cache": self.state.cache})
        self.run_later.end_step()
        if self.blocks_run != list(range(len(self.state.own))):
            raise Unsupported("the model does not run each of its layers once, in order")
        for shared in self.state.tables:
            shared.end_step()
        return output

    def _unpadded_step(
        self, inputs: Mapping[str, Any], tensors: Mapping[str, Tensor], paddings: Sequence[int]
    ) -> Any:
        """Prompts of one length run together, and with no mask."""
        width, tables = tensors["attention_mask"].shape[1], self.state.tables
        padded = []
        for shared in tables:
            shared.pool.reserve(width * len(paddings) - sum(paddings) + 1)
            padded.append(tensors["attention_mask"].new_full((len(paddings), width), -1).long())
        logits: dict[int, Tensor] = {}
        held = []
        self.padding_is_dropped = any(paddings)
        for padding in sorted(set(paddings)):
            rows = [row for row, found in enumerate(paddings) if found == padding]
            output = self.step(prefill.select(inputs, tensors, rows, padding))
            logits.update(zip(rows, output.logits[:, -1:]))
            for shared, table in zip(tables, padded):
                assert shared.table is not None
                table[rows, -shared.table.shape[1] :] = shared.table
                held.append(shared.table)
                shared.set(None, 0)
        for shared, table in zip(tables, padded):
            shared.set(torch.where(table < 0, shared.blank_page(), table), width)
        output.logits = torch.stack([logits[row] for row in range(len(paddings))])
        return output

    def _run_block(self, index: int, block: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        state = self.state
        name = next((name for name, given in keywords.items() if given is state.cache), None)
        before, after = args, args[:0]
        if name is not None:
            del keywords[name]
        elif places := [at for at, given in enumerate(args) if given is state.cache]:
            before, after = args[: places[0]], args[places[0] + 1 :]
        else:
            raise Unsupported("a layer is not given the cache")

        layers = [cache.layers[index] for cache in (state.own, state.cross) if cache is not None]
        own, cross, *_ = (*map(self._view_of, layers), None)
        run = self.run_first if isinstance(own, NoPast) else self.run_later
        result, updates = run(block, before, after, keywords, name, own, cross)
        if len(updates[0]) != 1:
            raise Unsupported(f"a layer updates the cache {len(updates[0])} times in one step")
        for layer, given in zip(layers, updates):
            if layer.shared.table is None:
                _store_first_tokens(layer, given)
        self.blocks_run.append(index)
        return result

    def _view_of(self, layer: PagedLayer) -> Any:
        """The arguments of one of the views in `blocks`."""
        shared = layer.shared
        if shared.table is None:
            return NoPast(knows_length=not self.padding_is_dropped)
        dropped = None if shared.window is None else shared.seen - shared.table.shape[1]
        table = shared.table if shared.visible is None else shared.visible
        return (*layer.pages, table, shared.new, dropped)


def _store_first_tokens(layer: PagedLayer, updates: Sequence[Sequence[Tensor]]) -> None:
    if len(updates) != 1:
        raise Unsupported("a layer does not store one key and value in each step")
    shared, (keys, values) = layer.shared, updates[0]
    pages = shared.begin_step(*keys.shape[:2]) if shared.new is None else shared.new
    layer.store(pages, keys, values)


def _is_plain_linear(head: Any) -> bool:
    """Whether our kernel may stand in for the output layer, which no graph holds."""
    if type(head) is not nn.Linear or torch.is_autocast_enabled("cpu"):
        return False
    return type(head.weight) is nn.Parameter and head.weight.is_floating_point()
