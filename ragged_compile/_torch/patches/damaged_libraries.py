"""Have Inductor build a library again if the one in its cache is not whole.

It links straight into the cache, and takes any file that is there for a finished one. A process
killed while linking thus breaks every later process: https://github.com/pytorch/pytorch/issues/102539
"""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch._inductor import codecache

# A 64-bit ELF header: the magic, and the offset, entry size and count of the section table.
_HEADER = struct.Struct("=4s36xQ10xHH2x")


def is_whole(library: Path) -> bool:
    """The section table comes last. Loading a file that is cut short of it may crash."""
    with library.open("rb") as file:
        magic, offset, size, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    return magic == b"\x7fELF" and offset + size * count <= library.stat().st_size


def rebuild_damaged_libraries() -> None:
    build = codecache._worker_compile_cpp

    @functools.wraps(build)
    def check_and_build(lock_path: str, cpp_builders: Sequence[Any]) -> None:
        with FileLock(lock_path):
            for target in (Path(builder.get_target_file_path()) for builder in cpp_builders):
                if target.exists() and not is_whole(target):
                    target.unlink()
        build(lock_path, cpp_builders)

    if sys.platform == "linux":
        codecache._worker_compile_cpp = check_and_build
