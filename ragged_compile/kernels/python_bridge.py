"""Calls the core through ctypes, on a release of torch for which no C++ bridge is built.

The records are those of cpu/interface.h, written as arrays of 64-bit words.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragged_compile._torch.kernels import storage_address, version_of

# Gives an op's result or results, or None if the core declines the call.
Kernel = Callable[[Sequence[Any]], Tensor | tuple[Tensor, ...] | None]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.int8)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_NONE, _INTEGER, _REAL, _TEXT, _LIST, _TENSOR = range(6)
_TENSOR_WORDS = 6
_MOST_RESULTS = 4
_HOST_FAILED, _OUT_OF_MEMORY = -1, -2
_Word = ctypes.c_int64
_Run = ctypes.CFUNCTYPE(_Word, _Word, _Word, _Word, _Word)


class _Unreadable(Exception):
    """A tensor that is not plain memory on the CPU."""


class _Call:
    """Owns what the core points to during one call, and answers its requests."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.arrays: list[array[int]] = []
        self.host = array("q", _HOST)
        # Only an interrupt can end a request before it has caught its own error.
        self.error: BaseException | None = None

    def address(self, items: array[int]) -> int:
        self.arrays.append(items)
        return items.buffer_info()[0]

    def describe_tensor(self, tensor: Tensor) -> tuple[int, ...]:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not (is_plain and tensor.is_cpu):
            raise _Unreadable
        strides, handle = tensor.stride(), len(self.tensors)
        self.tensors.append(tensor)
        rank, shape = len(strides), self.address(array("q", (*tensor.shape, *strides)))
        dtype = _DTYPE_CODES.get(tensor.dtype, len(_DTYPES))
        return dtype, rank, tensor.data_ptr(), shape, shape + 8 * rank, handle

    def describe(self, values: Sequence[Any]) -> int:
        words: list[int] = []
        for value in values:
            if value is None:
                words += (_NONE, 0, 0, 0, 0, 0, 0)
            elif isinstance(value, int):
                words += (_INTEGER, value, 0, 0, 0, 0, 0)
            elif isinstance(value, float):
                words += (_REAL, *struct.unpack("q", struct.pack("d", value)), 0, 0, 0, 0, 0)
            elif isinstance(value, str):
                text = array("B", value.encode())
                words += (_TEXT, self.address(text), len(text), 0, 0, 0, 0)
            elif isinstance(value, list):
                words += (_LIST, self.describe(value), len(value), 0, 0, 0, 0)
            else:
                words += (_TENSOR, *self.describe_tensor(value))
        return self.address(array("q", words))

    def empty(self, dtype: int, rank: int, shape: int, result: int) -> None:
        made = torch.empty(_words_at(shape, rank)[:], dtype=_DTYPES[dtype], device="cpu")
        _words_at(result, _TENSOR_WORDS)[:] = self.describe_tensor(made)

    def convert(self, handle: int, dtype: int, result: int) -> None:
        made = self.tensors[handle].to(_DTYPES[dtype]).contiguous()
        _words_at(result, _TENSOR_WORDS)[:] = self.describe_tensor(made)

    def identify(self, handle: int, storage: int, version: int) -> None:
        tensor = self.tensors[handle]
        _Word.from_address(storage).value = storage_address(tensor.untyped_storage())
        _Word.from_address(version).value = version_of(tensor)

    def watch(self, handle: int) -> None:
        torch.ops.ragged._watch_prepacked.default(self.tensors[handle])

    def multiply(
        self, dtype: int, rows: int, inputs: int, outputs: int, x: int, weight: int, product: int
    ) -> None:
        def matrix(address: int, height: int, width: int) -> Tensor:
            size = height * width * _DTYPES[dtype].itemsize
            memory = (ctypes.c_char * size).from_address(address)
            return torch.frombuffer(memory, dtype=_DTYPES[dtype]).view(height, width)

        factors = matrix(x, rows, inputs), matrix(weight, outputs, inputs).t()
        torch.mm(*factors, out=matrix(product, rows, outputs))


def _words_at(address: int, count: int) -> Any:
    return (_Word * count).from_address(address)


# The calls in progress, by the address of their host.
_calls: dict[int, _Call] = {}


def _answer(request: Callable[..., None], host: int, *given: int) -> None:
    call = _calls[host]
    try:
        request(call, *given)
        call.host[0] = 1
    except BaseException as error:
        call.error = error


_REQUESTS = [
    ctypes.CFUNCTYPE(None, *[_Word] * request.__code__.co_argcount)(partial(_answer, request))
    for request in (_Call.empty, _Call.convert, _Call.identify, _Call.watch, _Call.multiply)
]
_HOST = array("q", [0, *(_Word.from_buffer(request).value for request in _REQUESTS)])


def _call(run: Callable[..., int], arguments: Sequence[Any]) -> Tensor | tuple[Tensor, ...] | None:
    call, handles = _Call(), array("q", [0] * _MOST_RESULTS)
    try:
        values = call.describe(arguments)
    except _Unreadable:
        return None
    host = call.address(call.host)
    _calls[host] = call
    try:
        count = run(host, values, len(arguments), call.address(handles))
    finally:
        del _calls[host]
    if count == _HOST_FAILED:
        raise call.error or KeyboardInterrupt
    if count == _OUT_OF_MEMORY:
        raise MemoryError
    if count == 1:
        return call.tensors[handles[0]]
    return tuple(call.tensors[handle] for handle in handles[:count]) or None


def read_table(address: int) -> dict[str, Kernel]:
    rows = (_words_at(address + 16 * place, 2) for place in itertools.count())
    return {
        ctypes.string_at(name).decode(): partial(_call, _Run(run))
        for name, run in itertools.takewhile(lambda row: row[0], rows)
    }
