"""What a forward pass may change on the model, so that a fallback starts from untouched state."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ragged_compile._torch.modules import LARGEST_STATE, buffers_of


class SavedState:
    """The modules' attributes and small buffers, such as a counter or rotary angles."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        tables = [table for module in modules for table in (vars(module), buffers_of(module))]
        self._tables = [(table, table.copy()) for table in tables]
        buffers = [b for table in tables[1::2] for b in table.values() if type(b) is torch.Tensor]
        self._buffers = [(b, b.clone()) for b in buffers if b.numel() <= LARGEST_STATE]

    def _changed(self) -> tuple[list[Any], list[Any]]:
        def is_same(table: dict[str, Any], old: dict[str, Any]) -> bool:
            return len(table) == len(old) and all(map(operator.is_, table.values(), old.values()))

        tables = [pair for pair in self._tables if not is_same(*pair)]
        return tables, [pair for pair in self._buffers if not torch.equal(*pair)]

    @property
    def has_changed(self) -> bool:
        return any(self._changed())

    def restore(self) -> None:
        tables, buffers = self._changed()
        for table, old in tables:
            table.update(old)
            for name in table.keys() - old.keys():
                del table[name]
        for buffer, old in buffers:
            buffer.copy_(old)
