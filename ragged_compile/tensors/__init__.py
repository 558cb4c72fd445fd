"""Tensor subclasses whose data may change size without a new graph."""

from ragged_compile.tensors.text.categorical import CategoricalTensor
from ragged_compile.tensors.text.strings import StringTensor
from ragged_compile.tensors.varlen import handlers  # noqa: F401  (fills VarLenTensor's table)
from ragged_compile.tensors.varlen.tensor import VarLenTensor
from ragged_compile.tensors.wrapper import rebuild_tensor as rebuild_tensor

__all__ = ["CategoricalTensor", "StringTensor", "VarLenTensor"]
