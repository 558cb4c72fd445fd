"""Share memory between Arrow buffers and tensors."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor


def pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError("Arrow arrays need: pip install 'ragged-compile[arrow]'") from error
    return pyarrow


def one_chunk(array: Any, kind: str, *types: str) -> Any:
    """Return a single array, whose type must satisfy one of these ``pyarrow.types`` tests."""
    pa = pyarrow()
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if not isinstance(array, pa.Array):
        raise TypeError(f"expected an Arrow {kind} array, but got {type(array).__name__}")
    if not any(getattr(pa.types, f"is_{name}")(array.type) for name in types):
        raise TypeError(f"expected an Arrow {kind} array, but its type is {array.type}")
    return array


def from_buffer(buffer: Any, dtype: torch.dtype) -> Tensor:
    count = 0 if buffer is None else len(buffer) // dtype.itemsize
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(buffer, dtype=dtype, count=count)


def from_numbers(array: Any) -> Tensor:
    """Convert an array of numbers or booleans. What lies under a null is arbitrary."""
    pa = pyarrow()
    if pa.types.is_boolean(array.type):
        return from_numbers(array.cast(pa.uint8())).bool()
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        raise TypeError(f"a tensor cannot hold Arrow values of type {array.type}")
    dtype = getattr(torch, array.type.to_pandas_dtype().__name__)
    return from_buffer(array.buffers()[1], dtype)[array.offset : array.offset + len(array)]


def offsets_of(array: Any, large: bool) -> Tensor:
    """Return the offsets of a list or string array; only 32-bit ones are copied."""
    if len(array) == 0:
        return torch.zeros(1, dtype=torch.int64, device="cpu")
    offsets = from_buffer(array.buffers()[1], torch.int64 if large else torch.int32)
    return offsets[array.offset : array.offset + len(array) + 1].to(torch.int64)


def to_buffer(tensor: Tensor) -> Any:
    return pyarrow().py_buffer(tensor.cpu().contiguous().numpy())


def to_numbers(tensor: Tensor, missing: Tensor | None = None) -> Any:
    if tensor.dtype == torch.bfloat16:
        raise TypeError("Arrow has no bfloat16: convert the tensor with .float() first")
    mask = missing.cpu().numpy() if missing is not None and missing.any() else None
    return pyarrow().array(tensor.detach().cpu().contiguous().numpy(), mask=mask)


def require_flat(tensor: Tensor) -> None:
    if tensor.dim() != 1:
        raise ValueError(
            f"an Arrow array has one dimension, but the shape is {list(tensor.shape)}: "
            "call .flatten() first"
        )
