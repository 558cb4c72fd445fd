"""Marks in a graph that holds one layer in place of several. runner/linking.py replaces them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ragged_compile.ops.library import define_opaque_op


class NotLinked(Exception):
    """A program was run with its marks still in it."""


def _refuse(*_: Any) -> Any:
    raise NotLinked


def _like(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors
    ]


# The arguments of a layer that is traced, and then its results.
ENTER = define_opaque_op("_enter_layer", "(Tensor[] given, int layer) -> Tensor[]", _refuse, _like)
LEAVE = define_opaque_op("_leave_layer", "(Tensor[] found, int layer) -> Tensor[]", _refuse, _like)
# The results of a layer that does to ``given`` what the layer ``first`` did. Those were ``like``.
REPEAT = define_opaque_op(
    "_repeat_layer",
    "(Tensor[] like, Tensor[] given, int layer, int first) -> Tensor[]",
    _refuse,
    _like,
)
