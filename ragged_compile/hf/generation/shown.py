"""The layers of a stock cache, while their keys and values lie in pages."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)

from ragged_compile.ops.page_pool import PagePool

from .. import recurrent
from ..pickles import cache_layer_state
from ..versions import COMPRESSED


@dataclass(eq=False)
class Held:
    """What the layers that share a page table hold. An edit makes a new one, for all of them."""

    pool: PagePool
    table: Tensor  # [sequences, tokens kept]
    seen: int
    _last: tuple[object, Held] | None = None

    def edited(self, how: object, edit: Callable[[Tensor], Tensor], dropped: int = 0) -> Held:
        if self._last is None or self._last[0] != how:
            table = self.pool.hold(edit(self.table).contiguous())
            self._last = how, replace(self, table=table, seen=self.seen - dropped, _last=None)
        return self._last[1]


class LazyLayer(DynamicLayer):
    """A `DynamicLayer` whose keys and values stay in their pages until something reads them."""

    held: Held | None = None
    buffer_ids: list[int]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle is a stock layer, and holds no page but its own."""
        state = {name: x for name, x in vars(self).items() if name not in ("held", "buffer_ids")}
        stock = next(kind for kind, lazy in LAZY_FORMS.items() if lazy is type(self))
        if recurrent.grows(self):  # whose constructor takes only keywords
            return object.__new__, (stock,), state | self._dense()
        return stock, (self.sliding_window,) if self.is_sliding else (), state | self._dense()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__class__ = DynamicLayer
        self.__dict__.update(cache_layer_state(state))

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values") or self.held is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self.__dict__.update(self._dense(), held=None)
        return vars(self)[name]

    @property
    def is_paged(self) -> bool:
        return self.held is not None and "keys" not in vars(self) and "values" not in vars(self)

    def _dense(self) -> dict[str, Tensor]:
        if (held := self.held) is None:
            return {}
        with torch.inference_mode(False):
            found = [held.pool.buffers[at][held.table].transpose(1, 2) for at in self.buffer_ids]
            named = zip(("keys", "values"), found)
            return {name: x.contiguous() for name, x in named if name not in vars(self)}

    def get_seq_length(self) -> int:
        return self.held.seen if self.held and self.is_paged else super().get_seq_length()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.held is None or not self.is_paged:
            return super().reorder_cache(beam_idx)
        self.held = self.held.edited(beam_idx.tolist(), lambda t: t.index_select(0, beam_idx))
        if recurrent.is_recurrent(self):
            recurrent.reorder(self, beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        count = -int(tokens_to_remove)
        can_go_back = type(self) is LazyLayer or (
            type(self) is LazySlidingLayer and self.record_past
        )
        if self.held is None or not (self.is_paged and can_go_back and 0 <= count < self.held.seen):
            return super().crop(tokens_to_remove)
        start = -self.sliding_window + 1 - count if self.is_sliding else None
        self.held = self.held.edited((start, count), lambda t: t[:, start : -count or None], count)
        if self.is_sliding:
            self.cumulative_length = self.held.seen


class LazySlidingLayer(LazyLayer, DynamicSlidingWindowLayer):
    pass


LAZY_FORMS: dict[type, type] = {
    DynamicLayer: LazyLayer,
    DynamicSlidingWindowLayer: LazySlidingLayer,
}
LAZY_FORMS |= {
    kind: type(f"Lazy{kind.__name__}", (LazyLayer, kind), {})
    for kind in (
        LinearAttentionAndFullAttentionLayer,
        LinearAttentionAndSlidingWindowAttentionLayer,
        *COMPRESSED,
    )
}


def show(layer: Any, held: Held, buffer_ids: list[int]) -> None:
    """Make a stock layer lazy in place, since the caller may hold the layer itself."""
    state = vars(layer)
    if "keys" in state or "values" in state:
        layer.__class__ = LAZY_FORMS.get(type(layer), type(layer))
        state.pop("keys", None)
        state.pop("values", None)
        state.update(device=held.table.device, is_initialized=True)
    state["held"], state["buffer_ids"] = held, buffer_ids
    if layer.is_sliding:
        state["cumulative_length"] = held.seen
