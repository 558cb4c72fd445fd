"""The decoder's layers: where they are, and which of them differ only in their weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ragged_compile._torch.modules import children_of

from ..layers import Twin, form_of, numbering_of
from .checks import Unsupported
from .passing import LayerStub


class Stack:
    def __init__(self, modules: Mapping[str, Any], *, is_sorted: bool) -> None:
        """Unless ``is_sorted``, each layer is taken for a kind of its own."""
        for path, layers in _lists_in(modules, modules[""].get_decoder()):
            if numbering := numbering_of(layers):
                paths = [f"{path}.{name}" for name in children_of(layers)]
                break
        else:
            raise Unsupported(
                "the decoder has no list of layers that each own one layer of the cache"
            )
        self.numbering = numbering
        self.tensors: list[list[Tensor]] = [[] for _ in layers]  # in the same order in one kind
        forms = [
            form_of(layer, numbering, own) if is_sorted else id(layer)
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
    # Where ``decoder`` is the name of the head, the layers lie elsewhere.
    inner = decoder.modules() if children_of(decoder) else modules.values()
    return [(paths[m], m) for m in inner if isinstance(m, nn.ModuleList) and len(m)]
