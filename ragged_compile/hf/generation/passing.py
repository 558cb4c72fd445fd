"""A forward pass in which the model's own code runs, and we are handed each call of a layer.

Dynamo traces everything here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from transformers.cache_utils import Cache, DynamicLayer

from ..versions import CACHE
from .checks import Unsupported
from .layer import Layout, Reach, WithCrossAttention


class _Sizes(DynamicLayer):
    """Answers the model's questions about a layer of the cache."""

    def __init__(self, window: int | None, reach: Reach | None) -> None:
        self.window, self.is_sliding, self.is_initialized = window, window is not None, True
        self.reach = reach

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported("the model writes to its cache from outside its layers")

    def get_seq_length(self) -> int:
        return 0 if self.reach is None else self.reach.seen

    def get_max_length(self) -> int:
        return self.window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return (query_length, 0) if self.reach is None else self.reach.mask_sizes(query_length)


class Pass:
    def __init__(self, layout: Layout, reaches: Sequence[Reach | None], pages: Any) -> None:
        """For each side and layer, ``pages`` has its KV buffers and its `PagedLayer.other`."""
        self.layout, self.reaches, self.pages = layout, reaches, pages
        self.layers_run = 0

    def run(self, model: nn.Module, inputs: Mapping[str, Any]) -> Any:
        sizes = [_Sizes(*given) for given in zip(self.layout.windows, self.reaches)]
        sides = [
            Cache(layers=[side[i][1] if at is None else sizes[at] for i, at in enumerate(places)])
            for places, side in zip(self.layout.places, self.pages)
        ]
        cache = sides[0] if len(sides) == 1 else WithCrossAttention(*sides)
        cache.forward_pass = self
        output = model(**inputs, **{CACHE: cache})
        if self.layers_run != len(self.layout.places[0]):
            raise Unsupported("the model does not run each of its layers once, in order")
        output[CACHE] = None
        return output

    def cache_of(self, index: int) -> tuple[list[Any], Any]:
        """The last two arguments of `layer.run_layer`."""
        places = [places[index] for places in self.layout.places]
        reaches = [None if at is None else self.reaches[at] for at in places]
        pages = [
            None if reach is None else (*side[index][0], reach)
            for side, reach in zip(self.pages, reaches)
        ]
        return pages, self.pages[0][index][1]

    def call_layer(self, stub: LayerStub, call: tuple[Any, ...]) -> Any:
        """``call`` holds the arguments of `layer.run_layer` that come from the model."""
        raise NotImplementedError


class LayerStub:
    """Its ``forward`` is that of a layer's copy."""

    def __init__(self, layer: nn.Module, index: int, kind: int | None) -> None:
        self.layer, self.index, self.kind = layer, index, kind

    def forward(self, *args: Any, **keywords: Any) -> Any:
        call: tuple[Any, ...]
        if CACHE in keywords:
            cache, call = keywords.pop(CACHE), (args, (), keywords, CACHE)
        elif names := [name for name, given in keywords.items() if isinstance(given, Cache)]:
            cache, call = keywords.pop(names[0]), (args, (), keywords, names[0])
        elif at := [at for at, given in enumerate(args) if isinstance(given, Cache)]:
            cache, call = args[at[0]], (args[: at[0]], args[at[0] + 1 :], keywords, None)
        else:
            raise Unsupported("a layer is not given the cache")
        passing = getattr(cache, "forward_pass", None)
        if passing is None or passing.layers_run != self.index:
            raise Unsupported("the model does not run each layer once, in order and with the cache")
        passing.layers_run += 1
        return passing.call_layer(self, call)
