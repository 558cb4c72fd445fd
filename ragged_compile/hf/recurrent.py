"""The state of recurrent and convolution layers, which stays in the stock cache's own tensors.

It has one row for each sequence, and the model overwrites it in place, as it does in stock. The
compressed keys of sparse attention are kept in the same way, although they grow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from .versions import COMPRESSED

# What a layer that also attends has for that. The rest of a layer is values, and dicts of values.
_OF_ATTENTION = frozenset(
    """keys values held buffer_ids is_initialized cumulative_length sliding_window
    _sliding_window_tensor""".split()
)
State = dict[str, Any]


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, (LinearAttentionLayer, *COMPRESSED))


def grows(layer: Any) -> bool:
    return isinstance(layer, COMPRESSED)


def reorder(layer: Any, rows: Tensor) -> None:
    if not grows(layer):
        return LinearAttentionLayer.reorder_cache(layer, rows)
    vars(layer).update(
        _combined(lambda x: x.index_select(0, rows) if x.dim() else x, _state_of(layer))
    )


def _state_of(layer: Any) -> State:
    return {name: held for name, held in vars(layer).items() if name not in _OF_ATTENTION}


def _values(layer: Any) -> list[Any]:
    held = _state_of(layer).values()
    return [x for one in held for x in (one.values() if type(one) is dict else (one,))]


def tensors_of(layer: Any) -> list[Tensor]:
    return [x for x in _values(layer) if isinstance(x, Tensor)]


def form_of(layer: Any) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in _values(layer)]


def _combined(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    if type(first) is dict:
        return {key: _combined(function, first[key], *(x[key] for x in others)) for key in first}
    if isinstance(first, Tensor):
        return function(first, *others)
    if any(other != first for other in others):
        raise ValueError("the form of the recurrent state depends on the length of the prompt")
    return first


class RecurrentState:
    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = list(filter(is_recurrent, layers))
        # A program that fails has overwritten some of it, so there is nothing to fall back to.
        self.is_spoiled = False

    def __bool__(self) -> bool:
        return bool(self.layers)

    @property
    def has_past(self) -> bool:
        return any(tensor.dim() for layer in self.layers for tensor in tensors_of(layer))

    def copy(self) -> list[State]:
        return [_combined(Tensor.clone, _state_of(layer)) for layer in self.layers]

    def set(self, states: Sequence[State]) -> None:
        """It takes the tensors over."""
        for layer, state in zip(self.layers, states):
            vars(layer).update(state)

    @contextmanager
    def kept_on_failure(self) -> Iterator[None]:
        before = self.copy()
        try:
            yield
        except Exception:
            self.set(before)
            self.is_spoiled = False
            raise

    def reorder(self, rows: Tensor) -> None:
        for layer in self.layers:
            reorder(layer, rows)

    def join(self, parts: Sequence[Sequence[State]], sequences: Sequence[int], length: int) -> None:
        """From prompts that ran apart, whose rows are those sequences, as if padded to a length."""
        order = torch.tensor(sequences).argsort()

        def join(*rows: Tensor) -> Tensor:
            # A tensor with no rows counts the tokens.
            return torch.cat(rows)[order] if rows[0].dim() else torch.full_like(rows[0], length)

        self.set([_combined(join, *states) for states in zip(*parts)])
