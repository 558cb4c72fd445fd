"""Share memory between Arrow buffers and tensors."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

LISTS = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")
STRINGS = ("string", "large_string", "string_view", "null")


def pyarrow() -> Any:
    try:
        import pyarrow.compute
    except ImportError as error:
        raise ImportError("Arrow arrays need: pip install 'ragged-compile[arrow]'") from error
    return pyarrow


def as_column(source: Any, kind: str, types: tuple[str, ...]) -> Any:
    """Return a chunked array with at least one chunk, of one of these ``pyarrow.types``."""
    pa = pyarrow()
    if isinstance(source, pa.Array):
        source = pa.chunked_array([source])
    elif hasattr(source, "__arrow_c_array__"):
        source = pa.chunked_array([pa.array(source)])
    elif not hasattr(source, "__arrow_c_stream__"):
        raise TypeError(f"expected an Arrow {kind} array, but got {type(source).__name__}")
    elif not isinstance(source, pa.ChunkedArray):
        source = pa.chunked_array(source)
    if not any(getattr(pa.types, f"is_{name}")(source.type) for name in types):
        raise TypeError(f"expected an Arrow {kind} array, but its type is {source.type}")
    chunks = [chunk for chunk in source.chunks if len(chunk)]
    return pa.chunked_array(chunks or source.chunks[:1] or [pa.nulls(0, source.type)])


def one_chunk(column: Any) -> Any:
    if not isinstance(column, pyarrow().ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def view_bytes(buffer: Any) -> Tensor:
    """Share a buffer, which may be read-only: torch cannot mark that, so never write to this."""
    if buffer is None or buffer.size == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(memoryview(buffer), dtype=torch.uint8)


def from_buffer(buffer: Any, dtype: torch.dtype, start: int, count: int) -> Tensor:
    """Return a tensor that is safe to write to, which shares the buffer if that allows it."""
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    raw = view_bytes(buffer.slice(start * dtype.itemsize, count * dtype.itemsize))
    is_shareable = buffer.is_mutable and buffer.address % dtype.itemsize == 0
    return (raw if is_shareable else raw.clone()).view(dtype).detach()


def from_numbers(column: Any) -> Tensor:
    """Convert an array of numbers or booleans. What lies under a null is arbitrary."""
    pa, array = pyarrow(), one_chunk(column)
    if pa.types.is_boolean(array.type):
        return from_numbers(array.cast(pa.uint8())).bool()
    if pa.types.is_null(array.type):
        return torch.zeros(len(array), device="cpu")
    if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        raise TypeError(f"a tensor cannot hold Arrow values of type {array.type}")
    dtype = getattr(torch, array.type.to_pandas_dtype().__name__)
    return from_buffer(array.buffers()[1], dtype, array.offset, len(array))


def from_strings(column: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the bytes, offsets and validity. Joined chunks may need offsets of 64 bits."""
    array = one_chunk(column.cast(pyarrow().large_string()))
    _, offsets, data = array.buffers()
    valid = from_numbers(array.is_valid()) if array.null_count else None
    if len(array) == 0:
        return view_bytes(None), torch.zeros(1, dtype=torch.int64, device="cpu"), valid
    return view_bytes(data), from_buffer(offsets, torch.int64, array.offset, len(array) + 1), valid


def to_buffer(tensor: Tensor) -> Any:
    """Share a tensor that must not be written to."""
    return pyarrow().py_buffer(memoryview(tensor.cpu().contiguous().numpy()).toreadonly())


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
