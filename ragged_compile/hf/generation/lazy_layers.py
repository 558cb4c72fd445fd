"""The layers of the cache that a caller passes or gets back, while its contents lie in pages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ragged_compile.ops.page_pool import PagePool


class LazyLayer(DynamicLayer):
    """A `DynamicLayer` whose keys and values stay in their pages until something reads them."""

    states: list[Any]  # for the keys and for the values: a dense tensor, or the pages and a table
    pool: PagePool | None  # until a later call takes it over

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle is a stock layer, and holds no page but its own."""
        state = {name: held for name, held in vars(self).items() if name not in ("states", "pool")}
        state["keys"], state["values"] = map(_dense, self.states)
        if self.is_sliding:
            return DynamicSlidingWindowLayer, (self.sliding_window,), state
        return DynamicLayer, (), state

    @property
    def is_paged(self) -> bool:
        return all(isinstance(state, tuple) for state in self.states)

    def crop(self, tokens_to_remove: int) -> None:
        if self.is_sliding or not self.is_paged or tokens_to_remove >= 0:
            return super().crop(tokens_to_remove)
        self.states = [(plane, table[:, :tokens_to_remove]) for plane, table in self.states]

    @property
    def keys(self) -> Any:
        self.states[0] = _dense(self.states[0])
        return self.states[0]

    @keys.setter
    def keys(self, keys: Any) -> None:
        self.states = [keys, self.states[1]]

    @property
    def values(self) -> Any:
        self.states[1] = _dense(self.states[1])
        return self.states[1]

    @values.setter
    def values(self, values: Any) -> None:
        self.states = [self.states[0], values]

    def get_seq_length(self) -> int:
        is_paged = isinstance(self.states[0], tuple) and not self.is_sliding
        return self.states[0][1].shape[1] if is_paged else super().get_seq_length()


class LazySlidingLayer(LazyLayer, DynamicSlidingWindowLayer):
    pass


LAZY_FORMS: dict[type, type] = {
    DynamicLayer: LazyLayer,
    DynamicSlidingWindowLayer: LazySlidingLayer,
}


def _dense(state: Any) -> Any:
    if not isinstance(state, tuple):
        return state
    plane, table = state
    return plane[table].transpose(1, 2).contiguous()


def show_pages(
    layer: Any, pages: Sequence[Tensor], table: Any, seen: int, pool: PagePool | None
) -> None:
    """Make a stock layer lazy in place, since the caller may hold the layer itself."""
    state = vars(layer)
    state.update(states=[(plane, table) for plane in pages], pool=pool)
    state.update(device=table.device, is_initialized=True)
    if layer.is_sliding:
        layer.cumulative_length = seen
    layer.__class__ = LAZY_FORMS.get(type(layer), type(layer))
    for name in ("keys", "values"):
        state.pop(name, None)
