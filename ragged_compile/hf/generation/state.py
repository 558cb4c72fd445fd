"""A model as it is at one time, and what has been worked out for it.

A snapshot of the whole model says whether that still holds. It is checked before every forward
pass, since a callback may edit the model in the middle of a search.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ragged_compile._torch.kernels import version_of
from ragged_compile.cache import remember
from ragged_compile.ops.linear_op import refreshes

from ..independence import Obstacles
from ..record import Record, described
from . import checks
from .eager import addresses_of
from .layer import Layout
from .scans import with_scans
from .stack import Stack
from .step import DecodeStep


@dataclass(eq=False)
class Known:
    """Outlasts a state, and serves any other in which the model holds equal things."""

    contents: list[Any]
    obstacles: Obstacles | None = None

    def prove(self, trial: Callable[[], Obstacles]) -> Obstacles:
        """Stored, since a trial takes a second. It does not depend on the values of the weights."""
        if self.obstacles is None and self.contents:
            self.obstacles = Obstacles(*remember(described(self.contents), lambda: tuple(trial())))
        return self.obstacles or trial()


class ModelState:
    def __init__(self, model: Any, earlier: Sequence[Known] | None) -> None:
        """Without ``earlier`` no snapshot is taken, and the state serves one pass."""
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.classes = tuple(map(type, self.modules.values()))
        self.is_training = any(module.training for module in self.modules.values())
        self.refusal = checks.refusal_of(model, self.modules)
        self._record = None if earlier is None else Record(model)
        contents = self._record.contents if self._record else []
        self.known = next((k for k in earlier or () if k.contents == contents), Known(contents))
        self._steps: dict[Layout, DecodeStep] = {}
        self._with_scans: dict[nn.Module, nn.Module] = {}
        self._scans: dict[int, Any] = {}

    def holds(self) -> bool:
        return self._record is not None and self._record.snapshot.holds()

    @property
    def is_recorded(self) -> bool:
        return self._record is not None

    def forget(self) -> None:
        self._record = None

    @property
    def identity(self) -> object:
        """All that decides a page, apart from the tokens."""
        versions = [version_of(tensor) for tensor in (self._record.tensors if self._record else ())]
        device = self.model.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return self.known, versions, refreshes(), autocast

    @functools.cached_property
    def stack(self) -> Stack:
        return Stack(self.modules, is_sorted=self.is_recorded)

    @functools.cached_property
    def addresses(self) -> frozenset[int]:
        return addresses_of(self.modules.values())

    def for_prefill(self, layer: nn.Module) -> nn.Module:
        if layer not in self._with_scans and self.is_recorded:
            self._with_scans[layer] = with_scans(layer, self._scans)
        return self._with_scans.get(layer, layer)

    def step(self, layout: Layout) -> DecodeStep:
        if layout not in self._steps:
            self._steps[layout] = DecodeStep(self.stack, layout)
        return self._steps[layout]
