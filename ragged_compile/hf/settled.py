"""Spare sentence-transformers its two walks over an unchanged model, which it makes in each call.

One sets ``eval()`` on every module, and the other looks for a weight on another device. Together
they take about as long as a short text does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ragged_compile._torch.modules import FORWARD_HOOKS, GLOBAL_HOOKS, attribute_tables
from ragged_compile.cache.snapshot import Snapshot

from .features import runs_only_library_code
from .text_batches import TextBatches

WALKS = ("eval", "_resolve_inference_device")
_LIBRARIES = ("torch.", "transformers.", "sentence_transformers.")


class Known(NamedTuple):
    """A model as the walks have left it."""

    identity: int
    snapshot: Snapshot
    device: Any
    batches: TextBatches

    def routes(self, model: nn.Module) -> dict[tuple[int, str], Callable[..., Any]]:
        def resolve(stock: Callable[..., Any], device: Any) -> Any:
            return self.device if device is None else stock(device)

        def set_eval(stock: Callable[[], Any]) -> Any:
            return model if next(first, False) else stock()

        first = iter([True])  # a later call comes from the user's code, which may have set train()
        return dict(zip(((id(model), name) for name in WALKS), (set_eval, resolve)))


class Settled:
    def __init__(self) -> None:
        self._known: Known | None = None
        self._misses = 0

    def known(self, model: nn.Module) -> Known | None:
        known = self._known
        return known if known and known.identity == id(model) and known.snapshot.holds() else None

    def note(self, model: Any) -> None:
        """After a call that has made the walks. A model that keeps changing is seldom recorded."""
        self._misses += 1
        if self._misses & (self._misses - 1) or getattr(model, "_placement_is_delegated", True):
            return
        snapshot, device = Snapshot(), model.device
        for module in model.modules():
            for watched in (module, *map(vars(module).get, FORWARD_HOOKS), *GLOBAL_HOOKS):
                snapshot.watch(watched)
            if module.training or not _has_stock_modes(module, model):
                return
            for table in attribute_tables(module)[1:3]:
                for tensor in table.values():
                    if tensor is not None and tensor.device != device:
                        return
                    snapshot.hold(tensor)
        # A call that waits for its turn must not wait for any code of the user's.
        batches = TextBatches(is_refused=not runs_only_library_code(model))
        self._known = Known(id(model), snapshot.finish(), device, batches)


def _has_stock_modes(module: nn.Module, model: nn.Module) -> bool:
    """A ``train`` of the user's may do more than set a flag."""
    kind = type(module)
    methods = [kind.train, *(getattr(kind, name) for name in WALKS if module is model)]
    homes = [str(getattr(method, "__globals__", {}).get("__name__")) for method in methods]
    return "train" not in vars(module) and all(home.startswith(_LIBRARIES) for home in homes)
