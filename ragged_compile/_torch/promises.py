"""A tensor whose values are computed when an op first needs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Promise(Tensor):
    value: Tensor | None
    fulfil: Callable[[], None]  # sets the value

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, fulfil: Callable[[], None]) -> Promise:
        layout = like.shape, like.stride(), like.storage_offset()
        promise = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=like.device)
        promise.value, promise.fulfil = None, fulfil
        return promise

    def get(self) -> Tensor:
        if self.value is None:
            self.fulfil()
        assert self.value is not None
        return self.value

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return op(*fulfilled(args), **fulfilled(kwargs or {}))


def fulfilled(tree: Any) -> Any:
    """With each promise's value. Unlike pytree, this is quick enough for every step."""
    if type(tree) in (tuple, list):
        return type(tree)(map(fulfilled, tree))
    if type(tree) is dict:
        return {name: fulfilled(item) for name, item in tree.items()}
    return tree.get() if type(tree) is Promise else tree
