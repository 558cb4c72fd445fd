"""The decoder's layers: where they are, and which of them differ only in their weights."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ragged_compile._torch.modules import BOOKKEEPING, children_of
from ragged_compile.cache.fingerprints import is_plain

from .checks import Unsupported
from .passing import LayerStub, Twin

# Where a layer has this, it is the number that the cache is given.
NUMBER = "layer_idx"


class Stack:
    def __init__(self, modules: Mapping[str, Any], *, is_sorted: bool) -> None:
        """Unless ``is_sorted``, each layer is taken for a kind of its own."""
        for path, layers in _lists_in(modules, modules[""].get_decoder()):
            if numbering := _numbering(layers):
                paths = [f"{path}.{name}" for name in children_of(layers)]
                break
        else:
            raise Unsupported(
                "the decoder has no list of layers that each own one layer of the cache"
            )
        self.numbering = numbering
        self.tensors: list[list[Tensor]] = [[] for _ in layers]  # in the same order in one kind
        forms = [
            _form(layer, numbering, own) if is_sorted else id(layer)
            for layer, own in zip(layers, self.tensors)
        ]
        counts = Counter(forms)
        self.kinds = len(counts)
        self.is_plain = all(type(x) in (Tensor, nn.Parameter) for own in self.tensors for x in own)
        self.stubs = [
            LayerStub(layer, at, forms.index(form) if counts[form] > 1 else None)
            for at, (layer, form) in enumerate(zip(layers, forms))
        ]
        self.twin = Twin(modules, dict(zip(paths, self.stubs)))


def _lists_in(modules: Mapping[str, nn.Module], decoder: nn.Module) -> list[tuple[str, Any]]:
    paths = {module: path for path, module in modules.items()}
    return [(paths[m], m) for m in decoder.modules() if isinstance(m, nn.ModuleList) and len(m)]


def _numbering(layers: nn.ModuleList) -> list[str]:
    """The names under which each layer holds its own index, and no other number."""
    entries = [[vars(module) for module in entry.modules()] for entry in layers]
    last = len(entries) - 1
    names = {n for held in entries[last] for n, x in held.items() if type(x) is int and x == last}
    found = [
        name
        for name in sorted(names)
        if all({held.get(name) for held in own} - {None} == {at} for at, own in enumerate(entries))
    ]
    is_other = NUMBER not in found and any(held.get(NUMBER) is not None for held in entries[last])
    return [] if is_other else found


def _form(held: Any, numbering: Sequence[str], tensors: list[Tensor]) -> Hashable:
    """All of a value but its tensors' contents, and a layer's number. Collects those tensors."""
    if is_plain(held):
        return repr(held)
    if isinstance(held, Tensor):
        place = next((at for at, known in enumerate(tensors) if known is held), len(tensors))
        tensors[place:place] = [held] * (place == len(tensors))
        return place, type(held), held.dtype, held.shape, held.is_sparse or held.stride()
    if isinstance(held, nn.Module):
        state = {n: x for n, x in vars(held).items() if n not in BOOKKEEPING}
        state |= {name: type(state[name]) for name in numbering if name in state}
        state |= {n: x.__func__ for n, x in state.items() if getattr(x, "__self__", 0) is held}
        return id(type(held)), _form(state, numbering, tensors)
    if isinstance(held, functools.partial):
        return _form((held.func, held.args, held.keywords), numbering, tensors)
    if isinstance(held, dict | list | tuple | set):
        items = held.items() if isinstance(held, dict) else enumerate(held)
        return type(held), *((key, _form(item, numbering, tensors)) for key, item in items)
    return id(held)
