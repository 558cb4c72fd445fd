"""Keep the weights out of memory once the kernels read narrow copies of them.

Their bytes move to a file that has no name, and the tensors become a private mapping of it. So they
stay whole and writable, and the system reads them back when something asks for them.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
import tempfile
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ragged_compile._cache_folder import cache_root, make_folder
from ragged_compile._torch.kernels import has_memory_to_itself

LEAST_BYTES = 1 << 16
_PAGE_OUT = 21  # Linux's advice to reclaim pages. It loses nothing, whatever they hold.


def move_to_file(weights: Iterable[Tensor]) -> None:
    """Where the cache folder cannot take them, they stay as they are."""
    plain = (w for w in weights if type(w) is nn.Parameter and w.layout == torch.strided)
    large = [w for w in plain if w.is_cpu and w.dim() > 1 and w.nbytes >= LEAST_BYTES]
    # Memory that cannot be resized is mapped already, or NumPy holds its address.
    movable = [w for w in large if w.untyped_storage().resizable() and not w.is_shared()]
    if not (moved := [w for w in movable if has_memory_to_itself(w) and not w.is_inference()]):
        return
    with contextlib.suppress(OSError):
        make_folder(cache_root())
        with tempfile.TemporaryFile(dir=cache_root()) as file:
            starts = []
            for storage in map(Tensor.untyped_storage, moved):
                starts.append(file.seek(-file.tell() % mmap.PAGESIZE, 1))
                file.write((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for weight, start in zip(moved, starts):
            count = weight.untyped_storage().nbytes() // weight.itemsize
            with torch.inference_mode(False):
                whole = torch.frombuffer(mapped, dtype=weight.dtype, count=count, offset=start)
                weight.data = whole.as_strided(
                    weight.shape, weight.stride(), weight.storage_offset()
                )


def release(start: int, size: int) -> None:
    """Drop a mapped weight's pages, but for its first values, which each call still looks at."""
    first = ((start + 64) // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    if sys.platform == "linux" and first < start + size:
        pages = ctypes.c_void_p(first), ctypes.c_size_t(start + size - first)
        ctypes.CDLL(None).madvise(*pages, _PAGE_OUT)
