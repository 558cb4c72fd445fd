"""Remarks that say the same thing, as one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ragged_compile.options import PASS_NAMES
from ragged_compile.rewrite.remarks import Remark, Source


@dataclass(frozen=True)
class Group:
    remarks: tuple[Remark, ...]

    @property
    def first(self) -> Remark:
        return self.remarks[0]

    @property
    def verdict(self) -> str:
        return "fired" if self.first.fired else "refused"

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(remark.source for remark in self.remarks if remark.source))


def fold(remarks: Iterable[Remark]) -> list[Group]:
    """In the order of the passes: what fired, then refusals that have a way out, then others."""
    groups: dict[object, list[Remark]] = {}
    for remark in remarks:
        # The same node of another layer has another number: add_3, add_17.
        message = re.sub(r"(?<=\w)_\d+(?![^\W_])", "", remark.message)
        key = remark.pass_name, remark.fired, message, remark.way_out
        groups.setdefault(key, []).append(remark)

    def place(group: Group) -> tuple[int, bool, bool]:
        name = group.first.pass_name
        order = PASS_NAMES.index(name) if name in PASS_NAMES else -1
        return order, not group.first.fired, not group.first.way_out

    return sorted((Group(tuple(same)) for same in groups.values()), key=place)
